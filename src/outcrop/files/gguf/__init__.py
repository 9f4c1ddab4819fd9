"""Reads GGUF files."""

from outcrop.files.gguf.header import Tensor
from outcrop.files.gguf.identity import content_identity
from outcrop.files.gguf.model import ModelChangedError, ModelFile, shard_names
from outcrop.files.gguf.quants import QUANTS, Quant

__all__ = ["QUANTS", "ModelChangedError", "ModelFile", "Quant", "Tensor", "content_identity", "shard_names"]
