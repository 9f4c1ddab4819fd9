"""Reads a pipe or a file on standard input."""

import errno
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from outcrop import text
from outcrop.errors import OutcropError

MAX_BYTES = 64 << 20  # This is far beyond any model's context.


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_all() -> str:
    with _reported():
        return text.read_stream(_stream(), MAX_BYTES)
    return ""


def read_lines() -> Iterator[str]:
    """Each line without its ending, as soon as it has arrived."""
    with _reported():
        yield from text.read_lines(_stream(), MAX_BYTES)


def _stream() -> io.BufferedIOBase:
    if sys.stdin is None or not sys.stdin.readable():
        return io.BytesIO()
    return cast(io.BufferedIOBase, sys.stdin.buffer)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise OutcropError(f"Cannot use standard input: {error}. Give it UTF-8 text that fits the context.") from None
    except OSError as error:
        if error.errno != errno.EBADF:  # `nohup` leaves standard input open for writing only, which means no input.
            raise OutcropError(f"Cannot read standard input: {error.strerror}. Redirect it from a file.") from None
