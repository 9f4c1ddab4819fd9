"""The one place where the user's bytes become text: files and pipes.

Text is UTF-8, or UTF-16 that starts with a byte order mark, whatever the locale. Line endings become "\\n".
"""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from outcrop import system

MAX_FILE_BYTES = 1 << 20


def decode(chunks: Iterable[bytes]) -> Iterator[str]:
    """The text, in pieces as the chunks arrive. Raises ValueError with a clause that says what is wrong."""
    line_endings = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        pieces, _ = webencodings.iter_decode(chunks, "utf-8", errors="strict")
        for piece in pieces:
            if "\0" in piece:
                raise ValueError("it is not UTF-8 text: it has a NUL byte, like binary data or unmarked UTF-16")
            yield line_endings.decode(piece)
    except UnicodeError:
        raise ValueError("it is not UTF-8 text, nor UTF-16 with a byte order mark") from None
    yield line_endings.decode("", final=True)


def read_stream(stream: io.BufferedIOBase, max_bytes: int) -> str:
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"it has over {max_bytes:,} bytes")
    return "".join(decode([data]))


def read_lines(stream: io.BufferedIOBase, max_line_length: int) -> Iterator[str]:
    """Each line without its ending, as soon as it has arrived."""
    unfinished = io.StringIO()
    for piece in decode(iter(stream.read1, b"")):
        *line_ends, rest = piece.split("\n")
        for line_end in line_ends:
            yield unfinished.getvalue() + line_end
            unfinished = io.StringIO()
        unfinished.write(rest)
        if unfinished.tell() > max_line_length:
            raise ValueError(f"a line has over {max_line_length:,} characters")
    if unfinished.tell():
        yield unfinished.getvalue()


def read_text(name: str | Path) -> str:
    """A small file. Raises OSError or ValueError."""
    with system.user_path(name).open("rb") as file:
        return read_stream(file, MAX_FILE_BYTES)
