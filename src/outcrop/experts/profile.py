"""How often each expert was used lately, kept for the next start. Losing it only costs a cold cache."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.files.gguf import ModelFile

MAGIC = b"outcrop expert profile 1\n"  # The heats follow as little-endian float32, [layer, expert].
MAX_HEAT = 1e6  # No run reaches it, so a file that does is damaged.


def _path(file: ModelFile) -> Path:
    """The name depends on what the model is, so that the profile follows a file that is moved."""
    shapes = sorted((name, tensor.shape, tensor.quant.name) for name, tensor in file.tensors.items())
    identity = ascii((file.metadata.get("general.name"), shapes))
    return system.home() / "profiles" / hashlib.sha256(identity.encode()).hexdigest()[:32]


def load(file: ModelFile, shape: tuple[int, int]) -> NDArray[np.float32]:
    """Without a sound profile, every expert starts cold."""
    with suppress(OSError, ValueError):
        stored = _path(file).read_bytes()
        if stored.startswith(MAGIC):
            heat = np.frombuffer(stored[len(MAGIC) :], "<f4").reshape(shape)
            if ((heat >= 0) & (heat < MAX_HEAT)).all():
                return heat
    return np.zeros(shape, np.float32)


def save(file: ModelFile, heat: NDArray[np.float32]) -> None:
    with suppress(OSError):
        system.write_atomically(_path(file), MAGIC + heat.astype("<f4").tobytes())
