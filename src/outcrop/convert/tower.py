"""Describes the mmproj file of a saved model that has a vision tower. No weights are read."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from outcrop.convert.scaled import check_readable, join_scales
from outcrop.errors import ModelError
from outcrop.files import safetensors
from outcrop.files.safetensors import Fields, SavedTensor, read_json
from outcrop.models.conversion import Weight, all_rows, sizes, slices
from outcrop.models.vision.conversion import TowerConversion
from outcrop.models.vision.registry import CONVERSIONS

SIZES = {"embedding_length": "hidden_size", "feed_forward_length": "intermediate_size", "patch_size": "patch_size"}
DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "layer_norm_eps": 1e-6}
USUAL_COLOURS = (0.5, 0.5, 0.5)  # Both the mean and the deviation, if the image processor's settings are absent.

_NAME = re.compile(r"(?P<stem>.*?)(?P<suffix>\.weight|\.bias)?")
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def projector_type(folder: Path) -> str | None:
    """It is None if the model has no tower, or one of a kind that Outcrop does not run."""
    config = read_json(folder / "config.json")
    if not config.get("vision_config"):
        return None
    return next((kind for kind, each in CONVERSIONS.items() if config.get("model_type") in each.model_types), None)


def describe_tower(folder: Path) -> tuple[dict[str, Any], list[Weight]]:
    kind = projector_type(folder)
    if not kind:
        raise ModelError(f"{folder} has no vision tower that Outcrop runs. Use --no-mmproj.")
    conversion = CONVERSIONS[kind]
    config = read_json(folder / "config.json")
    vision = DEFAULTS | config["vision_config"]
    processor = _processor_settings(folder)
    keys = sizes(vision, SIZES) | sizes(config["text_config"], {"projection_dim": "hidden_size"})
    keys["attention.layer_norm_epsilon"] = float(vision["layer_norm_eps"])
    for name in ("image_mean", "image_std"):
        keys[name] = np.array(processor.get(name, USUAL_COLOURS), np.float32)
    keys |= conversion.keys(config, processor)
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind,
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in keys.items()},
    }
    tensors = join_scales(safetensors.list_tensors(folder), config)
    return metadata, [weight for saved in tensors for weight in _weights(saved, conversion)]


def _processor_settings(folder: Path) -> Fields:
    older, newer = (read_json(folder / name) for name in safetensors.FOR_IMAGES)
    settings: Fields = older | newer.get("image_processor", {})
    return settings


def _weights(saved: SavedTensor, conversion: TowerConversion) -> list[Weight]:
    """There are none for a tensor of the language model."""
    name = saved.name.removeprefix("model.")
    prefix = next((prefix for prefix in conversion.prefixes if name.startswith(prefix)), None)
    parsed = _NAME.fullmatch(name.removeprefix(prefix)) if prefix else None
    if not parsed:
        return []
    stem = _LAYER.sub("N", parsed["stem"])
    if stem not in conversion.names:
        raise ModelError(f"{saved.path} holds {saved.name}, which Outcrop's tower does not have. Use --no-mmproj.")
    check_readable(saved)
    layer = _LAYER.search(parsed["stem"])
    target = conversion.names[stem].replace(".N.", f".{layer[0]}." if layer else "") + (parsed["suffix"] or "")
    if target in conversion.transforms:
        return conversion.transforms[target](target, saved)
    return [Weight(target, saved.shape, slices(all_rows(saved)))]
