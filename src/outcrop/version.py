"""Outcrop's version."""

from functools import cache
from importlib import metadata


@cache
def version() -> str:
    try:
        return metadata.version("outcrop")
    except metadata.PackageNotFoundError:
        return "unknown"
