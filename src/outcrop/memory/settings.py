"""A model's own numbers, from its metadata, checked as they are read."""

from typing import Any

import numpy as np

from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile


class Settings:
    """Keys are given without the architecture's prefix."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    def raw(self, key: str) -> Any:
        return self._file.metadata.get(f"{self._file.architecture}.{key}")

    def error(self, problem: str) -> ModelError:
        return ModelError(
            f"{self._file.path} is not a {self._file.architecture} model that Outcrop can run: {problem}. "
            "Download or convert it again, or choose another file."
        )

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self.error(problem)

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 20) -> int:
        value = self.raw(key) if key in self else default
        if isinstance(value, np.ndarray) and len(set(value.tolist())) == 1:  # given per layer
            value = value.tolist()[0]
        self.require(value is not None, f"it lacks {key}")
        self.require(isinstance(value, int) and least <= value <= most, f"{key} is not from {least} to {most:,}")
        return int(value or 0)

    def real(self, key: str, default: float | None = None, least: float = 1e-30) -> float:
        """Within what kernels can hold in F32."""
        value = self.raw(key) if key in self else default
        self.require(value is not None, f"it lacks {key}")
        self.require(isinstance(value, int | float) and least <= value <= 1e30, f"{key} is not from {least} to 1e30")
        return float(value or 0)

    def choice(self, key: str, *names: str) -> str:
        """The first name is the default."""
        value = self.raw(key) if key in self else names[0]
        self.require(isinstance(value, str) and value in names, f"{key} is {value!r:.40}, not {' or '.join(names)}")
        return str(value)

    def counts(self, key: str, length: int = 0) -> list[int]:
        """An array of at least `length` whole numbers, none negative."""
        value = self.raw(key)
        whole = isinstance(value, np.ndarray) and value.dtype.kind in "iub" and (value >= 0).all()
        self.require(whole and len(value) >= length, f"{key} is not a list of {length or 'some'} whole numbers")
        return [int(item) for item in value]
