"""The public `Engine`: text and messages in, chunks of an answer out."""

from outcrop.api.engine import Engine
from outcrop.api.generation import Chunk
from outcrop.api.reply import Reply, ToolCall
from outcrop.api.stream import Stream

__all__ = ["Chunk", "Engine", "Reply", "Stream", "ToolCall"]
