"""The record that describes a snapshot: a line of JSON, then its tokens."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from outcrop.cache.disk import record
from outcrop.cache.fingerprint import Settings
from outcrop.cache.identity import Namespace, Tokens
from outcrop.cache.snapshot import CacheError, Key, Outline, Shape, Snapshot, Span
from outcrop.system import File

MAX_BYTES = 64 << 20  # That is enough for ten million tokens.
PAGE = 64  # The tokens in a page are a part of the format.


@dataclass(frozen=True)
class Manifest:
    shape: Shape
    snapshot: Snapshot
    budget: int | None = None
    """In the store: the bytes of --cache-spill-mib under which it was written."""
    settings: Settings | None = None
    """In a slot file: what its state depends on."""


def blob_sizes(shape: Shape, snapshot: Snapshot) -> dict[Key, int]:
    """In the order in which a slot file holds them."""
    states = [key for _, key in sorted(snapshot.checkpoints.items())]
    return dict.fromkeys(snapshot.pages, shape.page_bytes) | dict.fromkeys(states, shape.state_bytes)


def as_stored(shape: Shape, snapshot: Snapshot, key: Key, data: record.Bytes) -> record.Bytes:
    """A blob as it goes into a file.

    Pages are never cleared on the device, so the rows after a conversation's end hold the KV of whichever request had
    the page before. They are stored as zeros.
    """
    filled = len(snapshot.tokens) % PAGE
    if not filled or key != snapshot.pages[-1]:
        return data
    cleared = data.copy()
    start = 0
    for heads, rows, row_bytes in shape.page_parts:
        end = start + heads * rows * row_bytes
        first_unused = filled * rows // PAGE
        cleared[start:end].reshape(heads, rows, row_bytes)[:, first_unused:] = 0
        start = end
    return cleared


def encode(manifest: Manifest) -> record.Bytes:
    shape = manifest.shape
    snapshot = manifest.snapshot
    fields = {
        "fingerprint": shape.fingerprint,
        "model": shape.model,
        "page_bytes": shape.page_bytes,
        "state_bytes": shape.state_bytes,
        "root": snapshot.root,
        "pages": [key.hex() for key in snapshot.pages],
        "checkpoints": {str(position): key.hex() for position, key in snapshot.checkpoints.items()},
        "scope": snapshot.namespace.scope,
        "adapters": snapshot.namespace.adapters,
        "outline": asdict(snapshot.outline),
        "budget": manifest.budget,
        "settings": manifest.settings,
    }
    line = json.dumps(fields, default=int).encode()  # A caller's positions and tokens may be numpy's integers.
    return np.frombuffer(line + b"\n" + snapshot.tokens.astype("<i4").tobytes(), np.uint8)


def read(file: File) -> tuple[Manifest, int]:
    """The manifest at the start of a file, and the offset at which its record ends."""
    size, _ = record.read_header(file, 0)
    if size > MAX_BYTES:
        raise CacheError("it is damaged")
    data = np.empty(size, np.uint8)
    for start in range(0, size, record.PIECE):
        record.read_piece(file, 0, b"", data, start)
    try:
        return _decode(data.tobytes()), record.stored_size(size)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise CacheError("it is damaged") from error


def _decode(data: bytes) -> Manifest:
    line, _, rest = data.partition(b"\n")
    fields = json.loads(line)
    shape = Shape(fields["fingerprint"], str(fields["model"]), int(fields["page_bytes"]), int(fields["state_bytes"]))
    snapshot = _snapshot(fields, np.frombuffer(rest, "<i4").copy())
    length = len(snapshot.tokens)
    agree = (
        re.fullmatch("[0-9a-f]+", shape.fingerprint)
        and min(shape.page_bytes, shape.state_bytes) >= 0
        and 0 <= snapshot.root <= length
        and 0 <= snapshot.outline.last_turn <= length
        and len(snapshot.pages) == -(-length // PAGE) > 0
        and all(0 < position <= length for position in snapshot.checkpoints)
        and len(set(snapshot.keys)) == len(snapshot.keys)
    )
    if not agree:
        raise ValueError("the fields disagree")
    budget = fields.get("budget")
    settings = fields.get("settings")
    if settings is not None:
        settings = {name: str(value) for name, value in settings.items()}
    return Manifest(shape, snapshot, None if budget is None else int(budget), settings)


def _snapshot(fields: dict[str, Any], tokens: Tokens) -> Snapshot:
    pages = tuple(map(bytes.fromhex, fields["pages"]))
    checkpoints = {int(position): bytes.fromhex(key) for position, key in fields["checkpoints"].items()}
    root = int(fields["root"])
    namespace = Namespace(str(fields.get("scope", "")), str(fields.get("adapters", "")))
    if "outline" in fields:
        outline = _outline(fields["outline"])
    else:
        outline = Outline((root, len(tokens)), resumed=tuple(sorted(checkpoints)), unrecorded=len(tokens))
    return Snapshot(tokens, pages, checkpoints, root, namespace, outline)


def _outline(fields: dict[str, Any]) -> Outline:
    next_token = fields["next_token"]
    return Outline(
        first_message=_span(fields["first_message"]),
        last_turn=int(fields["last_turn"]),
        resumed=tuple(map(int, fields["resumed"])),
        answers=tuple(map(_span, fields["answers"])),
        next_token=None if next_token is None else int(np.int32(next_token)),
        unrecorded=int(fields["unrecorded"]),
    )


def _span(pair: list[Any]) -> Span:
    start, end = pair
    return int(start), int(end)
