"""Saved matrices of 8-bit or 4-bit floats, each with a tensor of scales."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import ModelError
from outcrop.files.safetensors import Fields, SavedTensor
from outcrop.kernels.memory import ceil_div
from outcrop.models.conversion import MXFP4, Floats, expect, mxfp4_blocks

USUAL_BLOCK = (128, 128)  # Unless config.json says otherwise, a block has so many rows and columns.
# These replace ".weight". The last follows the name of stacked experts, which has no ".weight".
SCALE_SUFFIXES = (".scale", ".weight_scale_inv", ".weight_scale", "_scale_inv")
# These serve only engines that also round their inputs or their KV cache to FP8.
ACTIVATION_SCALES = (".activation_scale", "_activation_scale", ".input_scale", ".k_scale", ".v_scale")
BYTE_TYPES = ("F8_E4M3", "F8_E8M0", "I8")
EXPONENT_TYPES = ("F8_E8M0", "U8")
EXPONENT_BIAS = 127

_SHARD = re.compile(r"\.shard_\d+")  # The shards of a table share one scale.


def is_fp8(quantisation: Fields) -> bool:
    """Whether a `quantization_config` describes weights that need only be multiplied by their scales."""
    method = quantisation.get("quant_method")
    if method != "compressed-tensors":
        return method == "fp8"
    is_rotated = bool(quantisation.get("transform_config"))
    return not is_rotated and all(each["type"] == "float" and each["num_bits"] == 8 for each in _schemes(quantisation))


def _schemes(quantisation: Fields) -> list[Fields]:
    """How the compressed-tensors library has quantised each group of weights."""
    return [group["weights"] for group in quantisation.get("config_groups", {}).values() if group["weights"]]


def _block_of(config: Fields) -> tuple[int, int]:
    quantisation = config.get("quantization_config") or {}
    stated = [quantisation.get("weight_block_size")]
    for scheme in _schemes(quantisation):
        stated.append(scheme.get("block_structure"))
        if scheme.get("strategy") == "group":  # A group is so many columns of one row.
            stated.append((1, scheme["group_size"]))
    rows, cols = next(filter(None, stated), USUAL_BLOCK)
    return int(rows), int(cols)


@cache
def _e4m3_values() -> Floats:
    """A code has a sign, four bits of exponent and three of mantissa. The highest of each sign is not a number."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponents, 8 + mantissas, 2 * mantissas) * 2.0 ** (exponents - 10)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


@dataclass(frozen=True)
class Fp8Matrix(SavedTensor):
    """A matrix, or a stack of experts. It reads as floats."""

    scales: SavedTensor
    """They have the same axes."""
    spans: tuple[int, ...]
    """How far one scale reaches along each axis."""

    def read(self, rows: range) -> NDArray[Any]:
        *row_spans, col_span = self.spans
        places = np.unravel_index(np.array(rows), self.shape[:-1])
        blocks = [place // span for place, span in zip(places, row_spans, strict=True)]
        scale_rows = np.ravel_multi_index(blocks, self.scales.shape[:-1])
        first = int(scale_rows.min())
        scales = self.scales.read(range(first, int(scale_rows.max()) + 1)).astype(np.float32)
        if self.scales.dtype in EXPONENT_TYPES:
            scales = np.exp2(scales - EXPONENT_BIAS)
        spread = scales[scale_rows - first].repeat(col_span, axis=1)[:, : self.width]
        values: Floats = _e4m3_values()[super().read(rows)] * spread
        return values


@dataclass(frozen=True)
class Fp4Matrix(SavedTensor):
    """A byte holds two values, so `shape` counts half of the columns. GGUF has the same type, in another order."""

    scales: SavedTensor

    def blocks(self) -> NDArray[np.uint8]:
        rows = range(self.rows)
        return mxfp4_blocks(self.read(rows).view(np.uint8), self.scales.read(rows).view(np.uint8))


def join_scales(tensors: list[SavedTensor], config: Fields) -> list[SavedTensor]:
    """Each matrix that has scales takes them in. They leave the list, and so do the scales of activations."""
    by_name = {saved.name: saved for saved in tensors}
    joined: list[SavedTensor] = []
    taken = set()
    for saved in tensors:
        stem = saved.name.removesuffix(".weight")
        names = [start + suffix for start in (stem, _SHARD.sub("", stem)) for suffix in SCALE_SUFFIXES]
        scales = next((by_name[name] for name in names if name in by_name), None)
        if scales and saved.dtype == "F8_E4M3":
            joined.append(_fp8_matrix(saved, scales, _block_of(config)))
            taken.add(scales.name)
        elif scales and saved.dtype == "I8":
            joined.append(_fp4_matrix(saved, scales))
            taken.add(scales.name)
        elif not saved.name.endswith(ACTIVATION_SCALES):
            joined.append(saved)
    return [saved for saved in joined if saved.name not in taken]


def _fp8_matrix(saved: SavedTensor, scales: SavedTensor, block: tuple[int, int]) -> Fp8Matrix:
    """There may be a scale for the whole tensor, for each expert, for each row or for each block."""
    axes = len(saved.shape)
    expect(saved, axes >= 2)
    counts = (*scales.shape, *[1] * axes)[:axes]  # The last axes may be left out if they have one scale.
    expect(scales, math.prod(counts) == math.prod(scales.shape))
    spans = []
    for length, count, block_length in zip(saved.shape, counts, (*[1] * (axes - 2), *block), strict=True):
        fitting = [span for span in (length, 1, block_length) if span > 0 and ceil_div(length, span) == count]
        expect(scales, bool(fitting))
        spans.append(fitting[0])
    scales = replace(scales, shape=counts)
    return Fp8Matrix(saved.name, saved.dtype, saved.shape, saved.path, saved.offset, scales, tuple(spans))


def _fp4_matrix(saved: SavedTensor, scales: SavedTensor) -> Fp4Matrix:
    expect(saved, len(saved.shape) == 2)
    expect(scales, scales.dtype == "F8_E8M0" and scales.shape == (saved.rows, 2 * saved.width / MXFP4.block))
    return Fp4Matrix(saved.name, saved.dtype, saved.shape, saved.path, saved.offset, scales)


def check_readable(saved: SavedTensor, is_expert: bool = False) -> None:
    """Refuses bytes that would be taken for numbers."""
    is_scaled = isinstance(saved, Fp8Matrix) or (is_expert and isinstance(saved, Fp4Matrix))
    if saved.dtype == "F8_E4M3" and not is_scaled:
        raise ModelError(
            f"{saved.path}: {saved.name} has type F8_E4M3, but no scales. "
            "Download the whole model again, or use the BF16 model or a GGUF of it."
        )
    is_mxfp4_part = saved.name.endswith(("_blocks", "_scales"))
    if (saved.dtype in BYTE_TYPES and not is_scaled) or (saved.dtype == "U8" and not is_mxfp4_part):
        raise ModelError(f"{saved.path}: {saved.name} has type {saved.dtype}. Use the BF16 model, or a GGUF of it.")
