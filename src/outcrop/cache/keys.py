"""Names for state. Equal names mean the same model, in the same format, after the same tokens."""

import os
from hashlib import sha256

import numpy as np

from outcrop.cache.policy import Tokens
from outcrop.cache.snapshot import Key, Shape
from outcrop.kernels.args import PAGE
from outcrop.memory.layout import Layout

VERSION = 1  # of what pages and checkpoints hold
KEY_BYTES, SAMPLE_BYTES = 16, 256


def shape_of(layout: Layout, arithmetic: str) -> Shape:
    """Hashing all the weights would take minutes, so a file's time of change stands for what is not sampled."""
    file, pages = layout.file, [nbytes for _, nbytes in layout.paged]
    digest = sha256(repr((VERSION, arithmetic, layout.kv_type.name, pages, layout.state_bytes)).encode())
    for key, value in file.metadata.items():
        if key.startswith(f"{file.architecture}."):
            digest.update(repr((key, np.asarray(value).tolist())).encode())
    for tensor in file.tensors.values():
        changed = os.fstat(file.fileno(tensor)).st_mtime_ns
        file.read_into(tensor, 0, sample := np.empty(min(SAMPLE_BYTES, tensor.nbytes), np.uint8))
        digest.update(repr((tensor.name, tensor.quant.name, tensor.shape, changed)).encode() + sample.tobytes())
    return Shape(digest.hexdigest()[: 2 * KEY_BYTES], file.path.name, sum(pages), layout.state_bytes)


def page_keys(shape: Shape, tokens: Tokens) -> tuple[Key, ...]:
    digest, data, keys = sha256(f"page {shape.fingerprint}".encode()), tokens.tobytes(), []
    for start in range(0, len(data), 4 * PAGE):
        digest.update(data[start : start + 4 * PAGE])
        keys.append(digest.digest()[:KEY_BYTES])
    return tuple(keys)


def state_key(shape: Shape, tokens: Tokens) -> Key:
    return sha256(f"state {shape.fingerprint}".encode() + tokens.tobytes()).digest()[:KEY_BYTES]
