"""Turns a saved model's tokenizer and chat template into GGUF metadata."""

import re
from pathlib import Path

import numpy as np

from outcrop.errors import ModelError
from outcrop.files.gguf.header import MAX_ITEMS
from outcrop.files.gguf.tokens import BYTE, CONTROL, GPT2, NORMAL, SPLITS, UNKNOWN, UNUSED, USER_DEFINED
from outcrop.files.safetensors import Fields, parsing, read_json
from outcrop.models.conversion import Conversion, Keys

MAX_TOKENS = MAX_ITEMS // 4  # The header also needs room for their types, scores and merges.
UNKNOWN_SPLIT = "?"

# Each role's name in transformers, and in GGUF, which does spell "seperator" so.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Tokenizers often do not mark these as special.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<pad>|<mask>|<unused.*>")


def tokenizer_keys(folder: Path, config: Fields, conversion: Conversion) -> Keys:
    path = folder / "tokenizer.json"
    tokenizer = read_json(path)
    options_path = folder / "tokenizer_config.json"
    options = read_json(folder / "special_tokens_map.json")
    options |= {key: value for key, value in read_json(options_path).items() if value is not None}
    with parsing(options_path):
        added = {int(number): token for number, token in options.get("added_tokens_decoder", {}).items()}
        templates = _template_keys(folder, options)
    with parsing(path):
        model = tokenizer["model"]
        if model.get("type", "BPE") != "BPE":
            raise ModelError(f"{path} is a {model['type']} tokenizer. Use a model with a BPE one.")
        added |= {token["id"]: token for token in tokenizer.get("added_tokens", [])}
        tokens, kinds = _tokens(path, model, added, config["vocab_size"])
        for number, token in added.items():
            if token["content"] in conversion.text_tokens:
                kinds[number] = USER_DEFINED
        keys: Keys = {"tokens": tokens, "token_type": np.array(kinds, np.int32)}
        keys |= _algorithm_keys(path, tokenizer, tokens, conversion)
        keys |= _special_token_keys(tokenizer, options, config, tokens)
        keys["add_bos_token"] = keys["add_bos_token"] or conversion.needs_bos
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates


def _steps(tokenizer: Fields, stage: str, plural: str) -> list[Fields]:
    """A stage of the pipeline is absent, one step, or a sequence that lists its steps under `plural`."""
    step = tokenizer.get(stage)
    return list(step.get(plural, [step])) if step else []


def _tokens(path: Path, model: Fields, added: dict[int, Fields], size: int) -> tuple[list[str], list[int]]:
    """Each token's text and type."""
    vocabulary = model["vocab"]
    numbers = [*vocabulary.values(), *added]
    if not 0 <= min(numbers) <= max(numbers) < size <= MAX_TOKENS:
        raise ModelError(
            f"{path} has ids up to {max(numbers):,}, which does not suit a vocab_size of {size:,}. "
            "Use the model's own tokenizer."
        )
    # The embedding is often longer than the vocabulary, and every row needs a token.
    tokens = [f"[PAD{number}]" for number in range(size)]
    kinds = [UNUSED] * size
    has_bytes = model.get("byte_fallback")
    for text, number in vocabulary.items():
        tokens[number] = text
        kinds[number] = BYTE if has_bytes and _BYTE_TOKEN.fullmatch(text) else NORMAL
    for number, token in added.items():
        tokens[number] = token["content"]
        is_control = _LOOKS_LIKE_CONTROL.fullmatch(token["content"]) or token.get("special")
        kinds[number] = CONTROL if is_control else USER_DEFINED
    unknown = model.get("unk_token") or "<unk>"
    if has_bytes and unknown in vocabulary:
        kinds[vocabulary[unknown]] = UNKNOWN
    return tokens, kinds


