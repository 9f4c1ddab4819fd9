"""The loaded LoRA adapters, and the scales that an answer gives them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from outcrop.config import MAX_ADAPTERS, MAX_LORA_SCALE, Config
from outcrop.engine.request import Adaptation
from outcrop.errors import RequestError
from outcrop.files.gguf import ModelFile
from outcrop.files.gguf.adapter import Adapter


class LoraScale(BaseModel):
    """One entry of a request's `lora`."""

    id: int = Field(ge=0)
    scale: float = Field(default=0.0, ge=-MAX_LORA_SCALE, le=MAX_LORA_SCALE)


LoraScales = Annotated[list[LoraScale], Field(max_length=MAX_ADAPTERS)]


@dataclass(frozen=True)
class AdapterInfo:
    id: int
    path: Path
    scale: float


class AdapterControl:
    """Owns the default scales, which are replaced as a whole. Any thread may call it."""

    def __init__(self, file: ModelFile, config: Config) -> None:
        self._adapters = [Adapter(each) for each in file.adapters]
        self._defaults = tuple(0.0 if config.lora_init_without_apply else scale for _, scale in config.adapters)

    def list(self) -> list[AdapterInfo]:
        pairs = enumerate(zip(self._adapters, self._defaults, strict=True))
        return [AdapterInfo(number, adapter.file.path, scale) for number, (adapter, scale) in pairs]

    def set_defaults(self, chosen: Sequence[LoraScale]) -> None:
        """They count for the requests that come afterwards."""
        self._defaults = self._scales(chosen)

    def _scales(self, chosen: Sequence[LoraScale]) -> tuple[float, ...]:
        """An adapter that is not listed gets 0."""
        scales = [0.0] * len(self._adapters)
        for each in chosen:
            if each.id >= len(scales):
                remedy = f"Use an id from 0 to {len(scales) - 1}." if scales else "Load one with --lora."
                raise RequestError(f"There is no LoRA adapter {each.id}. {remedy}")
            scales[each.id] = each.scale
        return tuple(scales)

    def adaptation(self, chosen: Sequence[LoraScale] | None) -> Adaptation:
        """Without a choice, the defaults count. Where every scale is 0, the model is as it is without adapters."""
        scales = self._defaults if chosen is None else self._scales(chosen)
        used = [(adapter.identity, scale) for adapter, scale in zip(self._adapters, scales, strict=True) if scale]
        return Adaptation(scales, hashlib.sha256(repr(used).encode()).hexdigest()[:32]) if used else Adaptation()
