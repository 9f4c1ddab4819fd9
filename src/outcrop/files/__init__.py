"""Model files: reading GGUF, and finding and downloading models."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Is told a label, the bytes done and the bytes in all."""
