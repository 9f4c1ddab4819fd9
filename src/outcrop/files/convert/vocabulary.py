"""Turns a checkpoint's tokenizer and chat template into GGUF metadata."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from outcrop.errors import ModelError
from outcrop.files.convert.checkpoint import parsing, read_json
from outcrop.files.convert.settings import Config
from outcrop.files.gguf.header import MAX_ITEMS
from outcrop.files.tokens import BYTE, CONTROL, GPT2, NORMAL, SPLITS, UNKNOWN, UNUSED, USER_DEFINED

SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}  # sic


def tokenizer_keys(folder: Path, config: Config) -> dict[str, Any]:
    path = folder / "tokenizer.json"
    tokenizer = read_json(path)
    options = read_json(folder / "special_tokens_map.json")
    options |= {key: value for key, value in read_json(folder / "tokenizer_config.json").items() if value is not None}
    with parsing(folder / "tokenizer_config.json"):
        added = {int(number): token for number, token in options.get("added_tokens_decoder", {}).items()}
        templates = _templates(folder, options)
    with parsing(path):
        if tokenizer["model"].get("type", "BPE") != "BPE":
            raise ModelError(f"{path} is a {tokenizer['model']['type']} tokenizer. Use a model with a BPE one.")
        added |= {token["id"]: token for token in tokenizer.get("added_tokens", [])}
        tokens, kinds = _tokens(path, tokenizer["model"], added, config["vocab_size"])
        keys: dict[str, Any] = {"tokens": tokens, "token_type": np.array(kinds, np.int32)}
        keys |= _algorithm(path, tokenizer, tokens) | _special(tokenizer, options, config, tokens)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | templates


def _steps(tokenizer: Config, stage: str, plural: str) -> list[Config]:
    step = tokenizer.get(stage)
    return list(step.get(plural, [step])) if step else []


def _tokens(path: Path, model: Config, added: dict[int, Config], size: int) -> tuple[list[str], list[int]]:
    numbers = [*model["vocab"].values(), *added]
    if not 0 <= min(numbers) <= max(numbers) < size <= MAX_ITEMS // 4:
        raise ModelError(
            f"{path} has ids up to {max(numbers):,}, which does not suit a vocab_size of {size:,}. "
            "Use the model's own tokenizer."
        )
    # The embedding is often longer than the vocabulary, and every row needs a token.
    tokens, kinds = [f"[PAD{number}]" for number in range(size)], [UNUSED] * size
    for text, number in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        tokens[number], kinds[number] = text, BYTE if is_byte else NORMAL
    for number, token in added.items():
        text = tokens[number] = token["content"]
        marker = re.fullmatch(r"<[|\uff5c].*[|\uff5c]>|<pad>|<mask>|<unused.*>", text)  # often left unmarked
        kinds[number] = CONTROL if marker or token.get("special") else USER_DEFINED
    if model.get("byte_fallback") and (unknown := model.get("unk_token") or "<unk>") in model["vocab"]:
        kinds[model["vocab"][unknown]] = UNKNOWN
    return tokens, kinds


def _algorithm(path: Path, tokenizer: Config, tokens: list[str]) -> dict[str, Any]:
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    normalizers = {step["type"] for step in _steps(tokenizer, "normalizer", "normalizers")}
    steps = _steps(tokenizer, "pre_tokenizer", "pretokenizers")
    keys: dict[str, Any] = {"normalizer.nfc": True} if "NFC" in normalizers else {}

    if tokenizer["model"].get("byte_fallback") and all(step["type"] == "Metaspace" for step in steps):
        # SentencePiece joins the pair whose result scores best, so a piece scores minus the rank of its first merge.
        ranks = {pair.replace(" ", "", 1): rank for rank, pair in reversed(list(enumerate(merges)))}
        scores = -np.array([ranks.get(token, len(merges)) for token in tokens], np.float32)
        keys |= {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": "Prepend" in normalizers}
        for step in steps:
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            keys |= {"metaspace.prepend_scheme": str(scheme), "add_space_prefix": scheme != "never"}
        return keys

    patterns = tuple(pattern for step in steps if (pattern := _pattern(step)))
    name = next((name for name, known in SPLITS.items() if known == patterns), None)
    if not name or normalizers - {"NFC"} or all(step["type"] != "ByteLevel" for step in steps):
        raise ModelError(
            f"{path} splits or normalises text in a way that Outcrop does not know. "
            f"Use a model whose tokenizer is SentencePiece or one of {', '.join(SPLITS)}."
        )
    return keys | {"model": "gpt2", "pre": name, "merges": merges}


def _pattern(step: Config) -> str:
    """The pattern whose matches a pre-tokenizer isolates: empty if it splits nothing, "?" if it does more."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return GPT2 if step.get("use_regex", True) else ""
    if step["type"] == "Digits" and step.get("individual_digits"):
        return r"\p{N}"
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return str(step["pattern"].get("Regex", "?")).replace("\r", r"\r").replace("\n", r"\n")
    return "?"


def _special(tokenizer: Config, options: Config, config: Config, tokens: list[str]) -> dict[str, Any]:
    texts = {role: options.get(f"{role}_token") for role in SPECIAL}
    keys = {f"add_{role}_token": bool(options.get(f"add_{role}_token")) for role in ("bos", "eos")}
    for step in _steps(tokenizer, "post_processor", "processors"):  # what really runs, so it overrules the options
        if step["type"] == "TemplateProcessing":
            for role, piece in (("bos", step["single"][0]), ("eos", step["single"][-1])):
                keys[f"add_{role}_token"] = "SpecialToken" in piece
                texts[role] = texts[role] or piece.get("SpecialToken", {}).get("id")
    numbers = {}
    for role, text in texts.items():
        text = text["content"] if isinstance(text, dict) else text
        number = tokens.index(text) if text in tokens else np.ravel(config.get(f"{role}_token_id", -1))[0]
        if 0 <= number < len(tokens):
            numbers[f"{SPECIAL[role]}_token_id"] = int(number)
    return keys | numbers


def _templates(folder: Path, options: Config) -> dict[str, Any]:
    if (path := folder / "chat_template.jinja").is_file():
        with parsing(path):
            return {"tokenizer.chat_template": path.read_text("utf-8-sig")}
    found = read_json(folder / "chat_template.json").get("chat_template") or options.get("chat_template", [])
    if isinstance(found, str):
        return {"tokenizer.chat_template": found}
    named = {re.sub(r"\W", "_", entry["name"]): str(entry["template"]) for entry in found}
    keys = {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in named.items()}
    others = [name for name in named if name != "default"]
    return keys | ({"tokenizer.chat_templates": others} if others else {})
