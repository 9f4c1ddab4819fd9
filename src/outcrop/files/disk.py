"""What downloads and conversions share: both write a large file slowly, and may be killed at any moment."""

import os
import shutil
from pathlib import Path
from typing import IO

from outcrop import system
from outcrop.errors import ModelError


def nearest(folder: Path) -> Path:
    """The folder if it exists, and otherwise its closest ancestor that does."""
    # Unlike `Path.exists`, this does not raise for a folder that may not be entered.
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110


def is_snapshots(folder: Path) -> bool:
    """Whether it holds a model's commits in Hugging Face's cache."""
    return folder.name == "snapshots" and folder.parent.name.startswith("models--")


def require_space(folder: Path, size: int, purpose: str, variable: str) -> None:
    """`variable` is the environment variable that moves the folder."""
    free = shutil.disk_usage(folder).free
    if free < size:
        raise ModelError(
            f"{purpose} needs {size / 1e9:,.2f} GB, and {folder} has {free / 1e9:,.2f} GB free. "
            f"Make room, or point {variable} at a larger disk."
        )


def publish(file: IO[bytes], target: Path) -> None:
    """Closes a finished file and gives it its name. Its bytes reach the disk first, so a power cut cannot halve it."""
    system.sync(file)
    file.close()
    system.replace(Path(file.name), target)
