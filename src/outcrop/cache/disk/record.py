"""The record, of which every file is made: a block of header, then bytes in pieces that each have a checksum.

Reading raises `CacheError` if a file's bytes are wrong, and `OSError` if they could not be had. Only the first is a
reason to delete the file.
"""

import struct
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from outcrop.cache.snapshot import Blobs, CacheError, Key
from outcrop.system import File, write_direct

MAGIC = b"outcrop cache\n\0\0"
VERSION = 1
HEADER = struct.Struct("<16sIQ")  # The magic, the version and the size. A CRC-32 for each piece follows it.
CHECKSUM_BYTES = 4
BLOCK = 4096  # Records are aligned to this, so that reads can bypass the page cache.
PIECE = 4 << 20  # A checkpoint has many pieces, so that several threads can read and check it.
READERS = 8
MIN_DIRECT_BYTES = 256 << 10  # Filling the page cache with more than this would take a core from the running answers.

Bytes = NDArray[np.uint8]
Opener = Callable[[Key], AbstractContextManager[tuple[File, int]]]
"""Opens a blob's record, as a file and an offset in it."""


class NewerError(CacheError):
    """A later release wrote the file, so it must not be taken for damaged."""


def stored_size(size: int) -> int:
    return BLOCK + size + _padding(size)


def _padding(size: int) -> int:
    return -size % BLOCK


def _checksum(key: Key, piece: Bytes) -> bytes:
    """It covers the key, so that a sound record under another's name is refused too."""
    return zlib.crc32(piece.data, zlib.crc32(key)).to_bytes(CHECKSUM_BYTES, "little")


def write(file: IO[bytes], key: Key, data: Bytes) -> None:
    checksums = b"".join(_checksum(key, data[start : start + PIECE]) for start in range(0, data.size, PIECE))
    header = HEADER.pack(MAGIC, VERSION, data.size) + checksums
    file.write(header.ljust(BLOCK, b"\0"))
    done = write_direct(file, data) if data.size >= MIN_DIRECT_BYTES else 0
    file.write(data[done:].data)
    file.write(bytes(_padding(data.size)))


def read_header(file: File, offset: int) -> tuple[int, bytes]:
    """The record's size and checksums."""
    block = file.read(offset, BLOCK)
    magic, version, size = HEADER.unpack_from(block.ljust(BLOCK, b"\0"))
    if magic == MAGIC and version > VERSION:
        raise NewerError("it is from a newer version of Outcrop")
    if magic != MAGIC or version != VERSION:
        raise CacheError("it is damaged, or not a file of Outcrop's")
    if offset + stored_size(size) > file.size():
        raise CacheError("it is cut short")
    return size, block[HEADER.size :]


def read_piece(file: File, offset: int, key: Key, data: Bytes, start: int) -> None:
    """Fills the piece of `data` that begins at `start`, from the record at `offset`."""
    size, checksums = read_header(file, offset)
    piece = data[start : start + PIECE]
    piece_offset = offset + BLOCK + start
    done = _read_direct(file, piece_offset, piece)
    done += file.read_into(piece_offset + done, piece[done:])
    expected = checksums[start // PIECE * CHECKSUM_BYTES :][:CHECKSUM_BYTES]
    if size != data.size or done != piece.size or _checksum(key, piece) != expected:
        raise CacheError("it is damaged")


def _read_direct(file: File, offset: int, piece: Bytes) -> int:
    """Reads the whole blocks of a piece past the page cache, if it can. Returns how many bytes that were."""
    direct = file.direct() if piece.ctypes.data % BLOCK == 0 else None
    if direct:
        # Some file systems refuse only the read. A real fault comes again when the caller reads the rest.
        with direct, suppress(OSError):
            return direct.read_into(offset, piece[: piece.size // BLOCK * BLOCK])
    return 0


def read_all(into: Blobs, open_record: Opener) -> dict[Key, Exception]:
    """Fills the blobs, and returns those that failed. Its threads end before it returns."""
    failures: dict[Key, Exception] = {}

    def fill(key: Key, start: int) -> None:
        try:
            with open_record(key) as (file, offset):
                read_piece(file, offset, key, into[key], start)
        except (OSError, CacheError) as error:
            failures[key] = error.with_traceback(None)

    with ThreadPoolExecutor(READERS, "outcrop-cache-reader") as readers:
        reads = [readers.submit(fill, key, start) for key in into for start in range(0, into[key].size, PIECE)]
    for read in reads:
        read.result()
    return failures


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def require_plain(path: Path) -> None:
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise CacheError("it is a link, or not a plain file")


def open_plain(path: Path) -> File:
    require_plain(path)
    return File.open(path, follow_links=False)
