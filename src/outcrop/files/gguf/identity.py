"""Names a model's weights by their content, without reading all of them."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter

import numpy as np

from outcrop.files.gguf.header import Tensor
from outcrop.files.gguf.model import ModelFile

# Slot files store the identity, so a change to these two numbers needs a new version of that format.
SAMPLE_BYTES = 4096
SAMPLES_PER_TENSOR = 16

READERS = 16


def content_identity(file: ModelFile, tensors: Iterable[Tensor] | None = None, whole: bool = False) -> str:
    """A hash, in hex, of the name, type, shape and values of each tensor, by default of all that the file has.

    Paths, times, metadata and the division into shards play no part. A tensor of up to 64 KiB is read whole, and a
    larger one in 16 places from its first byte to its last: under 100 MB for 1,500 tensors. That tells apart
    fine-tunes, merges and quantisations, which change whole matrices. It can miss an edit to a few rows of a large
    tensor, unless it is told to read each one `whole`.
    """
    ordered = sorted(file.tensors.values() if tensors is None else tensors, key=attrgetter("name"))
    with ThreadPoolExecutor(READERS, "outcrop-identity") as readers:
        digests = list(readers.map(partial(_digest, file, whole), ordered))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def _digest(file: ModelFile, whole: bool, tensor: Tensor) -> bytes:
    if whole or tensor.nbytes <= SAMPLES_PER_TENSOR * SAMPLE_BYTES:
        starts = [0]
        sample = np.empty(tensor.nbytes, np.uint8)
    else:
        last = tensor.nbytes - SAMPLE_BYTES
        starts = [last * i // (SAMPLES_PER_TENSOR - 1) for i in range(SAMPLES_PER_TENSOR)]
        sample = np.empty(SAMPLE_BYTES, np.uint8)
    digest = hashlib.sha256(f"{tensor.name} {tensor.quant.name} {tensor.shape}\n".encode())
    for start in starts:
        file.read_into(tensor, start, sample)
        digest.update(sample.data)
    return digest.digest()
