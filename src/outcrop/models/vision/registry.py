"""Finds the tower that an mmproj file holds, and tells whether it suits a model."""

from outcrop.config import Config
from outcrop.errors import ModelError
from outcrop.files.gguf import QUANTS, ModelFile
from outcrop.memory.tower_layout import TowerLayout
from outcrop.models.vision import gemma4, qwen, smolvlm
from outcrop.models.vision.conversion import TowerConversion
from outcrop.models.vision.tower import Tower

# Both go by what GGUF calls the projector's type.
TOWERS: dict[str, type[Tower]] = {
    "qwen3vl_merger": qwen.QwenTower,
    "gemma4v": gemma4.GemmaTower,
    "idefics3": smolvlm.SmolVlmTower,
}
CONVERSIONS: dict[str, TowerConversion] = {
    "qwen3vl_merger": qwen.CONVERSION,
    "gemma4v": gemma4.CONVERSION,
    "idefics3": smolvlm.CONVERSION,
}


def build_tower(file: ModelFile, config: Config) -> Tower:
    if file.architecture != "clip":
        raise ModelError(f"{file.path} is not a vision tower. Give --mmproj the file whose name has mmproj in it.")
    kind = str(file.metadata.get("clip.vision.projector_type") or file.metadata.get("clip.projector_type"))
    if kind not in TOWERS:
        raise ModelError(
            f"{file.path} has a projector of type {kind!r:.40}, which Outcrop does not run. It runs "
            f"{', '.join(TOWERS)}. Use --no-mmproj."
        )
    layout = TowerLayout(file)
    tower = TOWERS[kind](layout, QUANTS["F32" if config.kv == "f32" else "F16"], config.image_max_tokens)
    layout.finish()
    return tower


def check_suits(tower: Tower, model: ModelFile) -> None:
    width = model.metadata.get(f"{model.architecture}.embedding_length")
    vocabulary = model.metadata.get("tokenizer.ggml.tokens", ())
    lacking = [token for token in (tower.placeholder, *tower.markers) if token not in vocabulary]
    if model.architecture not in tower.architectures:
        problem = f"it is for {' and '.join(tower.architectures)} models"
    elif not isinstance(width, int) or width != tower.spec.output_width:
        problem = f"it gives {tower.spec.output_width} numbers for a token, and the model takes {width!r:.20}"
    elif lacking:
        problem = f"the model lacks the token {lacking[0]}"
    else:
        return
    path = tower.layout.file.path
    raise ModelError(f"{path} does not suit {model.path.name}: {problem}. Use the mmproj file made for this model.")
