"""The record, of which every file is made: a block of header, then bytes in pieces that each have a checksum."""

import os
import stat
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.cache.snapshot import Blobs, CacheError, Key

MAGIC, VERSION = b"outcrop cache\n\0\0", 1
HEADER = struct.Struct("<16sIQ")  # magic, version, size; then a CRC-32 for each piece
BLOCK = 4096  # what reads that bypass the page cache are aligned to
PIECE = 4 << 20  # so that a checkpoint is read and checked by many threads
READERS = 16

Bytes = NDArray[np.uint8]


class NewerError(CacheError):
    """A later release wrote the file, so it must not be taken for damaged."""


def stored_size(size: int) -> int:
    return BLOCK + size + -size % BLOCK


def _checksum(key: Key, piece: Bytes) -> bytes:
    """It covers the key, so that a sound record under another's name is refused too."""
    return zlib.crc32(piece.data, zlib.crc32(key)).to_bytes(4, "little")


def write(file: IO[bytes], key: Key, data: Bytes) -> None:
    sums = b"".join(_checksum(key, data[start : start + PIECE]) for start in range(0, data.size, PIECE))
    file.write((HEADER.pack(MAGIC, VERSION, data.size) + sums).ljust(BLOCK, b"\0"))
    file.write(data.data)
    file.write(bytes(-data.size % BLOCK))


def read_header(descriptor: int, offset: int) -> tuple[int, bytes]:
    """The record's size and checksums."""
    block = os.pread(descriptor, BLOCK, offset)
    magic, version, size = HEADER.unpack_from(block.ljust(BLOCK, b"\0"))
    if magic == MAGIC and version > VERSION:
        raise NewerError("it is from a newer version of Outcrop")
    if (magic, version) != (MAGIC, VERSION):
        raise CacheError("it is damaged, or not a file of Outcrop's")
    if offset + stored_size(size) > os.fstat(descriptor).st_size:
        raise CacheError("it is cut short")
    return size, block[HEADER.size :]


def read_piece(descriptor: int, offset: int, key: Key, data: Bytes, start: int) -> None:
    """Fills the piece of `data` that begins at `start`, from the record at `offset`."""
    size, sums = read_header(descriptor, offset)
    piece, place, done = data[start : start + PIECE], offset + BLOCK + start, 0
    if piece.ctypes.data % BLOCK == 0 and (direct := system.open_direct(descriptor)) >= 0:
        try:
            done = os.preadv(direct, [piece[: piece.size // BLOCK * BLOCK].data], place)
        except OSError:  # some file systems only refuse now; a real fault comes again below
            pass
        finally:
            os.close(direct)
    done += os.preadv(descriptor, [piece[done:].data], place + done)
    if (size, done) != (data.size, piece.size) or sums[start // PIECE * 4 :][:4] != _checksum(key, piece):
        raise CacheError("it is damaged")


def read_all(into: Blobs, find: Callable[[Key], AbstractContextManager[tuple[int, int]]]) -> Mapping[Key, str]:
    """`find` opens a blob's record, as a descriptor and an offset. Returns the blobs that failed, with why."""
    failures = {}

    def fill(job: tuple[Key, int]) -> None:
        key, start = job
        try:
            with find(key) as (descriptor, offset):
                read_piece(descriptor, offset, key, into[key], start)
        except (OSError, CacheError) as error:
            failures[key] = reason(error)

    with ThreadPoolExecutor(READERS, "outcrop-cache-reader") as readers:
        list(readers.map(fill, [(key, start) for key, data in into.items() for start in range(0, data.size, PIECE)]))
    return failures


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def refuse_odd(path: Path) -> None:
    if os.path.lexists(path) and not stat.S_ISREG(path.lstat().st_mode):
        raise CacheError("it is a link, or not a plain file")


@contextmanager
def reading(path: Path) -> Iterator[int]:
    refuse_odd(path)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)  # even if it was swapped just now
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A private file that gets its name when it is whole. A rename never follows a link."""
    descriptor, draft = tempfile.mkstemp(".partial", "outcrop-", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
