"""Finds the file that describes a model's architecture."""

from typing import Any

from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile
from outcrop.files.locate import head_is_no_model
from outcrop.memory.layout import Layout
from outcrop.models.architecture import Architecture
from outcrop.models.decoder import Decoder
from outcrop.models.text import (
    deepseek2,
    deepseek4,
    gemma4,
    glm4moe,
    glm5next,
    gpt_oss,
    granitemoe,
    llama,
    mistral3,
    qwen2,
    qwen3,
    qwen3moe,
    qwen3next,
    qwen4exp,
    qwen35,
    qwen35moe,
)

Model = Decoder[Any]  # Outside `models`, the kind of residual does not matter.

_MODULES = (
    qwen4exp,
    qwen35moe,
    qwen35,
    qwen3next,
    qwen3moe,
    qwen3,
    qwen2,
    gpt_oss,
    gemma4,
    glm5next,
    glm4moe,
    deepseek4,
    deepseek2,
    granitemoe,
    mistral3,
    llama,
)
ARCHITECTURES: dict[str, Architecture] = {
    name: module.ARCHITECTURE
    for module in _MODULES
    for name in (module.ARCHITECTURE.name, *module.ARCHITECTURE.other_names)
}


def check_architecture(file: ModelFile) -> None:
    if file.is_mtp_head:
        raise head_is_no_model(file.path)
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r:.60}, which Outcrop does not run. "
            f"Choose a model of one of these: {', '.join(ARCHITECTURES)}."
        )


def build(layout: Layout) -> Model:
    """Declares the model's tensors and state in the layout. A tensor that the model has no use for is an error."""
    model = ARCHITECTURES[layout.file.architecture].build(layout)
    layout.finish()
    return model


def turn_ends(architecture: str) -> tuple[str, ...]:
    return ARCHITECTURES[architecture].turn_ends if architecture in ARCHITECTURES else ()


def true_split(architecture: str, named: str) -> str:
    """The rule by which the model's tokenizer really splits text, given the one that its file names."""
    if architecture not in ARCHITECTURES:
        return named
    return ARCHITECTURES[architecture].true_splits.get(named, named)
