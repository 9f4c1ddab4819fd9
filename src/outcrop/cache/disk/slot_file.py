"""One snapshot in one file that the user names: its manifest, then its pages and every checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from outcrop import system
from outcrop.cache.disk import manifest, record
from outcrop.cache.disk.manifest import Manifest
from outcrop.cache.fingerprint import Settings, difference
from outcrop.cache.snapshot import Blobs, CacheError, Key, Shape, Snapshot


@contextmanager
def _explaining(action: str, path: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, CacheError) as error:
        raise CacheError(f"Cannot {action} {path.name!r}: {record.reason(error)}. {remedy}") from error


def write_file(path: Path, shape: Shape, settings: Settings, snapshot: Snapshot, blobs: Blobs) -> int:
    """Returns the file's size."""
    with _explaining("save to", path, "Use another name, or check the folder's permissions and free space."):
        record.require_plain(path)
        with system.writing_private(path) as file:
            record.write(file, b"", manifest.encode(Manifest(shape, snapshot, settings=settings)))
            for key in manifest.blob_sizes(shape, snapshot):
                record.write(file, key, manifest.as_stored(shape, snapshot, key, blobs[key]))
            system.sync(file)  # Unlike the store's files, this one was asked for, and may replace a good one.
            return file.tell()


class SlotFile:
    """An open slot file that is long enough for all its blobs. Any thread may read it while `open_file` lasts."""

    def __init__(self, path: Path, file: system.File) -> None:
        self._path = path
        self._file = file
        self.manifest, end = manifest.read(file)
        self.snapshot = self.manifest.snapshot
        self._offsets: dict[Key, int] = {}
        for key, size in manifest.blob_sizes(self.manifest.shape, self.snapshot).items():
            self._offsets[key] = end
            end += record.stored_size(size)
        self.nbytes = end
        if self.nbytes > file.size():
            raise CacheError("it is cut short")
        if self.manifest.shape.state_bytes and len(self.snapshot.tokens) not in self.snapshot.checkpoints:
            raise CacheError("it lacks the state at its end")

    def read(self, into: Blobs) -> None:
        with _explaining("restore", self._path, "Save the slot again."):
            failures = record.read_all(into, lambda key: nullcontext((self._file, self._offsets[key])))
            if failures:
                raise next(iter(failures.values()))


@contextmanager
def open_file(path: Path, shape: Shape, settings: Settings) -> Iterator[SlotFile]:
    """Raises `CacheError` unless the file's state fits an engine of this shape and these settings."""
    with ExitStack() as opened:
        with _explaining("restore", path, "Check the name, or save the slot again."):
            file = SlotFile(path, opened.enter_context(record.open_plain(path)))
        with _explaining("restore", path, "Start the server as it was then, or send the conversation again."):
            _require_fit(file.manifest, shape, settings)
        yield file


def _require_fit(saved: Manifest, shape: Shape, settings: Settings) -> None:
    refusal = f"it was saved with another model or other settings ({saved.shape.model!r:.200})"
    same_sizes = saved.shape.page_bytes == shape.page_bytes and saved.shape.state_bytes == shape.state_bytes
    if saved.settings is not None:
        differs = difference(saved.settings, settings)
    elif same_sizes and saved.shape != shape:
        # Such a file has only the fingerprint, from which no single setting can be told.
        differs = "it records only that the weights, the time of the model's file or --deterministic differ"
    else:
        differs = None
    if not differs and not same_sizes:
        differs = "its state has another size, so the model, --kv or the MTP head (--spec, --mtp) differs"
    if differs:
        raise CacheError(f"{refusal}: {differs}")
