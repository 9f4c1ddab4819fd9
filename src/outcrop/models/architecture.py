"""All that is particular to one architecture. Each file in `text` makes one of these records."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from outcrop.memory.layout import Layout
from outcrop.models.conversion import Conversion
from outcrop.models.decoder import Decoder

ASSISTANT_KEYS = "assistant."  # Once it is joined to a model, an assistant's keys follow this prefix.


@dataclass(frozen=True)
class MtpFile:
    """What a separate file of an MTP head must hold. The head is a layer like the model's last attention layer."""

    own_tensors: tuple[str, ...]
    """What it has besides, as `nextn.NAME.weight`."""
    left_out: tuple[str, ...] = ()
    """The starts of the names of tensors and keys that belong to some of the model's layers, but never to the head."""
    stacked: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Parts of names that mark several matrices in one tensor, each with the parts that mark them when apart."""
    sizes: tuple[str, ...] = ()
    """The starts of the architecture's own keys in which the head must agree with the model."""
    twin: str = "attn_output"
    """A tensor that the model's attention layers have, and its others do not."""
    moved: Mapping[str, str] = field(default_factory=dict)
    """Tensors of the head that its file keeps outside the layers, each with its name in the head's layer."""


@dataclass(frozen=True)
class Architecture:
    name: str
    """The value of `general.architecture`."""
    build: Callable[[Layout], Decoder[Any]]
    conversion: Conversion
    mtp: MtpFile | None = None
    """It is None if the architecture has no MTP head that is one more layer."""
    assistant: "Architecture | None" = None
    """An MTP head that is published as a model of another architecture. `build` finds it joined to the model's file."""
    true_splits: Mapping[str, str] = field(default_factory=dict)
    """Where published files name the wrong rule for splitting text (`tokenizer.ggml.pre`), this gives the right one."""
    turn_ends: tuple[str, ...] = ()
    """The tokens that end its turn, if those are not the usual ones."""
    other_names: tuple[str, ...] = ()
    """Some published files spell its name so."""
