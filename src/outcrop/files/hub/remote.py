"""Asks the hub what a repository holds, and for parts of its files."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from outcrop.files.hub.cache import PARTIAL_SUFFIX, cache_of
from outcrop.files.hub.failures import explained, patiently

LIKE_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Remote:
    """A file of a repository, and its place in the cache."""

    name: str
    url: str
    size: int
    blob: Path  # It is named by its ETag, so a changed upload never resumes from the old one's bytes.
    sha256: str | None  # The hub states it only for large files, and a mirror may not at all.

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
    def ranged(self, start: int, end: int) -> Iterator[Any]:
        """The response for those bytes. A mirror that ignores ranges sends the whole file, with the status 200."""
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", self.url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            yield response


@dataclass(frozen=True)
class Listing:
    """A repository's newest commit."""

    repo: str
    commit: str
    files: Mapping[str, RepoSibling]

    @property
    def names(self) -> list[str]:
        return list(self.files)

    @property
    def snapshot(self) -> Path:
        """Its folder in the cache, which need not exist."""
        return cache_of(self.repo) / "snapshots" / self.commit

    def describe(self, names: list[str]) -> list[Remote]:
        with explained(self.repo):
            return [patiently(partial(self._describe, name)) for name in names]

    def _describe(self, name: str) -> Remote:
        url = f"{constants.ENDPOINT}/{self.repo}/resolve/{self.commit}/{quote(name)}"
        found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if found.size is None:
            raise ValueError(f"the server gives no size for {name}")
        etag = _as_file_name(found.etag)
        listed = self.files[name]
        sha256 = listed.lfs.sha256 if listed.lfs else None
        if not sha256 and not listed.blob_id and LIKE_SHA256.fullmatch(etag):  # The listing has no details.
            sha256 = _linked_sha256(url)
        return Remote(name, url, found.size, cache_of(self.repo) / "blobs" / etag, sha256)


def list_files(repo: str) -> Listing:
    ask = partial(HfApi().model_info, repo, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    with explained(repo):
        info = patiently(ask, first_contact=True)
        files = {file.rfilename: file for file in info.siblings or [] if _stays_in_folder(file.rfilename)}
        return Listing(repo, _as_file_name(info.sha), files)


def _linked_sha256(url: str) -> str | None:
    """The hub's own header names a large file by its SHA-256. A plain ETag of as many digits may be any hash."""
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    response = get_session().head(url, headers=build_hf_headers(), follow_redirects=False, timeout=timeout)
    hf_raise_for_status(response)
    linked = LIKE_SHA256.search(response.headers.get(constants.HUGGINGFACE_HEADER_X_LINKED_ETAG, ""))
    return linked[0] if linked else None


def _stays_in_folder(name: str) -> bool:
    return all(part not in ("", "..") for part in name.split("/"))


def _as_file_name(text: str | None) -> str:
    if not text or not re.fullmatch(r"[\w-]{1,128}", text):
        raise ValueError("the server does not answer as a Hugging Face hub does")
    return text
