"""Converts a transformers checkpoint to a GGUF file, as llama.cpp's converter would, a few rows at a time."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from outcrop import system
from outcrop.errors import ModelError
from outcrop.files.convert import checkpoint, settings, vocabulary, weights, writer
from outcrop.files.convert.weights import Floats, Weight
from outcrop.files.disk import Progress, publish, require_space
from outcrop.files.quants import QUANTS, Quant

VERSION = 2  # raise it when the output changes, and cached conversions are made again
FILE_TYPES = {"F32": 0, "F16": 1, "Q8_0": 7}
MAX_THREADS = 8


def convert(folder: Path, target: Path, quant: str = "Q8_0", progress: Progress | None = None) -> None:
    """`target` appears only once it is complete."""
    if quant not in FILE_TYPES:
        raise ModelError(f"Outcrop cannot convert to {quant}. Choose one of {', '.join(FILE_TYPES)}.")
    folder, target = Path(folder), Path(target)
    partial, label = target.with_name(f"{target.name}.partial"), f"Converting {checkpoint.model_name(folder)}"
    try:
        with checkpoint.parsing(folder / "config.json"):
            metadata, planned = _describe(folder, quant)
            tensors = [(weight, _quant_of(weight, QUANTS[quant])) for weight in planned]
            header = writer.header(metadata, [(weight.name, weight.shape, kind) for weight, kind in tensors])
        total = len(header) + sum(writer.padded(kind.nbytes(math.prod(weight.shape))) for weight, kind in tensors)
        target.parent.mkdir(parents=True, exist_ok=True)
        require_space(target.parent, total, label, "OUTCROP_HOME")
        with partial.open("wb") as file:
            try:
                done = file.write(header)
                for data in _encoded(folder, tensors):
                    done += file.write(data)
                    if progress:
                        progress(label, done, total)
                publish(file, target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"Cannot convert {folder} to {target}: {error}. Check permissions and free space.") from error


def _describe(folder: Path, quant: str) -> tuple[dict[str, Any], list[Weight]]:
    config = settings.read_config(folder / "config.json")
    keys = settings.model_keys(folder / "config.json", config)
    stored = checkpoint.read_tensors(folder)
    planned, more_keys = weights.plan(folder, config, stored)
    if weights.has_head(config, stored):
        keys |= settings.head_keys(keys, config)
    metadata = {
        "general.architecture": config["architecture"],
        "general.type": "model",
        "general.name": checkpoint.model_name(folder),
        "general.file_type": FILE_TYPES[quant],
        "general.quantization_version": 2,
        "outcrop.conversion_version": VERSION,
        **settings.sampling_keys(folder / "generation_config.json"),
        **{f"{config['architecture']}.{key}": value for key, value in (keys | more_keys).items()},
        **vocabulary.tokenizer_keys(folder, config),
    }
    return metadata, planned


def _quant_of(weight: Weight, wanted: Quant) -> Quant:
    if len(weight.shape) < 2 or re.search("gate_inp|conv1d", weight.name):  # small, and sensitive to rounding
        return QUANTS["F32"]
    return QUANTS["F16"] if weight.shape[-1] % wanted.block else wanted


def _encoded(folder: Path, tensors: list[tuple[Weight, Quant]]) -> Iterator[bytes]:
    """The file's bytes after the header, in order. numpy releases the GIL, so a few slices are made at once."""

    def encode(name: str, read: Callable[[], Floats], quant: Quant) -> bytes:
        if (data := writer.encode(read(), quant)) is None:
            raise ModelError(f"{folder} has infinite, huge or NaN values in {name}. Download the model again.")
        return data

    threads = min(system.usable_cores(), MAX_THREADS)
    pending: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for weight, quant in tensors:
            for read in weight.slices:
                pending.append(pool.submit(encode, weight.name, read, quant))
                while len(pending) > 4 * threads:
                    yield pending.popleft().result()
            size = quant.nbytes(math.prod(weight.shape))
            pending.append(pool.submit(bytes, writer.padded(size) - size))
        yield from (job.result() for job in pending)
