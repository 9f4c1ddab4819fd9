"""Snapshots on disk: the store that outlives the process, and slot files. docs/formats.md describes the bytes."""

from outcrop.cache.disk.embeddings import EmbeddingStore
from outcrop.cache.disk.folder import Folder, location
from outcrop.cache.disk.slot_file import SlotFile, open_file, write_file
from outcrop.cache.disk.store import Store

__all__ = ["EmbeddingStore", "Folder", "SlotFile", "Store", "location", "open_file", "write_file"]
