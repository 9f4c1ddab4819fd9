"""Names for blobs. Equal names mean the same shape and namespace, after the same tokens."""

import json
from dataclasses import replace
from hashlib import sha256

from outcrop.cache.identity import Namespace, Tokens
from outcrop.cache.snapshot import Key, Shape, Snapshot
from outcrop.kernels.args import PAGE

KEY_BYTES = 16


def salt(namespace: Namespace) -> bytes:
    """The default namespace adds nothing to a hash, since the names of stored files must stay as they are."""
    if namespace == Namespace():
        return b""
    return json.dumps([namespace.scope, namespace.adapters]).encode()


def page_keys(shape: Shape, namespace: Namespace, tokens: Tokens) -> tuple[Key, ...]:
    digest = sha256(salt(namespace) + f"page {shape.fingerprint}".encode())
    data = tokens.tobytes()
    step = PAGE * tokens.itemsize
    keys = []
    for start in range(0, len(data), step):
        digest.update(data[start : start + step])
        keys.append(digest.digest()[:KEY_BYTES])
    return tuple(keys)


def state_key(shape: Shape, namespace: Namespace, tokens: Tokens) -> Key:
    return sha256(salt(namespace) + f"state {shape.fingerprint}".encode() + tokens.tobytes()).digest()[:KEY_BYTES]


def with_own_keys(shape: Shape, snapshot: Snapshot) -> Snapshot:
    """The same snapshot with the keys that follow from its own tokens and namespace, in the same order."""
    tokens = snapshot.tokens
    namespace = snapshot.namespace
    checkpoints = {position: state_key(shape, namespace, tokens[:position]) for position in snapshot.checkpoints}
    return replace(snapshot, pages=page_keys(shape, namespace, tokens), checkpoints=checkpoints)
