"""Writes the GGUF file, as llama.cpp's converter would, a few rows at a time."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from outcrop import system
from outcrop.convert.metadata import model_keys, read_config, sampling_keys
from outcrop.convert.tower import describe_tower
from outcrop.convert.vocabulary import tokenizer_keys
from outcrop.convert.weights import has_mtp_head, plan_weights
from outcrop.errors import ModelError
from outcrop.files import Progress, no_progress, safetensors
from outcrop.files.disk import publish, require_space
from outcrop.files.gguf import QUANTS, Quant, writer
from outcrop.files.gguf.header import padded
from outcrop.models.conversion import Weight

VERSION = 2  # Raise it when the output changes, so that stored conversions are made again.
FILE_TYPES = {"F32": 0, "F16": 1, "Q8_0": 7}
MAX_THREADS = 8
SLICES_PER_THREAD = 4  # So many may wait to be written, which bounds the RAM.
# Routers, convolutions, biases and a tower's embeddings are small, and suffer from rounding.
_SENSITIVE = re.compile(r"gate_inp|conv1d|\.bias$|^v\.\w+_embd")

Describe = Callable[[Path], tuple[dict[str, Any], list[Weight]]]


def convert(folder: Path, target: Path, quant: str = "Q8_0", progress: Progress = no_progress) -> None:
    """`target` appears only once it is complete."""
    _write(folder, target, quant, progress, partial(_describe, quant=quant))


def convert_tower(folder: Path, target: Path, quant: str = "Q8_0", progress: Progress = no_progress) -> None:
    """Does the same for the model's vision tower."""
    _write(folder, target, quant, progress, describe_tower)


def _write(folder: Path, target: Path, quant: str, progress: Progress, describe: Describe) -> None:
    if quant not in FILE_TYPES:
        raise ModelError(f"Outcrop cannot convert to {quant}. Choose one of {', '.join(FILE_TYPES)}.")
    try:
        _convert(folder, target, quant, progress, describe)
    except OSError as error:
        raise ModelError(f"Cannot convert {folder} to {target}: {error}. Check permissions and free space.") from error


def checked_size(folder: Path) -> int:
    """The conversion's size. It reads no weights, and raises if the settings, tokenizer or tensors are unfit."""
    try:
        _, _, size = _lay_out(folder, "Q8_0", partial(_describe, quant="Q8_0"))
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or folder}: {error.strerror}. Check its permissions.") from error
    return size


def outline(folder: Path, target: Path) -> None:
    """Writes the conversion's header, and a hole in place of its weights. That is enough to plan with."""
    _write_hollow(folder, target, partial(_describe, quant="Q8_0"))


def outline_tower(folder: Path, target: Path) -> None:
    _write_hollow(folder, target, describe_tower)


def _write_hollow(folder: Path, target: Path, describe: Describe) -> None:
    header, _, total = _lay_out(folder, "Q8_0", describe)
    with target.open("wb") as file:
        file.write(header)
        system.extend_sparsely(file, total)


def _lay_out(folder: Path, quant: str, describe: Describe) -> tuple[bytes, list[tuple[Weight, Quant]], int]:
    """The file's header, its tensors with their types, and its size."""
    with safetensors.parsing(folder / "config.json"):
        metadata, weights = describe(folder)
        tensors = [(weight, _stored_type(weight, QUANTS[quant])) for weight in weights]
        header = writer.header(metadata, [(weight.name, weight.shape, stored) for weight, stored in tensors])
    total = len(header) + sum(padded(stored.nbytes(math.prod(weight.shape))) for weight, stored in tensors)
    return header, tensors, total


def _convert(folder: Path, target: Path, quant: str, progress: Progress, describe: Describe) -> None:
    header, tensors, total = _lay_out(folder, quant, describe)
    label = f"Converting {safetensors.model_name(folder)}"
    target.parent.mkdir(parents=True, exist_ok=True)
    require_space(target.parent, total, label, "OUTCROP_HOME")
    draft = target.with_name(f"{target.name}.partial")
    try:
        with draft.open("wb") as file:
            done = file.write(header)
            for data in _encoded(folder, tensors):
                done += file.write(data)
                progress(label, done, total)
            publish(file, target)
    finally:
        draft.unlink(missing_ok=True)


def _describe(folder: Path, quant: str) -> tuple[dict[str, Any], list[Weight]]:
    """The file's metadata and tensors. No weights are read yet."""
    config_path = folder / "config.json"
    architecture, config = read_config(config_path)
    saved = safetensors.list_tensors(folder)
    keys = model_keys(config_path, architecture, config, has_mtp_head(architecture, config, saved))
    for tensor in saved:
        keys |= architecture.conversion.tensor_keys(tensor)
    weights = plan_weights(folder, architecture, config, saved)
    metadata = {
        "general.architecture": architecture.name,
        "general.type": "model",
        "general.name": safetensors.model_name(folder),
        "general.file_type": FILE_TYPES[quant],
        "general.quantization_version": 2,
        "outcrop.conversion_version": VERSION,
        **sampling_keys(folder / "generation_config.json"),
        **{f"{architecture.name}.{key}": value for key, value in keys.items()},
        **tokenizer_keys(folder, config, architecture.conversion),
    }
    return metadata, weights


def _stored_type(weight: Weight, wanted: Quant) -> Quant:
    if weight.quant:
        return weight.quant
    if len(weight.shape) < 2 or _SENSITIVE.search(weight.name):
        return QUANTS["F32"]
    return QUANTS["F16"] if weight.shape[-1] % wanted.block else wanted


def _encoded(folder: Path, tensors: list[tuple[Weight, Quant]]) -> Iterator[bytes]:
    """The file's bytes after the header, in order. numpy releases the GIL, so a few slices are made at once."""

    def encode(weight: Weight, read: Callable[[], NDArray[Any]], quant: Quant) -> bytes:
        data = read().tobytes() if weight.quant else writer.encode(read(), quant)
        if data is None:
            raise ModelError(f"{folder} has infinite, huge or NaN values in {weight.name}. Download the model again.")
        return data

    threads = min(system.usable_cores(), MAX_THREADS)
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for weight, quant in tensors:
            for read in weight.slices:
                pending.append(pool.submit(encode, weight, read, quant))
                while len(pending) > SLICES_PER_THREAD * threads:
                    yield pending.popleft().result()
            size = quant.nbytes(math.prod(weight.shape))
            pending.append(pool.submit(bytes, padded(size) - size))  # The padding waits its turn like a slice.
        for job in pending:
            yield job.result()
