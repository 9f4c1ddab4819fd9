"""Finds the file that describes a model's architecture."""

from collections.abc import Callable
from typing import Any

from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile
from outcrop.memory.layout import Layout
from outcrop.models.decoder import Decoder
from outcrop.models.text import granitemoe, llama, qwen3moe, qwen4exp, qwen35moe

Model = Decoder[Any]  # Outside `models`, the kind of residual does not matter.

ARCHITECTURES: dict[str, Callable[[Layout], Model]] = {
    "qwen4exp": qwen4exp.build,
    "qwen35moe": qwen35moe.build,
    "qwen3moe": qwen3moe.build,
    "granitemoe": granitemoe.build,
    "llama": llama.build,
}


def check_architecture(file: ModelFile) -> None:
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r:.60}, which Outcrop does not run. "
            f"Choose a model of one of these: {', '.join(ARCHITECTURES)}."
        )


def build(layout: Layout) -> Model:
    """Declares the model's tensors and state in the layout. A tensor that the model has no use for is an error."""
    model = ARCHITECTURES[layout.file.architecture](layout)
    layout.finish()
    return model
