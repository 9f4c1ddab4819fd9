"""The record that describes a snapshot: a line of JSON, then its tokens."""

import json
import re

import numpy as np

from outcrop.cache.disk import record
from outcrop.cache.snapshot import CacheError, Key, Shape, Snapshot

MAX_SIZE = 64 << 20  # of over ten million tokens
PAGE = 64  # tokens; part of the format


def blob_sizes(shape: Shape, snapshot: Snapshot) -> dict[Key, int]:
    """In the order that a slot file holds them."""
    states = [key for _, key in sorted(snapshot.checkpoints.items())]
    return dict.fromkeys(snapshot.pages, shape.page_bytes) | dict.fromkeys(states, shape.state_bytes)


def same_shape(one: Shape, other: Shape) -> bool:
    """A model may be renamed."""
    return vars(one) | {"model": ""} == vars(other) | {"model": ""}


def encode(shape: Shape, snapshot: Snapshot) -> record.Bytes:
    fields = {
        "fingerprint": shape.fingerprint,
        "model": shape.model,
        "page_bytes": int(shape.page_bytes),
        "state_bytes": int(shape.state_bytes),
        "root": int(snapshot.root),
        "pages": [key.hex() for key in snapshot.pages],
        "checkpoints": {str(place): key.hex() for place, key in snapshot.checkpoints.items()},
    }
    return np.frombuffer(json.dumps(fields).encode() + b"\n" + snapshot.tokens.astype("<i4").tobytes(), np.uint8)


def read(descriptor: int) -> tuple[Shape, Snapshot, int]:
    """From the start of a file. The last is where the record ends."""
    size, _ = record.read_header(descriptor, 0)
    if size > MAX_SIZE:
        raise CacheError("it is damaged")
    data = np.empty(size, np.uint8)
    for start in range(0, size, record.PIECE):
        record.read_piece(descriptor, 0, b"", data, start)
    try:
        return *_decode(data.tobytes()), record.stored_size(size)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise CacheError("it is damaged") from error


def _decode(data: bytes) -> tuple[Shape, Snapshot]:
    line, _, rest = data.partition(b"\n")
    fields, tokens = json.loads(line), np.frombuffer(rest, "<i4")
    shape = Shape(fields["fingerprint"], str(fields["model"]), int(fields["page_bytes"]), int(fields["state_bytes"]))
    pages, root = tuple(map(bytes.fromhex, fields["pages"])), int(fields["root"])
    checkpoints = {int(place): bytes.fromhex(key) for place, key in fields["checkpoints"].items()}
    if not (
        re.fullmatch("[0-9a-f]+", shape.fingerprint)
        and min(shape.page_bytes, shape.state_bytes, root, int(tokens.min(initial=0))) >= 0
        and len(pages) == -(-len(tokens) // PAGE)
        and all(0 < place <= len(tokens) for place in checkpoints)
    ):
        raise ValueError("the fields disagree")
    return shape, Snapshot(tokens, pages, checkpoints, root)
