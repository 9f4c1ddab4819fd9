"""The tiny models as GGUF files from llama.cpp's converter, kept between test runs."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np

from support import llamacpp

NAMES = ("qwen4exp", "qwen4exp-odd", "qwen35moe", "qwen3moe", "granitemoe", "llama", "mixtral")
TOKENS = np.random.default_rng(0).integers(0, 320, 100).tolist()  # far past the indexer's budget of 16
TOKENS[40] = TOKENS[70] = TOKENS[71] = 313  # the end of text, which restarts the n-gram hash


def tiny_file(name):
    """A name may end in -odd for awkward sizes, -small for those with 16 experts, or in -q4 for Q4_K_M."""
    recipe = hashlib.sha256((llamacpp.HERE / "tiny.py").read_bytes()).hexdigest()[:12]
    path = llamacpp.CACHE / f"tiny-{recipe}" / f"{name}.gguf"
    with llamacpp.lock(f"tiny-{name}"):
        if not path.exists():
            from support import tiny

            variants = {"": {}, "odd": tiny.ODD, "q4": tiny.WIDE}
            variants["small"] = tiny.ODD | {"num_experts": 16, "num_experts_per_tok": 4}
            architecture, _, variant = name.partition("-")
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                tiny.save(architecture, Path(folder), **variants[variant])
                llamacpp.convert(folder, made := Path(folder, "f32.gguf"))
                if variant == "q4":
                    llamacpp.quantize(Path(folder, "f32.gguf"), made := Path(folder, "q4.gguf"))
                made.rename(path)
    return path
