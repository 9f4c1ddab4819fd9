"""Model files: reading GGUF, and finding and downloading models."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Is told a label, the bytes done and the bytes in all."""


def no_progress(label: str, done: int, total: int) -> None:
    """The `Progress` of a caller that shows none."""
