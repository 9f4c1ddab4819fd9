"""Tells models, MTP heads, vision towers and quants apart by the names of the files in a folder or a repository."""

import re

from outcrop.errors import ModelError
from outcrop.files.gguf import shard_names

DEFAULT_QUANT = "Q4_K_M"
UNKNOWN_BITS = 99  # A file whose name shows no quant ranks after all that do.

# "MTP" in the middle of a name marks a whole model that has a head. Gemma 4's head is called its assistant.
_HEAD = re.compile(r"(^|/)mtp[-_./]|gemma-4[^/]*-it-assistant", re.IGNORECASE)
# These are vision towers, hidden files, other engines' draft models, and n-gram tables on their own.
_NOT_A_MODEL = re.compile(r"mmproj|(^|/)(\.|(dflash|eagle3|dspark|ple)-)", re.IGNORECASE)
_TOWER = re.compile(r"(^|/)(?!\.)[^/]*mmproj[^/]*\.gguf$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?F\d\d|(?:MX|NV)FP4\w*)", re.IGNORECASE)


def gguf_models(names: list[str]) -> list[str]:
    """The first file of each model."""
    files = [name for name in _ggufs(names) if not _HEAD.search(name) and not _is_calibration(name)]
    return sorted({shard_names(name)[0] for name in files})


def gguf_heads(names: list[str], surely: bool = True) -> list[str]:
    """The first file of each MTP head: those that share the model's embedding first, then those of fewest bits.

    Without `surely`, it also lists the files that only `may_be_head`.
    """
    is_head = _HEAD.search if surely else may_be_head
    heads = {shard_names(name)[0] for name in _ggufs(names) if is_head(name)}
    return sorted(heads, key=lambda name: ("shared" not in name.lower(), _bits(name), name))


def gguf_towers(names: list[str]) -> list[str]:
    """The vision towers, with the best first: those of 16 bits, which lose nothing, and then the smallest."""
    towers = [name for name in names if _TOWER.search(name)]
    return sorted(towers, key=lambda name: (_bits(name) != 16, _bits(name), name))


def family_name(name: str) -> str:
    """What a file's name says besides its quant, its shard and that it is a tower, in one spelling."""
    words = _QUANT.sub("", shard_names(name.rpartition("/")[2])[0].lower())
    return re.sub(r"mmproj|model|-\d{5}-of-\d{5}|\.gguf$|[\W_]", "", words)


def may_be_head(name: str) -> bool:
    """Whether a file's header is worth reading to find out."""
    return bool(re.search("mtp|nextn|draft|head|assistant", name, re.IGNORECASE))


def matching(models: list[str], wanted: str | None) -> list[str]:
    """The models that `wanted` may mean. It is a quant's name, or any other whole words of a file's path."""
    if not wanted:
        return models if len(models) == 1 else matching(models, DEFAULT_QUANT)
    words = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?!\w)", re.IGNORECASE)
    found = [name for name in models if words.search(name)]
    exact = [name for name in found if wanted.lower() in (name.lower(), _label(name).lower())]
    return exact or found


def choose(repo: str, models: list[str], wanted: str | None) -> str:
    found = matching(models, wanted)
    if len(found) == 1:
        return found[0]
    label_of = labels(models)
    choices = [label_of[name] for name in found or models]
    raise ModelError(
        f"{repo} has {'more than one' if found else 'no'} {wanted or DEFAULT_QUANT} model. "
        f"Write {repo}:CHOICE, with one of {', '.join(choices)}."
    )


def labels(models: list[str]) -> dict[str, str]:
    """What to write after `owner/repo:` for each: its quant, or its path if another has the same quant."""
    all_labels = [_label(name) for name in models]
    return {name: _label(name) if all_labels.count(_label(name)) == 1 else name for name in models}


def _ggufs(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name)]


def quant_name(name: str) -> str | None:
    """The last quant that the path names."""
    quants = [match[0] for match in _QUANT.finditer(name)]
    return quants[-1] if quants else None


def _label(name: str) -> str:
    return quant_name(name) or name


def _bits(name: str) -> int:
    digits = re.search(r"\d+", quant_name(name) or "")
    return int(digits[0]) if digits else UNKNOWN_BITS


def _is_calibration(name: str) -> bool:
    """A model may have "imatrix" in its name too, but then it also names its quant."""
    return "imatrix" in name.lower() and not quant_name(name)
