"""One snapshot in one file that the user names: its manifest, then its pages and every checkpoint."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from outcrop.cache.disk import manifest, record
from outcrop.cache.snapshot import Blobs, CacheError, Key, Shape, Snapshot


@contextmanager
def _explaining(action: str, path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, CacheError) as error:
        raise CacheError(f"Cannot {action} {path.name!r}: {record.reason(error)}. {remedy}") from error


def write_file(path: Path, shape: Shape, snapshot: Snapshot, blobs: Blobs) -> int:
    """Returns the file's size."""
    with _explaining("save to", path, "Use another name, or check the folder's permissions and free space."):
        record.refuse_odd(path)
        with record.writing(path) as file:
            record.write(file, b"", manifest.encode(shape, snapshot))
            for key in manifest.blob_sizes(shape, snapshot):
                record.write(file, key, blobs[key])
            file.flush()
            os.fsync(file.fileno())  # unlike the store's files, this one was asked for, and may replace a good one
            return file.tell()


class SlotFile:
    def __init__(self, path: Path, descriptor: int, shape: Shape) -> None:
        found, self.snapshot, self.nbytes = manifest.read(descriptor)
        if not manifest.same_shape(found, shape):
            raise CacheError(f"it was saved with another model or other settings ({found.model!r:.200})")
        self._path, self._descriptor = path, descriptor
        self._offsets: dict[Key, int] = {}
        for key, size in manifest.blob_sizes(shape, self.snapshot).items():
            self._offsets[key] = self.nbytes
            self.nbytes += record.stored_size(size)
        if self.nbytes > os.fstat(descriptor).st_size:
            raise CacheError("it is cut short")

    def read(self, into: Blobs) -> None:
        with _explaining("restore", self._path, "Save the slot again."):
            if failures := record.read_all(into, lambda key: nullcontext((self._descriptor, self._offsets[key]))):
                raise CacheError(next(iter(failures.values())))


@contextmanager
def open_file(path: Path, shape: Shape) -> Iterator[SlotFile]:
    with ExitStack() as opened:
        with _explaining("restore", path, "Check the name, or save the slot again."):
            file = SlotFile(path, opened.enter_context(record.reading(path)), shape)
        yield file
