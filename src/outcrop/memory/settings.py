"""A model's own numbers, from its metadata, checked as they are read."""

import copy
from typing import Any, Self

import numpy as np

from outcrop.errors import ModelError, UnrunnableModelError
from outcrop.files.gguf import ModelFile

MAX_REAL = 1e30  # Kernels hold real numbers in F32.

# GGUF keys that change a model's results but bring no tensor, each with the values at which it changes nothing. Keys
# that bring tensors need no entry, since a tensor that the model does not declare is refused.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "activation_sparsity_scale": (),
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.qk_clip": (0,),
    "attention.rope_pattern": (True,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_length": (0,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "embedding_length_per_layer_input": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1, 3),  # These mean unset, softmax before the choice, and softmax after it.
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_sigmoid_capping": (0,),
    "final_logit_softcapping": (0,),
    "hidden_activation": ("silu", "swiglu"),
    "logit_scale": (0, 1),
    "loop.count": (0, 1),
    "num_loops": (0, 1),
    "rescale_every_n_layers": (0,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "router_logit_softcapping": (0,),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
    "swin_norm": (False,),
    "use_parallel_residual": (False,),
}
SLIDING_WINDOW = "attention.sliding_window"
ROTATED_WEIGHTS = "prism.hadamard."  # These keys have no architecture's prefix.


class Settings:
    """Reads keys by their names without the architecture's prefix, and remembers which it has read.

    It belongs to the thread that builds the model.
    """

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._layer: int | None = None
        self._group = ""
        self._read: set[str] = set()

    def of_layer(self, layer: int) -> Self:
        """The same settings, where `count` and `real` take that layer's value if the file lists one for each."""
        view = copy.copy(self)
        view._layer = layer
        return view

    def of_group(self, prefix: str) -> Self:
        """The keys that start with this prefix, by the rest of their names."""
        view = copy.copy(self)
        view._group = prefix
        view._read = set()
        return view

    def __contains__(self, key: str) -> bool:
        return self._peek(key) is not None

    def is_list(self, key: str) -> bool:
        return isinstance(self._peek(key), np.ndarray)

    def error(self, problem: str, remedy: str = "Download or convert it again, or choose another file.") -> ModelError:
        file = self._file
        message = f"{file.path} is not a {file.architecture} model that Outcrop can run: {problem}. {remedy}"
        return UnrunnableModelError(message, problem)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise self.error(problem)

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 20) -> int:
        value = self._scalar(key, default)
        self.require(isinstance(value, int) and least <= value <= most, f"{key} is not from {least} to {most:,}")
        return int(value)

    def real(self, key: str, default: float | None = None, least: float = 1 / MAX_REAL) -> float:
        value = self._scalar(key, default)
        within = isinstance(value, int | float) and least <= value <= MAX_REAL
        self.require(within, f"{key} is not from {least:g} to {MAX_REAL:g}")
        return float(value)

    def choice(self, key: str, *names: str) -> str:
        """The first name is the default."""
        value = self._value(key, names[0])
        self.require(isinstance(value, str) and value in names, f"{key} is {value!r:.40}, not {' or '.join(names)}")
        return str(value)

    def counts(self, key: str, length: int = 0) -> list[int]:
        """An array of at least `length` whole numbers, none negative."""
        value = self._value(key, None)
        whole = isinstance(value, np.ndarray) and value.dtype.kind in "iub" and (value >= 0).all()
        self.require(whole and len(value) >= length, f"{key} is not a list of {length or 'some'} whole numbers")
        return [int(item) for item in value]

    def reals(self, key: str, length: int) -> list[float]:
        value = self._value(key, None)
        is_sound = isinstance(value, np.ndarray) and value.shape == (length,) and np.isfinite(value).all()
        self.require(is_sound, f"{key} is not a list of {length} numbers")
        return [float(item) for item in value]

    def refuse_keys(self, *keys: str) -> None:
        """Refuses a model in which one of these keys has not been read, and is not neutral."""
        for key in keys:
            for value in self._unread_values(key):
                if value not in NEUTRAL_VALUES[key]:
                    problem = f"it sets {key} to {value!r:.40}, which Outcrop does not apply to this architecture"
                    raise self.error(problem, "Choose another model.")

    def refuse_unread(self, sequence_tokens: int) -> None:
        """Refuses a model that has been built without a key that would change its results."""
        self.refuse_keys(*NEUTRAL_VALUES)
        for key in self._file.metadata:
            if key.startswith(ROTATED_WEIGHTS):
                problem = f"it sets {key!r:.80}, and Outcrop does not undo that rotation of its weights"
                raise self.error(problem, "Choose another file.")
        for window in self._unread_values(SLIDING_WINDOW):
            self.require(isinstance(window, int), f"{SLIDING_WINDOW} is not a whole number")
            if 0 < window < sequence_tokens:
                problem = f"it sets {SLIDING_WINDOW} to {window}, which Outcrop does not apply to this architecture"
                raise self.error(problem, f"With --max-context {window}, the window makes no difference.")

    def _unread_values(self, key: str) -> list[Any]:
        if key in self._read or key not in self:
            return []
        value = self._peek(key)
        return value.tolist() if isinstance(value, np.ndarray) else [value]

    def _peek(self, key: str) -> Any:
        return self._file.metadata.get(f"{self._file.architecture}.{self._group}{key}")

    def _value(self, key: str, default: object) -> Any:
        self._read.add(key)
        return self._peek(key) if key in self else default

    def _scalar(self, key: str, default: float | None) -> Any:
        value = self._value(key, default)
        self.require(value is not None, f"it lacks {key}")
        if not isinstance(value, np.ndarray):
            return value
        per_layer = value.tolist()
        if len(set(per_layer)) == 1:
            return per_layer[0]
        if self._layer is None:
            raise self.error(f"{key} must be the same in all layers")
        self.require(self._layer < len(per_layer), f"{key} has no value for layer {self._layer}")
        return per_layer[self._layer]
