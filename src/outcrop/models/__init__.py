"""One file per architecture, over shared blocks."""

from collections.abc import Callable

from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile
from outcrop.memory.layout import Layout
from outcrop.models import granitemoe, llama, qwen3moe, qwen4exp, qwen35moe
from outcrop.models.decoder import Decoder

ARCHITECTURES: dict[str, Callable[[Layout], Decoder]] = {
    "qwen4exp": qwen4exp.build,
    "qwen35moe": qwen35moe.build,
    "qwen3moe": qwen3moe.build,
    "granitemoe": granitemoe.build,
    "llama": llama.build,
}


def builder(file: ModelFile) -> Callable[[Layout], Decoder]:
    if file.architecture not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {file.architecture!r:.60}, which Outcrop does not run. "
            f"Choose a model of one of these: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[file.architecture]
