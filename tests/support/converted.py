"""The tiny models as GGUF files from llama.cpp's converter, kept between test runs."""

import hashlib

import numpy as np

from support import llamacpp

NAMES = ("qwen4exp", "qwen4exp-odd", "qwen35moe", "qwen3moe", "granitemoe", "llama", "mixtral")
NAMES += ("qwen35", "qwen3next", "qwen3", "qwen2", "mistral3")
NAMES += ("gpt_oss", "glm4moe", "deepseek2", "gemma4", "gemma4_dense")
NAMES += ("glm5next", "deepseek4")
TOKENS = np.random.default_rng(0).integers(0, 320, 100).tolist()  # far past the indexer's budget of 16
TOKENS[40] = TOKENS[70] = TOKENS[71] = 313  # the end of text, which restarts the n-gram hash


def tiny_file(name):
    """A name may end in -odd for awkward sizes, -small for those with 16 experts, or in -q4 for Q4_K_M."""
    recipe = hashlib.sha256((llamacpp.HERE / "tiny.py").read_bytes()).hexdigest()[:12]

    def make(scratch):
        from support import tiny

        variants = {"": {}, "odd": tiny.ODD, "q4": tiny.WIDE}
        variants["small"] = tiny.ODD | {"num_experts": 16, "num_experts_per_tok": 4}
        architecture, _, variant = name.partition("-")
        tiny.save(architecture, scratch, **variants[variant])
        made = scratch / "f32.gguf"
        llamacpp.convert(scratch, made)
        if variant == "q4":
            llamacpp.quantize(made, scratch / "q4.gguf")
            made = scratch / "q4.gguf"
        kept = scratch / "kept"
        kept.mkdir()
        made.rename(kept / f"{name}.gguf")
        return kept

    return llamacpp.once(f"tiny-{name}-{recipe}", make) / f"{name}.gguf"
