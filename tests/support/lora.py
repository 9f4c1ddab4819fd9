"""Random LoRA adapters in llama.cpp's format, and the models that merging them gives."""

import re

import gguf
import numpy as np

from outcrop.files.gguf import ModelFile
from support.edited import Copy

ALPHA = 6.0
NOT_ADAPTED = re.compile(r"token_embd|conv1d|attn_[kv]_b|attn_output_a|_ape|tid2eid|\.bias|norm|ffn_gate_inp_shexp")


def random_factors(model, seed=0, rank=3, only="", strength=0.1):
    """For each matrix whose name `only` is found in: down and up. Every third matrix has a rank past one group."""
    rng = np.random.default_rng(seed)
    factors = {}
    with ModelFile(model) as file:
        for name, tensor in file.tensors.items():
            if len(tensor.shape) < 2 or NOT_ADAPTED.search(name) or not re.search(only, name):
                continue
            *experts, rows, cols = tensor.shape
            own_rank = rank + 16 * (len(factors) % 3 == 2)
            down = rng.standard_normal((*experts, own_rank, cols)) / cols**0.5
            up = rng.standard_normal((*experts, rows, own_rank)) * strength * own_rank**0.5 / ALPHA
            factors[name] = down.astype(np.float16), up.astype(np.float16)
    return factors


def write_adapter(path, architecture, factors, **metadata):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (
        {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": ALPHA} | metadata
    ).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, pair in factors.items():
        for suffix, values in zip((".lora_a", ".lora_b"), pair, strict=False):
            writer.add_tensor(name + suffix, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def adapter_for(model, path, **options):
    """Returns the adapter's file and its factors."""
    factors = random_factors(model, **options)
    with ModelFile(model) as file:
        return write_adapter(path, file.architecture, factors), factors


def merged(model, path, *scaled_factors):
    copy = Copy(model)
    for factors, scale in scaled_factors:
        for name, (down, up) in factors.items():
            change = up.astype(np.float32) @ down.astype(np.float32)
            copy.tensors[name] = copy.tensors[name] + change * np.float32(scale * ALPHA / up.shape[-1])
    return copy.write(path)
