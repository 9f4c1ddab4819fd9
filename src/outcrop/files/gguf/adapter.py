"""A LoRA adapter in llama.cpp's format: for some of a model's matrices, two thin ones whose product is added."""

from dataclasses import dataclass
from functools import cached_property

from outcrop.errors import ModelError
from outcrop.files.gguf.header import Tensor
from outcrop.files.gguf.identity import content_identity
from outcrop.files.gguf.model import ModelFile

SUFFIXES = (".weight.lora_a", ".weight.lora_b")
MAX_RANK = 1024


@dataclass(frozen=True)
class Factors:
    """The change to one matrix is gain * up @ down. For experts, both have one more axis in front."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    gain: float

    @property
    def rank(self) -> int:
        return self.up.shape[-1]

    @property
    def outputs(self) -> int:
        return self.up.shape[-2]


class Adapter:
    """The factors of an open file, by the names of the matrices that they change, without `.weight`.

    Nothing changes, so any thread may use it.
    """

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        metadata = file.metadata
        if str(metadata.get("general.type")) != "adapter" or str(metadata.get("adapter.type")) != "lora":
            raise ModelError(f"{file.path} is not a LoRA adapter. Make one with llama.cpp's convert_lora_to_gguf.py.")
        if "adapter.alora.invocation_tokens" in metadata:
            raise self.error("it is an aLoRA, which starts in the middle of a prompt", "Use a plain LoRA adapter.")
        alpha = metadata.get("adapter.lora.alpha", 0)
        if not isinstance(alpha, int | float) or not 0 <= alpha < 1e30:
            raise self.error("adapter.lora.alpha is not a number of at least 0")
        self._alpha = float(alpha)
        for name in file.tensors:
            if not name.endswith(SUFFIXES):
                raise self.error(f"its tensor {name!r:.80} is no LoRA factor", "Merge the adapter into the model.")
        targets = dict.fromkeys(name[: -len(SUFFIXES[0])] for name in file.tensors)
        self.factors = {target: self._factors(target) for target in targets}

    def error(self, problem: str, remedy: str = "Use an adapter that was made for this model.") -> ModelError:
        return ModelError(f"The adapter {self.file.path} cannot be used: {problem}. {remedy}")

    def _factors(self, target: str) -> Factors:
        down, up = (self.file.tensors.get(target + suffix) for suffix in SUFFIXES)
        if not down or not up or len(down.shape) < 2 or len(up.shape) < 2:
            raise self.error(f"it lacks one of the two matrices for {target!r:.80}", "Convert it again.")
        rank = up.shape[-1]
        if rank > MAX_RANK:
            raise self.error(f"the rank of {target!r:.80} is over {MAX_RANK}", "Merge the adapter into the model.")
        return Factors(down, up, self._alpha / rank if self._alpha else 1.0)

    @cached_property
    def identity(self) -> str:
        """It names the adapter by all its content, since two may differ in only a few experts."""
        return f"{content_identity(self.file, whole=True)} {self._alpha}"