def _algorithm_keys(path: Path, tokenizer: Fields, tokens: list[str], conversion: Conversion) -> Keys:
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    normalizers = {step["type"] for step in _steps(tokenizer, "normalizer", "normalizers")}
    steps = _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    keys: Keys = {"normalizer.nfc": True} if "NFC" in normalizers else {}
    if conversion.tokenizer_model:
        return keys | {"model": conversion.tokenizer_model, "merges": merges, "add_space_prefix": False}
    if tokenizer["model"].get("byte_fallback") and all(step["type"] == "Metaspace" for step in steps):
        return keys | _sentencepiece_keys(tokens, merges, normalizers, steps)

    patterns = tuple(filter(None, map(_split_pattern, steps)))
    split = next((name for name, known in SPLITS.items() if known == patterns), None)
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    if not split or not is_byte_level or normalizers - {"NFC"}:
        raise ModelError(
            f"{path} splits or normalises text in a way that Outcrop does not know. "
            f"Use a model whose tokenizer is SentencePiece or one of {', '.join(SPLITS)}."
        )
    return keys | {"model": "gpt2", "pre": conversion.split_names.get(split, split), "merges": merges}


def _sentencepiece_keys(tokens: list[str], merges: list[str], normalizers: set[str], metaspaces: list[Fields]) -> Keys:
    # SentencePiece joins the pair whose result scores best, so a piece scores minus the rank of its first merge.
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault(pair.replace(" ", "", 1), rank)
    scores = -np.array([ranks.get(token, len(merges)) for token in tokens], np.float32)
    keys: Keys = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": "Prepend" in normalizers}
    for step in metaspaces:
        scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
        keys["metaspace.prepend_scheme"] = str(scheme)
        keys["add_space_prefix"] = scheme != "never"
    return keys


def _split_pattern(step: Fields) -> str:
    """The pattern whose matches a pre-tokenizer isolates. It is empty if the step splits nothing."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return GPT2 if step.get("use_regex", True) else ""
    if step["type"] == "Digits" and step.get("individual_digits"):
        return r"\p{N}"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return str(step["pattern"].get("Regex", UNKNOWN_SPLIT)).replace("\r", r"\r").replace("\n", r"\n")
    return UNKNOWN_SPLIT


def _special_token_keys(tokenizer: Fields, options: Fields, config: Fields, tokens: list[str]) -> Keys:
    texts = {role: options.get(f"{role}_token") for role in ROLES}
    keys: Keys = {f"add_{role}_token": bool(options.get(f"add_{role}_token")) for role in ("bos", "eos")}
    # The post-processor is what really runs, so it overrules the options.
    for step in _steps(tokenizer, "post_processor", "processors"):
        if step["type"] == "TemplateProcessing":
            for role, piece in (("bos", step["single"][0]), ("eos", step["single"][-1])):
                keys[f"add_{role}_token"] = "SpecialToken" in piece
                texts[role] = texts[role] or piece.get("SpecialToken", {}).get("id")
    for role, token in texts.items():
        text = token["content"] if isinstance(token, dict) else token
        # config.json gives an id or a list of them.
        number = tokens.index(text) if text in tokens else np.ravel(config.get(f"{role}_token_id", -1))[0]
        if 0 <= number < len(tokens):
            keys[f"{ROLES[role]}_token_id"] = int(number)
    return keys


def _template_keys(folder: Path, options: Fields) -> Keys:
    path = folder / "chat_template.jinja"
    if path.is_file():
        with parsing(path):
            return {"tokenizer.chat_template": path.read_text("utf-8-sig")}
    found = read_json(folder / "chat_template.json").get("chat_template") or options.get("chat_template", [])
    if isinstance(found, str):
        return {"tokenizer.chat_template": found}
    named = {re.sub(r"\W", "_", entry["name"]): str(entry["template"]) for entry in found}
    keys: Keys = {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in named.items()}
    others = [name for name in named if name != "default"]
    if others:
        keys["tokenizer.chat_templates"] = others
    return keys
