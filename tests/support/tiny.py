"""Tiny random checkpoints of every architecture, and their logits according to transformers."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

NAMES = ("qwen4exp", "qwen35moe", "qwen3moe", "granitemoe", "llama", "mixtral")
NAMES += ("qwen35", "qwen3next", "qwen3", "qwen2", "mistral3")
NAMES += ("gpt_oss", "glm4moe", "deepseek2", "gemma4", "gemma4_dense")
NAMES += ("glm5next", "deepseek4")
MULTIMODAL = ("qwen4exp", "qwen35moe", "qwen35")

# The last ids of the vocabulary, in this order. The first three are control tokens.
ADDED = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>")
VOCAB = 320
END_OF_TEXT = VOCAB - len(ADDED)  # restarts the n-gram hash; as in the real model, it is not the tokenizer's EOS
END_OF_TURN = END_OF_TEXT + 2
WORDS = "user assistant system Hello Ġworld Ġthe Ġand Ġof Ġto Ġis Ġin Ġthat Ġwith Ġfor ing ĠĠĠĠ ĊĊ Ġexperts"
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _partial_rope(*sections):
    return {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": list(sections),
    }


COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "tie_word_embeddings": False,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END_OF_TURN,
    "dtype": "float32",
}
QWEN = COMMON | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "norm_topk_prob": True}
HYBRID = QWEN | {
    "eos_token_id": END_OF_TEXT,
    "full_attention_interval": 4,
    "partial_rotary_factor": 0.25,
    "rope_parameters": _partial_rope(3, 3, 2),
    "shared_expert_intermediate_size": 96,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
EXPERT_KEYS = {*QWEN, "shared_expert_intermediate_size"} - {*COMMON}
GLM = COMMON | {
    "intermediate_size": 192,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.8,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 0,
}
GEMMA = COMMON | {
    "model_type": "gemma4_text",
    "intermediate_size": 192,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 70,  # more than a page
    "global_head_dim": 128,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
    },
}
# The limit is low enough to be reached. With few heads, an indexer's scores tie at zero after the ReLU.
GIANT = {"swiglu_limit": 1.5, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "index_n_heads": 20}
CONFIGS = {
    "glm5next": {key: value for key, value in GLM.items() if key not in ("head_dim", "rope_parameters")}
    | GIANT
    | {
        "model_type": "glm5_next_text",
        "pad_token_id": None,
        "num_key_value_heads": 4,
        "layer_types": ["linear_attention", "indexed_attention"] * 2,
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        "linear_attn_config": {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -4.0},
        "mla_use_nope": True,
        "scoring_func": "sigmoid",
        "q_lora_rank": 96,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 0,
        "v_head_dim": 96,
        "index_head_dim": 64,
        "index_kpool": 4,
        "index_topk": 24,
    },
    "deepseek4": {key: value for key, value in COMMON.items() if key != "rope_parameters"}
    | GIANT
    | {
        "model_type": "deepseek_v4",
        "num_key_value_heads": 1,
        "head_dim": 128,  # llama.cpp crashes if the indexer has the same
        "qk_rope_head_dim": 16,
        "q_lora_rank": 96,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 24,
        "compress_ratios": [0, 4, 128, 4],
        "index_head_dim": 64,
        "index_topk": 6,
        "rope_theta": 100.0,
        "compress_rope_theta": 500.0,
        "rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256},
        "n_routed_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
        "n_shared_experts": 1,
        "num_hash_layers": 2,
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
        "norm_topk_prob": True,
    },
    "gpt_oss": COMMON
    | {
        "model_type": "gpt_oss",
        "intermediate_size": 64,
        "num_local_experts": 16,
        "num_experts_per_tok": 4,
        "sliding_window": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 32.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    },
    "glm4moe": GLM
    | {
        "model_type": "glm4_moe",
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    },
    "deepseek2": {key: value for key, value in GLM.items() if key != "head_dim"}
    | {
        "model_type": "glm4_moe_lite",
        "scoring_func": "sigmoid",
        "num_key_value_heads": 4,
        "q_lora_rank": 96,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 64,
        "v_head_dim": 64,
    },
    "gemma4": GEMMA | {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 64},
    "gemma4_dense": GEMMA | {"attention_k_eq_v": False, "num_global_key_value_heads": 2},
    "qwen4exp": HYBRID
    | {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_count": 4,
        "hc_lowrank": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
        "indexer_n_heads": 16,  # with few heads, scores tie at zero after the ReLU
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "ple_layer_ids": [2],
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 200,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 16,  # more than ten, so that sorting the shards by name is wrong
    },
    "qwen35moe": HYBRID | {"model_type": "qwen3_5_moe_text", "linear_num_key_heads": 3},
    "qwen3moe": QWEN | {"model_type": "qwen3_moe", "intermediate_size": 192},
    "qwen35": {key: value for key, value in HYBRID.items() if key not in EXPERT_KEYS}
    | {"model_type": "qwen3_5_text", "intermediate_size": 192},
    "qwen3next": HYBRID
    | {
        "model_type": "qwen3_next",
        "intermediate_size": 192,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    },
    "qwen3": COMMON | {"model_type": "qwen3", "intermediate_size": 192, "tie_word_embeddings": True},
    "qwen2": {key: value for key, value in COMMON.items() if key != "head_dim"}
    | {"model_type": "qwen2", "intermediate_size": 192},
    "mistral3": COMMON
    | {
        "model_type": "ministral3",
        "intermediate_size": 192,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 128.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "granitemoe": {key: value for key, value in COMMON.items() if key != "head_dim"}
    | {
        "model_type": "granitemoe",
        "hidden_size": 256,  # its head size is always width / heads
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.09,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "llama": COMMON
    | {
        "model_type": "llama",
        "intermediate_size": 192,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mixtral": COMMON
    | {"model_type": "mixtral", "intermediate_size": 64, "num_local_experts": 8, "num_experts_per_tok": 2},
}

# Overrides for qwen4exp in which no size is a multiple of 32.
ODD = {
    "hidden_size": 48,
    "num_attention_heads": 6,
    "head_dim": 24,
    "rope_parameters": _partial_rope(1, 1, 1),
    "indexer_head_dim": 12,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 12,
    "hc_count": 3,
    "hc_lowrank": 10,
    "num_experts": 11,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 20,
    "shared_expert_intermediate_size": 28,
}
# Overrides for any architecture that make rows long enough for K-quants.
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}


def save(name, folder, **config_overrides):
    """Write a seeded F32 checkpoint, with its tokenizer, laid out as the published ones are."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    # Converters guess from which keys are present, so WIDE must not give one architecture the keys of another.
    settings = CONFIGS[name] | {k: v for k, v in config_overrides.items() if k in CONFIGS[name] or k not in WIDE}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    if name == "glm5next":  # Its output matrix exists only beside a tower.
        tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 32}
        config = transformers.Glm5NextConfig(
            text_config=config, vision_config=tower | {"projection_intermediate_size": 32}
        )
    model = _auto_class(config).from_config(config)
    _randomise(model)
    if name in MULTIMODAL:
        _save_multimodal(model, settings, folder)
    else:
        model.save_pretrained(folder)
    if name in ("qwen3moe", "qwen3next"):  # transformers renames this key on saving
        path = folder / "config.json"
        path.write_text(path.read_text().replace("num_local_experts", "num_experts"))
    if name == "deepseek4":
        _rename_as_deepseek(settings, folder)
    if name.startswith("gemma"):
        _save_gemma_tokenizer(folder)
    else:
        _save_tokenizer(folder)


