"""The terms in which an architecture says how its GGUF is made from the model that transformers saves.

GGUF files have llama.cpp's names and row order. A tensor's *kind* is its GGUF name without the layer's prefix and
without ".weight". The names of saved tensors leave out the same two parts.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import ModelError
from outcrop.files.gguf import QUANTS, Quant
from outcrop.files.safetensors import Fields, SavedTensor

SLICE_VALUES = 1 << 18  # So many values are read at a time, and stay in the processor's cache with their temporaries.
MXFP4 = QUANTS["MXFP4"]

Floats = NDArray[np.float32]
Keys = dict[str, Any]
"""GGUF metadata, without the architecture's prefix."""
Runs = list[tuple[SavedTensor, range]]
"""Saved rows, in their new order."""
Slices = Iterable[Callable[[], NDArray[Any]]]
"""Independent jobs whose results, joined, are a tensor."""


@dataclass(frozen=True)
class Weight:
    """A tensor of the GGUF file."""

    name: str
    shape: tuple[int, ...]
    slices: Slices
    quant: Quant | None = None
    """If it is set, the slices give bytes of this type, and not floats."""


@dataclass(frozen=True)
class Source:
    """What is saved of one kind of tensor in one layer."""

    config: Fields
    prefix: str
    kind: str
    parts: Mapping[int | None, SavedTensor]
    """Experts and shards are under their numbers. A tensor that is saved whole is under None."""
    sibling: Callable[[str], SavedTensor]
    """Finds the layer's tensor of another kind."""

    @property
    def is_whole(self) -> bool:
        return self.parts.keys() == {None}

    @property
    def first(self) -> SavedTensor:
        return next(iter(self.parts.values()))

    @property
    def whole(self) -> SavedTensor:
        if not self.is_whole:
            raise mismatch(self.first.path, f"{self.first.name} is in parts")
        return self.first

    def numbered(self, count: int) -> list[SavedTensor]:
        """The parts in order, of which there must be that many."""
        if len(self.parts) != count or self.parts.keys() != set(range(count)):
            found = f"it has {len(self.parts)} of the {count} tensors like {self.first.name}"
            raise mismatch(self.first.path.parent, found)
        return [self.parts[number] for number in range(count)]

    def name(self, kind: str | None = None) -> str:
        """The GGUF name of this kind of tensor, or of another in the same layer."""
        name = self.prefix + (kind or self.kind)
        return name if name.endswith((".bias", ".scale")) else f"{name}.weight"


Transform = Callable[[Source], Iterable[Weight]]


@dataclass(frozen=True)
class Conversion:
    """What an architecture adds to the fields and names that all share, which are in `convert`."""

    model_types: Mapping[str, Fields]
    """Each `model_type` of config.json, with what transformers assumes for the fields that it leaves out."""
    required: Fields = field(default_factory=dict)
    """Fields for which GGUF has no key, so that any other value would silently give another model."""
    normalise: Callable[[Fields], Fields] = lambda config: config
    """Gives the fields that all architectures have their usual names and meanings."""
    quantised_by: str | None = None
    """A `quant_method` whose tensors its transforms read. Every architecture may be in FP8."""
    keys: Callable[[Fields, bool], Keys] = lambda config, has_mtp: {}
    """Gives its own metadata, from config.json and whether there is an MTP head."""
    tensor_keys: Callable[[SavedTensor], Keys] = lambda saved: {}
    """Gives the metadata that comes from a saved tensor."""
    global_kinds: Mapping[str, str] = field(default_factory=dict)
    """The kinds of its own tensors outside the layers, by their saved names."""
    layer_kinds: Mapping[str, str | None] = field(default_factory=dict)
    """The same for those in a layer or the MTP head. None marks a tensor that is not stored."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Saved names that stand for others."""
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    """By kind, for the tensors that are not copied as they are."""
    rope_tensors: Mapping[str, Callable[[Fields], Weight]] = field(default_factory=dict)
    """By `rope_type`, for the kinds of scaling that GGUF stores as a tensor."""
    tokenizer_model: str | None = None
    """GGUF's name for its tokenizer, if that is a kind of its own: one that lists merges of plain characters."""
    needs_bos: bool = False
    """Whether every text must start with BOS, even if the tokenizer leaves that to the chat template."""
    split_names: Mapping[str, str] = field(default_factory=dict)
    """Its own names for the patterns that split text."""
    text_tokens: tuple[str, ...] = ()
    """Special tokens that GGUF files mark as text, since an answer's parser reads them."""


def sizes(config: Fields, fields: Mapping[str, str]) -> Keys:
    """Copies positive whole numbers. `fields` gives the field of config.json for each key."""
    for name in fields.values():
        if type(config[name]) is not int or not 0 < config[name] < 1 << 31:
            raise ValueError(f"{name} must be a positive whole number")
    return {key: config[name] for key, name in fields.items()}


def sliding_keys(config: Fields, period: int) -> Keys:
    """Unless config.json lists its layers' kinds, every `period`th sees all tokens."""
    slides = [(layer + 1) % period != 0 for layer in range(config["num_hidden_layers"])]
    if "layer_types" in config:
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
    keys = sizes(config, {"attention.sliding_window": "sliding_window"})
    return keys | {"attention.sliding_window_pattern": np.array(slides, bool)}


def renamed(kind: str) -> Transform:
    return lambda source: [Weight(source.name(kind), source.whole.shape, slices(all_rows(source.whole)))]


def exact(source: Source) -> list[Weight]:
    """A small tensor that suffers from rounding stays in F32."""
    return [Weight(source.name(), source.whole.shape, slices(all_rows(source.whole)), QUANTS["F32"])]


def mismatch(path: Path, why: str) -> ModelError:
    return ModelError(f"{path} does not match its config.json: {why}. Download the whole model again.")


def expect(saved: SavedTensor, condition: bool) -> None:
    """The condition is on the tensor's shape."""
    if not condition:
        raise mismatch(saved.path, f"{saved.name} has shape {saved.shape}")


def all_rows(*tensors: SavedTensor) -> Runs:
    return [(saved, range(saved.rows)) for saved in tensors]


def row_groups(saved: SavedTensor, order: Iterable[int], size: int, start: int = 0) -> Runs:
    """Groups of `size` rows, which are numbered from row `start`, in that order."""
    return [(saved, range(start + group * size, start + (group + 1) * size)) for group in order]


def mxfp4_blocks(packed: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A saved byte holds two neighbouring codes. In GGUF it holds codes i and i + 16, after the block's exponent."""
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*exponents.shape, 2, MXFP4.block // 2)
    return np.concatenate([exponents[..., None], codes[..., 0, :] | codes[..., 1, :] << 4], axis=-1)


def slices(runs: Runs, edit: Callable[[Floats], Floats] | None = None, group: int = 1) -> Slices:
    """Reads the rows a few at a time. `edit` is given whole groups of `group` rows."""

    def read(saved: SavedTensor, rows: range) -> Floats:
        values = saved.read(rows).astype(np.float32, copy=False)
        return edit(values) if edit else values

    for saved, rows in runs:
        step = max(SLICE_VALUES // saved.width // group, 1) * group
        for start in range(0, len(rows), step):
            yield partial(read, saved, rows[start : start + step])
