"""Turns config.json into GGUF metadata."""

from pathlib import Path
from typing import Any

import numpy as np

from outcrop.errors import ModelError
from outcrop.files.convert.checkpoint import parsing, read_json

Config = dict[str, Any]

ARCHITECTURES = {
    "qwen4_exp": "qwen4exp",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "granitemoe": "granitemoe",
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
}
HYBRIDS = ("qwen4exp", "qwen35moe")  # gated delta nets between their attention layers
LLAMAS = ("llama", "granitemoe")
MAX_LAYERS = 4096

# GGUF's key, then the field that it copies.
SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
}
OPTIONAL_SIZES = {
    "feed_forward_length": "intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
DELTA_NET = {
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
FLASH_NEXT = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
}
NGRAMS = {
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
}
GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
YARN = {"attn_factor": "attention_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


def _present(fields: Config) -> Config:
    return {key: value for key, value in fields.items() if value is not None}


def _sizes(config: Config, table: dict[str, str]) -> dict[str, Any]:
    for field in table.values():
        if type(config[field]) is not int or not 0 < config[field] < 1 << 31:
            raise ValueError(f"{field} must be a positive whole number")
    return {key: config[field] for key, field in table.items()}


def _architecture(path: Path, config: Config) -> str:
    with parsing(path):
        config = config | config.get("text_config", {})
        kind = config["model_type"].removesuffix("_text")
        if kind not in ARCHITECTURES:
            raise ModelError(f"{path} describes a {kind!r} model. Choose one of {', '.join(ARCHITECTURES)}.")
        if config.get("quantization_config") or config.get("quantization"):
            raise ModelError(f"{path} describes a quantised checkpoint. Use the BF16 original, or a GGUF of it.")
        # GGUF has no key for these, so any other value would silently give another model.
        fixed: dict[str, tuple[Any, Any]] = {"hidden_act": (config.get("hidden_act", "silu"), "silu")}
        if kind in ("qwen3_moe", "qwen4_exp"):
            fixed["norm_topk_prob"] = config.get("norm_topk_prob", kind == "qwen4_exp"), True
        if kind == "qwen4_exp":
            fixed["output_gate_type"] = config.get("output_gate_type"), "sigmoid"
        for field, (value, wanted) in fixed.items():
            if value != wanted:
                raise ModelError(f"{path} sets {field} to {value}, which GGUF cannot say. Use a model with {wanted}.")
        return ARCHITECTURES[kind]


def read_config(path: Path) -> Config:
    """The text model's fields, in one spelling and with defaults filled in, plus its GGUF `architecture`."""
    config = read_json(path)
    architecture = _architecture(path, config)
    with parsing(path):
        config = _present(config) | _present(config.get("text_config", {})) | {"architecture": architecture}
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        config.setdefault("full_attention_interval", 4)
        if "num_local_experts" in config:
            config["num_experts"] = config["num_local_experts"]
        rope = _present(config.get("rope_parameters", {})) | _present(config.get("rope_scaling", {}))
        config["rope"] = {
            "rope_type": rope.get("type", "default"),
            "rope_theta": config.get("rope_theta", 1e6 if config["model_type"] == "mixtral" else 1e4),
            "partial_rotary_factor": config.get("partial_rotary_factor", 0.25 if architecture in HYBRIDS else 1),
            "original_max_position_embeddings": config["max_position_embeddings"],
        } | rope
        return config


def model_keys(path: Path, config: Config) -> dict[str, Any]:
    """The keys that go under the architecture's name."""
    architecture = config["architecture"]
    with parsing(path):
        keys = _sizes(config, SIZES | {key: field for key, field in OPTIONAL_SIZES.items() if config.get(field)})
        if keys["block_count"] > MAX_LAYERS:
            raise ValueError(f"num_hidden_layers must be at most {MAX_LAYERS}")
        keys |= _rope_keys(path, config) | {"attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"])}
        if config.get("sliding_window") and config.get("use_sliding_window", architecture == "llama"):
            # These architectures have no window in GGUF. Up to its length, full attention is the same thing.
            keys["context_length"] = min(keys["context_length"], int(config["sliding_window"]))
        if architecture == "granitemoe":
            keys |= {key: float(config.get(field, 1)) for key, field in GRANITE.items()}
        if architecture in HYBRIDS:
            keys |= _hybrid_keys(config)
        return keys


def _rope_keys(path: Path, config: Config) -> dict[str, Any]:
    rope = config["rope"]
    kind = rope["rope_type"]
    keys = {
        "freq_base": float(rope["rope_theta"]),
        "dimension_count": int(config["head_dim"] * rope["partial_rotary_factor"]),
    }
    if kind in ("linear", "yarn"):
        keys |= {"scaling.type": kind, "scaling.factor": float(rope["factor"])}
    # Dynamic scaling begins past the context length, and Llama 3's is a tensor.
    elif kind not in ("default", "dynamic") and not (kind == "llama3" and config["architecture"] in LLAMAS):
        raise ModelError(f"{path} asks for {kind!r} RoPE scaling. Use a model with none, linear, yarn or llama3.")
    if kind == "yarn":
        keys["scaling.original_context_length"] = int(rope["original_max_position_embeddings"])
        keys |= {f"scaling.yarn_{key}": float(rope[field]) for key, field in YARN.items() if field in rope}
        if "truncate" in rope:
            keys["scaling.yarn_truncate"] = bool(rope["truncate"])
    return {f"rope.{key}": value for key, value in keys.items()}


def _hybrid_keys(config: Config) -> dict[str, Any]:
    keys = _sizes(config, DELTA_NET)
    if "layer_types" in config:
        recurrent = np.array([kind == "linear_attention" for kind in config["layer_types"]])
    else:
        recurrent = np.arange(1, config["num_hidden_layers"] + 1) % config["full_attention_interval"] > 0
    keys |= {
        "attention.recurrent_layers": recurrent,
        "ssm.inner_size": int(config["linear_num_value_heads"] * config["linear_value_head_dim"]),
        "rope.dimension_sections": np.array([*config["rope"].get("mrope_section", (11, 11, 10)), 0][:4], np.int32),
    }
    if config["architecture"] == "qwen4exp":
        keys |= _sizes(config, FLASH_NEXT)
        keys["attention.compress_ratios"] = np.where(recurrent, 0, config["indexer_compress_ratio"]).astype(np.int32)
        if config.get("ple_layer_ids"):
            keys |= _sizes(config, NGRAMS)
            keys["ple.layers"] = np.array(config["ple_layer_ids"], np.int32) - 1
            # Of several end tokens, transformers restarts the hash on the first; llama.cpp would write the last.
            keys["ple.eos_token_id"] = int(np.ravel(config["eos_token_id"])[0])
            keys["ple.image_token_id"] = int(config.get("image_token_id", 248056))
    return keys


def head_keys(keys: dict[str, Any], config: Config) -> dict[str, Any]:
    """What an MTP head, which is one more attention layer, changes in `keys`."""
    changes: dict[str, Any] = {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    ratio = config.get("indexer_compress_ratio", 0)
    entries = {"attention.recurrent_layers": False, "attention.compress_ratios": ratio}
    return changes | {key: np.insert(keys[key], len(keys[key]), entries[key]) for key in entries if key in keys}


def sampling_keys(path: Path) -> dict[str, Any]:
    fields = _present(read_json(path))
    with parsing(path):
        keys = {key: float(fields[field]) for key, field in SAMPLING.items() if field in fields}
        if "top_k" in fields:
            keys["top_k"] = max(int(fields["top_k"]), 0)
    return {f"general.sampling.{key}": value for key, value in keys.items()}
