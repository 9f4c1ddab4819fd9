"""Turns config.json into the GGUF metadata that all architectures share."""

from pathlib import Path

from outcrop.convert.scaled import is_fp8
from outcrop.errors import ModelError
from outcrop.files.gguf.model import MAX_LAYERS
from outcrop.files.safetensors import Fields, parsing, read_json
from outcrop.models.architecture import Architecture
from outcrop.models.blocks.rope import yarn_gain
from outcrop.models.conversion import Keys, sizes
from outcrop.models.registry import ARCHITECTURES

BY_MODEL_TYPE = {
    model_type: architecture
    for architecture in ARCHITECTURES.values()
    for model_type in architecture.conversion.model_types
}
ASSISTANTS = {
    model_type: architecture.assistant
    for architecture in ARCHITECTURES.values()
    if architecture.assistant
    for model_type in architecture.assistant.conversion.model_types
}

# An architecture's own entries come before these.
DEFAULTS: Fields = {"hidden_act": "silu", "rope_theta": 1e4, "partial_rotary_factor": 1}
REQUIRED = {"hidden_act": "silu"}

# These tables give GGUF's key, and then the field that it copies.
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
YARN = {
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}


def read_config(path: Path) -> tuple[Architecture, Fields]:
    """The text model's fields, in one spelling and with defaults filled in. Those of RoPE are under `rope`."""
    given = read_json(path)
    with parsing(path):
        outer_type = given.get("model_type")
        given = _without_nulls(given) | _without_nulls(given.get("text_config", {}))
        model_type = outer_type if outer_type in ASSISTANTS else given["model_type"].removesuffix("_text")
        architecture = ASSISTANTS.get(model_type) or BY_MODEL_TYPE.get(model_type)
        if not architecture:
            raise ModelError(f"{path} describes a {model_type!r} model. Choose one of {', '.join(BY_MODEL_TYPE)}.")
        conversion = architecture.conversion
        quantisation = given.get("quantization_config") or given.get("quantization")
        is_own_kind = quantisation and quantisation.get("quant_method", "") == conversion.quantised_by
        if quantisation and not is_own_kind and not is_fp8(quantisation):
            raise ModelError(
                f"{path} describes a quantised checkpoint of a kind that Outcrop cannot read. "
                "Use the BF16 original, or a GGUF of it."
            )
        config = conversion.normalise(DEFAULTS | conversion.model_types[model_type] | given)
        for field, wanted in (REQUIRED | conversion.required).items():
            value = config.get(field)
            if value != wanted:
                raise ModelError(f"{path} sets {field} to {value}, which GGUF cannot say. Use a model with {wanted}.")
        config.setdefault("num_key_value_heads", config["num_attention_heads"])
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        for field in config.keys() & {"num_local_experts", "n_routed_experts"}:
            config["num_experts"] = config[field]
        config["rope"] = _rope_fields(config)
    return architecture, config


def check_not_assistant(path: Path) -> None:
    """Refuses a config.json that was given for a model, if it is that of an MTP head on its own."""
    with parsing(path):
        is_assistant = read_json(path).get("model_type") in ASSISTANTS
    if is_assistant:
        raise ModelError(f"{path} describes an MTP head, not a model. Name the model itself, and give this to --mtp.")


def check_model(path: Path) -> None:
    """Refuses a config.json unless it is that of a whole model which can be converted."""
    check_not_assistant(path)
    read_config(path)


def check_assistant(path: Path) -> None:
    """Refuses a config.json that was given for an MTP head, unless it is that of a head on its own."""
    architecture, _ = read_config(path)
    if architecture not in ASSISTANTS.values():
        raise ModelError(f"{path} describes a whole model, not an MTP head. Give --mtp a head's file or repository.")


def _without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _rope_fields(config: Fields) -> Fields:
    """Older versions of transformers have `rope_scaling` and a few fields beside it, newer ones `rope_parameters`."""
    given = _without_nulls(config.get("rope_parameters", {})) | _without_nulls(config.get("rope_scaling", {}))
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config["partial_rotary_factor"],
        "original_max_position_embeddings": config["max_position_embeddings"],
    } | given


def model_keys(path: Path, architecture: Architecture, config: Fields, has_mtp: bool) -> Keys:
    """The keys that go under the architecture's name."""
    optional = {key: field for key, field in OPTIONAL_SIZES.items() if config.get(field)}
    keys = sizes(config, SIZES | optional)
    if keys["block_count"] > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers must be at most {MAX_LAYERS}")
    keys |= _rope_keys(path, architecture, config)
    keys["attention.layer_norm_rms_epsilon"] = float(config["rms_norm_eps"])
    if config.get("sliding_window") and config.get("use_sliding_window"):
        # Up to the window's length, full attention is the same thing.
        keys["context_length"] = min(keys["context_length"], int(config["sliding_window"]))
    keys |= architecture.conversion.keys(config, has_mtp)
    if has_mtp:
        keys["block_count"] += 1
        keys["nextn_predict_layers"] = 1
    return keys


def _rope_keys(path: Path, architecture: Architecture, config: Fields) -> Keys:
    rope = config["rope"]
    scaling = rope["rope_type"]
    # Dynamic scaling needs no key, since it begins only past the context length.
    if scaling not in ("default", "dynamic", "linear", "yarn", *architecture.conversion.rope_tensors):
        raise ModelError(f"{path} asks for {scaling!r} RoPE scaling. Use a model with none, linear, yarn or llama3.")
    keys: Keys = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(config["head_dim"] * rope["partial_rotary_factor"]),
    }
    if scaling in ("linear", "yarn"):
        keys["rope.scaling.type"] = scaling
        keys["rope.scaling.factor"] = float(rope["factor"])
    if scaling == "yarn":
        keys["rope.scaling.original_context_length"] = int(rope["original_max_position_embeddings"])
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            gain = yarn_gain(rope["factor"], rope["mscale"]) / yarn_gain(rope["factor"], rope["mscale_all_dim"])
            keys["rope.scaling.yarn_attn_factor"] = gain
        keys |= {key: float(rope[field]) for key, field in YARN.items() if field in rope}
        if "truncate" in rope:
            keys["rope.scaling.yarn_truncate"] = bool(rope["truncate"])
    return keys


def sampling_keys(path: Path) -> Keys:
    """The model's own defaults for sampling, from generation_config.json."""
    fields = _without_nulls(read_json(path))
    with parsing(path):
        keys: Keys = {key: float(fields[field]) for key, field in SAMPLING.items() if field in fields}
        if "top_k" in fields:
            keys["general.sampling.top_k"] = max(int(fields["top_k"]), 0)
    return keys
