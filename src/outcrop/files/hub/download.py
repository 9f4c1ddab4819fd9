"""Downloads files into Hugging Face's cache, where other programs find them too.

`hf_hub_download` throws away a partial file when its process ends, and a shard can take hours, so the transfer is ours.
"""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO

from filelock import FileLock
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from outcrop import system
from outcrop.errors import ModelError
from outcrop.files import Progress
from outcrop.files.disk import publish, require_space
from outcrop.files.hub.cache import OWN_WEIGHTS, cache_of, lock_of
from outcrop.files.hub.failures import explained, patiently
from outcrop.files.hub.remote import LIKE_SHA256, Listing, Remote

log = logging.getLogger("outcrop")

MAX_RANGE = 8 << 30  # The hub does not serve a very large file in one response.


def download(listing: Listing, names: list[str], progress: Progress) -> None:
    """Puts the files, in order, in the listing's snapshot."""
    repo = listing.repo
    cache = cache_of(repo)
    snapshot = listing.snapshot
    with explained(repo):
        files = listing.describe([name for name in names if not (snapshot / name).exists()])
        for folder in ("blobs", "refs"):
            (cache / folder).mkdir(parents=True, exist_ok=True)
        require_space(cache, sum(file.missing() for file in files), f"Downloading {repo}", "HF_HOME")
        if any(file.name.endswith(".safetensors") and file.missing() for file in files):
            (cache / OWN_WEIGHTS).touch()
        total = sum(file.size for file in files)
        done = 0

        def report(before: int, count: int) -> None:
            progress(f"Downloading {repo}", before + count, total)

        for file in files:
            with FileLock(lock_of(file.blob)):
                if not (snapshot / file.name).exists():  # Another process may have been quicker.
                    if not file.blob.exists():
                        _fetch(file, partial(report, done))
                    _link(file, snapshot / file.name)
            report(done, file.size)
            done += file.size
        (cache / "refs/main").write_text(listing.commit)


def _link(remote: Remote, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    depth = len(link.parent.relative_to(remote.blob.parents[1]).parts)
    with suppress(OSError):
        link.symlink_to(Path("../" * depth, "blobs", remote.blob.name))
    if not link.is_symlink():  # exFAT has no links, and Windows allows them only in Developer Mode.
        system.replace(remote.blob, link)


def _fetch(remote: Remote, report: Callable[[int], None]) -> None:
    with remote.partial.open("a+b") as file:
        transfer = _Transfer(remote, file, report)
        transfer.complete()
        checksum = transfer.sha256()
        if file.tell() != remote.size or remote.sha256 not in (None, checksum):
            file.close()
            remote.partial.unlink()
            raise ModelError(f"{remote.url} arrived damaged and was deleted. Run again to download it afresh.")
        if not remote.sha256 and LIKE_SHA256.fullmatch(remote.blob.name) and remote.blob.name != checksum:
            log.warning("Only the size of %s was checked, since the server does not give its SHA-256.", remote.name)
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
        while self._file.tell() < self._remote.size:
            patiently(self.request, self._file.tell)

    def request(self) -> None:
        start = self._file.tell()
        end = min(start + MAX_RANGE, self._remote.size)
        if start >= end:  # The connection failed just after the last byte.
            return
        with self._remote.ranged(start, end) as response:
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

    def sha256(self) -> str:
        return self._checksum.hexdigest()
