"""The public `Engine`: text and messages in, chunks of an answer out."""

from outcrop.api.engine import Engine
from outcrop.api.generation import Chunk

__all__ = ["Chunk", "Engine"]
