"""The terms in which a tower says how its mmproj file is made from the model that transformers saves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from outcrop.files.safetensors import Fields, SavedTensor
from outcrop.models.conversion import Keys, Weight

# GGUF's keys, each with the field of `vision_config` that most towers have for it.
USUAL_SIZES = {"block_count": "num_hidden_layers", "attention.head_count": "num_attention_heads"}


@dataclass(frozen=True)
class TowerConversion:
    model_types: tuple[str, ...]
    """The values of `model_type` at the top of config.json."""
    prefixes: tuple[str, ...]
    """Its saved tensors start with one of these, after `model.`."""
    keys: Callable[[Fields, Fields], Keys]
    """Gives its own keys under `clip.vision`, from config.json and the image processor's settings."""
    names: Mapping[str, str]
    """GGUF's name for each saved one, without the prefix, `.weight` and `.bias`. N stands for a layer's number."""
    transforms: Mapping[str, Callable[[str, SavedTensor], list[Weight]]] = field(default_factory=dict)
    """By their whole names in GGUF, for the tensors that are not copied as they are."""
