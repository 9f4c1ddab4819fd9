"""Reads GGUF files."""

from outcrop.files.gguf.header import Tensor
from outcrop.files.gguf.identity import content_identity
from outcrop.files.gguf.model import ModelChangedError, ModelFile, shard_names
from outcrop.files.gguf.quants import I32, QUANTS, Quant

__all__ = ["I32", "QUANTS", "ModelChangedError", "ModelFile", "Quant", "Tensor", "content_identity", "shard_names"]
