"""Outcrop runs mixture-of-experts models far larger than the graphics card."""

from typing import TYPE_CHECKING

from outcrop.errors import ContextOverflowError, ModelError, OutcropError, RequestError

if TYPE_CHECKING:
    from outcrop.api import Chunk, Engine, Reply, Stream, ToolCall

__all__ = [
    "Chunk",
    "ContextOverflowError",
    "Engine",
    "ModelError",
    "OutcropError",
    "Reply",
    "RequestError",
    "Stream",
    "ToolCall",
]


def __getattr__(name: str) -> object:
    """The engine's libraries load on first use, so that `outcrop --help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'outcrop' has no attribute {name!r}")
    from outcrop import api

    return getattr(api, name)
