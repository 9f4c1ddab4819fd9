"""Encodes the parts of a GGUF file: its header, and rows of floats."""

import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.files.gguf.header import ARRAY, MAGIC, NUMBERS, STRING, padded
from outcrop.files.gguf.quants import Quant

VERSION = 3
Q8_BLOCK = 32

# These are parts of a float32, as bits.
SIGN = 0x80000000
MAGNITUDE = 0x7FFFFFFF
JUST_BELOW_HALF = 0x3EFFFFFF

_KINDS = {np.dtype(code): kind for kind, code in NUMBERS.items()}
_SCALARS: dict[type, str] = {bool: "?", int: "I", float: "f"}
_Q8_0 = np.dtype([("scale", np.float16), ("codes", np.int8, Q8_BLOCK)])


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return len(data).to_bytes(8, "little") + data


def _value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, _KINDS[value.dtype], value.size) + value.tobytes()
    number = np.array(value, _SCALARS[type(value)])
    return struct.pack("<I", _KINDS[number.dtype]) + number.tobytes()


def header(metadata: Mapping[str, Any], tensors: list[tuple[str, tuple[int, ...], Quant]]) -> bytes:
    """Everything before the first tensor. The tensors must follow in this order, each padded."""
    parts = [MAGIC, struct.pack("<IQQ", VERSION, len(tensors), len(metadata))]
    parts += [_string(key) + _value(value) for key, value in metadata.items()]
    offset = 0
    for name, shape, quant in tensors:
        parts += [_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], quant.id, offset)]
        offset += padded(quant.nbytes(math.prod(shape)))
    data = b"".join(parts)
    return data.ljust(padded(len(data)), b"\0")


def encode(values: NDArray[np.float32], quant: Quant) -> bytes | None:
    """The values as F32, F16 or Q8_0, or None if one of them is not finite in that type."""
    with np.errstate(all="ignore"):
        if quant.name == "Q8_0":
            return _encode_q8_0(values)
        floats = values.astype(f"f{quant.size}")
        return floats.tobytes() if np.isfinite(floats).all() else None


def _encode_q8_0(values: NDArray[np.float32]) -> bytes | None:
    blocks = values.reshape(-1, Q8_BLOCK)
    # Magnitudes sort as their bits do, and numpy reduces short rows of integers several times faster.
    magnitudes = blocks.view(np.int32).ravel() & MAGNITUDE
    largest = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.size, Q8_BLOCK)).view(np.float32)
    scales = largest / np.float32(127)
    scaled = blocks * np.nan_to_num(1 / scales, posinf=0)[:, None]
    # ggml rounds halves away from zero: add the float just below a half, with the value's sign, and truncate.
    scaled += (scaled.view(np.uint32) & SIGN | JUST_BELOW_HALF).view(np.float32)
    out = np.empty(len(blocks), _Q8_0)
    out["scale"] = scales
    out["codes"] = scaled.astype(np.int8)
    return out.tobytes() if np.isfinite(out["scale"]).all() else None