def _auto_class(config):
    is_multimodal = config.model_type == "glm5_next"
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def load(folder):
    model, report = _auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model


def logits(folder, tokens):
    """F32 logits at every position, [len(tokens), vocabulary]."""
    model = load(folder)
    with torch.inference_mode():
        return model(torch.tensor(np.array([tokens], np.int64)), use_cache=False).logits[0].numpy()


@torch.no_grad()
def _randomise(model):
    """Give every parameter values that matter: the default zeros and ones hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.copy_(noise - 2)  # some heads forget in a few tokens, others in a hundred
        elif name.endswith("forget_gate.dt_bias"):
            weight.copy_(8 * noise - 16)  # some keys are forgotten at once, and others kept for long
        elif name.endswith(("_hc.base", "hc_base", "position_bias", "compress_ape")):
            weight.copy_(noise)
        elif name.endswith("dt_bias"):
            weight.copy_(0.5 * noise - 1)
        elif name == "model.norm.weight" and model.config.tie_word_embeddings:
            weight.copy_(noise)  # without mixed signs, a tied head mostly predicts its own input
        elif name.endswith(("sinks", "router.bias")):
            weight.copy_(noise)
        elif name.endswith("gate_up_proj_bias"):
            weight.copy_(4 * noise)  # some reach past gpt-oss's clamps
        elif name.endswith("experts.down_proj") and model.config.model_type == "gpt_oss":
            weight.copy_(noise / 100)  # its hidden values are large
        elif name.endswith(("q_norm.weight", "k_norm.weight")) and model.config.model_type == "gemma4_text":
            weight.copy_(0.4 + 0.1 * noise)  # these stand in for the scale of its scores
        elif weight.ndim == 1:
            weight.add_(0.2 * noise)  # a norm, centred on zero or one
        elif "embed" in name and not model.config.tie_word_embeddings:
            weight.copy_(noise)
        else:
            weight.copy_(noise / weight.shape[-1] ** 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.add_(0.15 * torch.randn(buffer.shape, generator=generator))
        elif name.endswith("tid2eid"):
            experts = torch.rand(len(buffer), model.config.n_routed_experts, generator=generator).argsort(1)
            buffer.copy_(experts[:, : buffer.shape[1]])


def _rename_as_deepseek(settings, folder):
    """transformers saves neither the original's fields nor quite its tensors' names."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        tensors[name.replace(".attn.norm.", ".attn.kv_norm.")] = tensor.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings | {"architectures": ["DeepseekV4ForCausalLM"]}, indent=2))


