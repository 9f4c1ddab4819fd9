"""Hollow copies of the hub's files: their headers, in sparse files of the full size. That is enough to plan with."""

from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO

from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from outcrop import system
from outcrop.files import safetensors
from outcrop.files.gguf.header import MAX_HEADER, holds_whole_header
from outcrop.files.hub.failures import explained, patiently
from outcrop.files.hub.remote import Listing, Remote

FIRST_GGUF_BYTES = 16 << 10  # Nothing says where a GGUF header ends, so this is doubled until the header parses.


def hollow_copies(listing: Listing, names: list[str], folder: Path) -> list[Remote]:
    """The weights read as zeros. A file that is neither GGUF nor safetensors is copied whole."""
    remotes = listing.describe(names)
    with explained(listing.repo):
        for remote in remotes:
            path = folder / remote.name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb", buffering=0) as file:
                if path.suffix.lower() == ".gguf":
                    _copy_gguf_header(remote, file, path)
                elif path.suffix == ".safetensors":
                    _copy_safetensors_header(remote, file, path)
                else:
                    _copy(remote, file, 0, MAX_HEADER)
                system.extend_sparsely(file, remote.size)
    return remotes


def _copy_gguf_header(remote: Remote, file: IO[bytes], path: Path) -> None:
    length = FIRST_GGUF_BYTES
    _copy(remote, file, 0, length)
    while length < remote.size and not holds_whole_header(path):
        _copy(remote, file, length, 2 * length)
        length *= 2


def _copy_safetensors_header(remote: Remote, file: IO[bytes], path: Path) -> None:
    _copy(remote, file, 0, safetensors.LENGTH_BYTES)
    end = safetensors.LENGTH_BYTES + int.from_bytes(path.read_bytes(), "little")
    if end <= MAX_HEADER:  # Otherwise it is damaged, which reading it reports.
        _copy(remote, file, safetensors.LENGTH_BYTES, end)
    system.extend_sparsely(file, remote.size)
    for tensor in safetensors.tensors_in(path):
        if tensor.dtype == "I64":  # These few numbers are settings, which a conversion puts in its header.
            _copy(remote, file, tensor.offset, tensor.offset + tensor.nbytes)


def _copy(remote: Remote, file: IO[bytes], start: int, end: int) -> None:
    end = min(end, remote.size)
    if start < end:
        patiently(partial(_request, remote, file, start, end))


def _request(remote: Remote, file: IO[bytes], start: int, end: int) -> None:
    with remote.ranged(start, end) as response:
        file.seek(start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0)
        for data in response.iter_bytes():
            wanted = data[: end - file.tell()]
            file.write(wanted)
            if len(wanted) < len(data):
                break
    if file.tell() < end:
        raise httpx.ReadError("the response ended early")
