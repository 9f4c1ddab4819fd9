"""Whether stored state fits the loaded model: quickly and strictly for the store, and by content for slot files."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import numpy as np

from outcrop.cache.snapshot import Shape
from outcrop.files.gguf import ModelFile, content_identity
from outcrop.memory.layout import Layout

STATE_VERSION = 1  # It changes whenever pages or checkpoints come to hold something else.
SAMPLE_BYTES = 256
FINGERPRINT_DIGITS = 32
WEIGHTS = "weights"

Settings = Mapping[str, str]


def shape_of(layout: Layout, exact_on: str) -> Shape:
    """`exact_on` names the device under --deterministic, and is empty otherwise.

    Hashing all the weights would take minutes, so each file's time of change stands for what is not sampled. Stored
    conversations are found by this hash: a change to what it covers would lose them all.
    """
    file = layout.file
    page_sizes = [nbytes for _, nbytes in layout.paged]
    digest = sha256(repr((STATE_VERSION, exact_on, layout.kv_type.name, page_sizes, layout.state_bytes)).encode())
    for item in _architecture_metadata(file).items():
        digest.update(repr(item).encode())
    for tensor in file.tensors.values():
        changed = file.shard(tensor).stamp_when_opened.modified_ns
        sample = np.empty(min(SAMPLE_BYTES, tensor.nbytes), np.uint8)
        file.read_into(tensor, 0, sample)
        digest.update(repr((tensor.name, tensor.quant.name, tensor.shape, changed)).encode() + sample.tobytes())
    fingerprint = digest.hexdigest()[:FINGERPRINT_DIGITS]
    return Shape(fingerprint, file.path.name, sum(page_sizes), layout.state_bytes, tuple(layout.page_shapes))


def settings_of(layout: Layout, kv: str, exact_on: str) -> Settings:
    """All that state depends on, under names that a user knows. It reads up to 100 MB of the model."""
    file = layout.file
    in_head = {name for name in file.tensors if _layer_of(name) >= layout.layers}
    model = [tensor for name, tensor in file.tensors.items() if name not in in_head]
    head = [file.tensors[name] for name in in_head]
    settings = {
        WEIGHTS: content_identity(file, model),
        "--kv": kv,
        "--deterministic": f"on ({exact_on})" if exact_on else "off",
        "the MTP head (--spec, --mtp)": content_identity(file, head) if layout.has_mtp_head else "none",
        "the version of its state": str(STATE_VERSION),
    }
    return settings | {key: str(value) for key, value in _architecture_metadata(file).items()}


def difference(saved: Settings, current: Settings) -> str | None:
    """The first setting that differs, in words."""
    for name in (*current, *saved):
        before = saved.get(name, "absent")
        now = current.get(name, "absent")
        if before == now:
            continue
        if name == WEIGHTS:
            return "its weights differ"
        return f"{name:.80} was {before!r:.80} and is now {now!r:.80}"
    return None


def _architecture_metadata(file: ModelFile) -> dict[str, Any]:
    prefix = f"{file.architecture}."
    return {key: np.asarray(value).tolist() for key, value in file.metadata.items() if key.startswith(prefix)}


def _layer_of(tensor_name: str) -> int:
    """A tensor outside the layers has -1."""
    kind, _, rest = tensor_name.partition(".")
    number = rest.partition(".")[0]
    return int(number) if kind == "blk" and number.isdecimal() else -1
