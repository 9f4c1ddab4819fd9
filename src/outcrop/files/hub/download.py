"""Downloads files into Hugging Face's cache, where other programs find them too.

`hf_hub_download` throws away a partial file when its process ends, and a shard can take hours, so the transfer is ours.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from filelock import FileLock
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx  # type: ignore[attr-defined]

from outcrop.errors import ModelError
from outcrop.files import Progress
from outcrop.files.disk import publish, require_space
from outcrop.files.hub.cache import PARTIAL_SUFFIX

MAX_RANGE = 8 << 30  # The hub does not serve a very large file in one response.
RETRY_SECONDS = (0, 1, 2, 4, 8)  # The pauses between tries. They start again after a try that made progress.
FINAL_STATUSES = (401, 403, 404)  # Trying again would not help.
SHA256_DIGITS = 64


@dataclass(frozen=True)
class Remote:
    """A file of a repository, and its place in the cache."""

    name: str
    url: str
    size: int
    blob: Path  # It is named by its checksum, so a changed upload never resumes from the old one's bytes.

    @property
    def partial(self) -> Path:
        return self.blob.with_suffix(PARTIAL_SUFFIX)

    def missing(self) -> int:
        """The bytes that are still to be fetched."""
        try:
            return max(self.size - self.partial.stat().st_size, 0)
        except FileNotFoundError:
            return 0 if self.blob.exists() else self.size


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{repo} is gated. Accept its terms on its page, then run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"{repo} is neither a path on this machine nor a model on {constants.ENDPOINT}. "
            "Check the spelling; if the model is private, run `hf auth login`."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise ModelError(f"{repo} is not in the cache. Unset HF_HUB_OFFLINE to download it.") from error
    except (httpx.HTTPError, OSError, ValueError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else error
        raise ModelError(
            f"Cannot download {repo} from {constants.ENDPOINT}: {cause}. "
            "Check the name, the connection and the disk, and run again: what has arrived is kept."
        ) from error


def list_files(repo: str) -> tuple[str, list[str]]:
    """The newest commit and its files."""
    with _explained(repo):
        info = HfApi().model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        names = [file.rfilename for file in info.siblings or []]
        return _checksum(info.sha), [name for name in names if _stays_in_folder(name)]


def _stays_in_folder(name: str) -> bool:
    return all(part not in ("", "..") for part in name.split("/"))


def _checksum(text: str | None) -> str:
    if not text or not re.fullmatch(r"[\w-]{1,128}", text):  # It becomes a file's name.
        raise ValueError("the server does not answer as a Hugging Face hub does")
    return text


def download(repo: str, commit: str, names: list[str], cache: Path, progress: Progress) -> None:
    """Puts the files, in order, under `cache`/snapshots/`commit`."""
    with _explained(repo):
        snapshot = cache / "snapshots" / commit
        files = [_describe(repo, commit, name, cache) for name in names if not (snapshot / name).exists()]
        for folder in ("blobs", "refs"):
            (cache / folder).mkdir(parents=True, exist_ok=True)
        require_space(cache, sum(file.missing() for file in files), f"Downloading {repo}", "HF_HOME")
        locks = cache.parent / ".locks" / cache.name  # huggingface_hub takes the same locks.
        locks.mkdir(parents=True, exist_ok=True)
        total = sum(file.size for file in files)
        done = 0

        def report(before: int, count: int) -> None:
            progress(f"Downloading {repo}", before + count, total)

        for file in files:
            with FileLock(locks / f"{file.blob.name}.lock"):
                if not (snapshot / file.name).exists():  # Another process may have been quicker.
                    if not file.blob.exists():
                        _fetch(file, partial(report, done))
                    _link(file, snapshot / file.name)
            report(done, file.size)
            done += file.size
        (cache / "refs/main").write_text(commit)


def describe(repo: str, commit: str, names: list[str], cache: Path) -> list[Remote]:
    with _explained(repo):
        return [_describe(repo, commit, name, cache) for name in names]


def hollow_copy(repo: str, remote: Remote, length: int, path: Path) -> None:
    """Writes the file's first `length` bytes, and then a hole up to its full size."""
    with _explained(repo):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            with _ranged(remote, 0, min(length, remote.size)) as response:
                for data in response.iter_bytes():
                    file.write(data)
                    if file.tell() > length:  # Some mirrors ignore ranges.
                        break
            file.truncate(remote.size)


@contextmanager
def _ranged(remote: Remote, start: int, end: int) -> Iterator[Any]:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with get_session().stream(
        "GET", remote.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
    ) as response:
        hf_raise_for_status(response)
        yield response


def _describe(repo: str, commit: str, name: str, cache: Path) -> Remote:
    url = f"{constants.ENDPOINT}/{repo}/resolve/{commit}/{quote(name)}"
    found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if found.size is None:
        raise ValueError(f"the server gives no size for {name}")
    return Remote(name, url, found.size, cache / "blobs" / _checksum(found.etag))


def _link(remote: Remote, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    depth = len(link.parent.relative_to(remote.blob.parents[1]).parts)
    try:
        link.symlink_to("../" * depth + f"blobs/{remote.blob.name}")
    except OSError:  # exFAT, which is common on external disks, has no links.
        remote.blob.replace(link)


def _fetch(remote: Remote, report: Callable[[int], None]) -> None:
    with remote.partial.open("a+b") as file:
        transfer = _Transfer(remote, file, report)
        transfer.complete()
        if not transfer.is_sound():
            file.close()
            remote.partial.unlink()
            raise ModelError(f"{remote.url} arrived damaged and was deleted. Run again to download it afresh.")
        publish(file, remote.blob)


class _Transfer:
    """Appends to a partial file, which its caller owns. The checksum always covers all that the file holds.

    One thread uses it, while it holds the blob's lock.
    """

    def __init__(self, remote: Remote, file: IO[bytes], report: Callable[[int], None]) -> None:
        self._remote = remote
        self._file = file
        self._report = report
        self._checksum = hashlib.sha256()
        file.seek(0)
        while data := file.read(1 << 20):
            self._checksum.update(data)
            report(file.tell())

    def complete(self) -> None:
        """Requests the rest, and gives up only after several tries in a row that bring nothing new."""
        furthest = 0
        pauses = list(RETRY_SECONDS)
        while self._file.tell() < self._remote.size:
            try:
                self.request()
            except (httpx.TransportError, errors.HfHubHTTPError) as error:
                if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in FINAL_STATUSES:
                    raise
                if self._file.tell() > furthest:
                    furthest = self._file.tell()
                    pauses = list(RETRY_SECONDS)
                if not pauses:
                    raise
                time.sleep(pauses.pop(0))

    def request(self) -> None:
        start = self._file.tell()
        end = min(start + MAX_RANGE, self._remote.size)
        with _ranged(self._remote, start, end) as response:
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # A mirror that ignores ranges sends it all.
                self._file.seek(0)
                self._file.truncate()
                self._checksum = hashlib.sha256()
            for data in response.iter_bytes():
                self._file.write(data)
                self._checksum.update(data)
                if self._file.tell() > self._remote.size:
                    return
                self._report(self._file.tell())
        if self._file.tell() < end:
            raise httpx.ReadError("the response ended early")

    def is_sound(self) -> bool:
        """Large files are named by their SHA-256. Small ones are named by a Git id, so only their size is checked."""
        if self._file.tell() != self._remote.size:
            return False
        name = self._remote.blob.name
        return len(name) != SHA256_DIGITS or self._checksum.hexdigest() == name
