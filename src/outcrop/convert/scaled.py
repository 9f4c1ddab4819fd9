"""Saved matrices of 8-bit or 4-bit floats, each with a tensor of scales, as DeepSeek and GLM publish them."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import ModelError
from outcrop.files.safetensors import SavedTensor
from outcrop.kernels.memory import ceil_div
from outcrop.models.conversion import MXFP4, Floats, expect, mxfp4_blocks

FP8_BLOCK = 128  # One scale serves so many rows of so many columns.
SCALE_SUFFIXES = (".scale", ".weight_scale_inv")
BYTE_TYPES = ("F8_E4M3", "F8_E8M0", "I8")
EXPONENT_BIAS = 127


@cache
def _e4m3_values() -> Floats:
    """A code has a sign, four bits of exponent and three of mantissa. The highest of each sign is not a number."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponents, 8 + mantissas, 2 * mantissas) * 2.0 ** (exponents - 10)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


@dataclass(frozen=True)
class Fp8Matrix(SavedTensor):
    """It reads as floats."""

    scales: SavedTensor

    def read(self, rows: range) -> NDArray[Any]:
        first = rows.start // FP8_BLOCK
        scales = self.scales.read(range(first, ceil_div(rows.stop, FP8_BLOCK)))
        if self.scales.dtype == "F8_E8M0":
            scales = np.exp2(scales.astype(np.float32) - EXPONENT_BIAS)
        row_scales = scales[np.array(rows) // FP8_BLOCK - first]
        values: Floats = _e4m3_values()[super().read(rows)] * row_scales.repeat(FP8_BLOCK, axis=1)[:, : self.width]
        return values


@dataclass(frozen=True)
class Fp4Matrix(SavedTensor):
    """A byte holds two values, so `shape` counts half of the columns. GGUF has the same type, in another order."""

    scales: SavedTensor

    def blocks(self) -> NDArray[np.uint8]:
        rows = range(self.rows)
        return mxfp4_blocks(self.read(rows).view(np.uint8), self.scales.read(rows).view(np.uint8))


def join_scales(tensors: list[SavedTensor]) -> list[SavedTensor]:
    """Each matrix that has scales takes them in, and they leave the list."""
    by_name = {saved.name: saved for saved in tensors}
    joined = []
    taken = set()
    for saved in tensors:
        names = [saved.name.removesuffix(".weight") + suffix for suffix in SCALE_SUFFIXES]
        scales = next((by_name[name] for name in names if name in by_name), None)
        if scales and saved.dtype in ("F8_E4M3", "I8"):
            taken.add(scales.name)
            joined.append(_with_scales(saved, scales))
        else:
            joined.append(saved)
    return [saved for saved in joined if saved.name not in taken]


def _with_scales(saved: SavedTensor, scales: SavedTensor) -> SavedTensor:
    fields = saved.name, saved.dtype, saved.shape, saved.path, saved.offset
    expect(saved, len(saved.shape) == 2)
    if saved.dtype == "F8_E4M3":
        expect(scales, scales.shape == tuple(ceil_div(length, FP8_BLOCK) for length in saved.shape))
        return Fp8Matrix(*fields, scales)
    expect(scales, scales.dtype == "F8_E8M0" and scales.shape == (saved.rows, 2 * saved.width / MXFP4.block))
    return Fp4Matrix(*fields, scales)


def check_readable(saved: SavedTensor, is_expert: bool) -> None:
    """Refuses bytes that would be taken for numbers."""
    is_scaled = isinstance(saved, Fp8Matrix) or (is_expert and isinstance(saved, Fp4Matrix))
    is_mxfp4_part = saved.name.endswith(("_blocks", "_scales"))
    if (saved.dtype in BYTE_TYPES and not is_scaled) or (saved.dtype == "U8" and not is_mxfp4_part):
        raise ModelError(f"{saved.path}: {saved.name} has type {saved.dtype}. Use the BF16 model, or a GGUF of it.")