def _save_multimodal(model, settings, folder):
    """The hybrids ship inside a vision model, with stacked experts and the n-gram table in shards."""
    config = model.config
    tensors = {"model.visual.pos_embed.weight": torch.zeros(4, 32)}  # stands for the tower, which converters skip
    for name, tensor in model.state_dict().items():
        name = name.replace("model.", "model.language_model.", 1)
        if name.endswith("ngram_embedding.weight"):
            for index, shard in enumerate(tensor.chunk(config.split_ngram_parts)):
                tensors[name.replace(".weight", f".shard_{index}.weight")] = shard.clone()
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    text = settings | {"layer_types": [kind.replace("indexed", "full") for kind in config.layer_types]}
    if "ple_layer_ids" in text:
        text["ple_embed_dim"] = config.ple_embed_dim
    outer = {
        "architectures": [type(model).__name__.replace("CausalLM", "ConditionalGeneration")],
        "model_type": config.model_type.removesuffix("_text"),
        "tie_word_embeddings": config.tie_word_embeddings,
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(outer, indent=2))


def _save_gemma_tokenizer(folder):
    """BPE over characters, with bytes for those that it lacks."""
    words = WORDS.replace("Ġ", "▁").replace("Ċ", "\n").split(" ")[:7]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(set("".join(words)))
    merges = merges[: END_OF_TEXT - len(pieces)]
    pieces += [left + right for left, right in merges]
    pieces += [f"<unused{number}>" for number in range(END_OF_TEXT - len(pieces))]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()]
    )
    _finish_tokenizer(tokenizer, folder, extra_special_tokens=["<|im_start|>"])


def _save_tokenizer(folder):
    """Byte-level BPE with Qwen2's split: 256 bytes, the prefixes of WORDS, then ADDED."""
    pre = tokenizers.pre_tokenizers
    pairs = dict.fromkeys((word[:end], word[end]) for word in WORDS.split() for end in range(1, len(word)))
    merges = list(pairs)[: END_OF_TEXT - 256]
    pieces = sorted(pre.ByteLevel.alphabet()) + [left + right for left, right in merges]
    assert len(pieces) == END_OF_TEXT
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre.Sequence(
        [pre.Split(tokenizers.Regex(SPLIT), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    _finish_tokenizer(tokenizer, folder)


def _finish_tokenizer(tokenizer, folder, **more_settings):
    tokenizer.add_special_tokens(list(ADDED[:3]))
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ADDED[3:]])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": False,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | more_settings, indent=2))
