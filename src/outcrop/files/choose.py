"""Picks one model out of the GGUF files of a folder or a repository."""

import re

from outcrop.errors import ModelError
from outcrop.files.gguf import shard_names

DEFAULT_QUANT = "Q4_K_M"
REPO = re.compile(r"(?:(?:https://)?(?:huggingface|hf)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::(.+))?", re.ASCII)
# Vision towers, draft heads and hidden files. "MTP" in the middle of a name marks a whole model that has a head.
_COMPANION = re.compile(r"mmproj|(^|/)(mtp[-_./]|\.)", re.IGNORECASE)
_HEAD = re.compile(r"(^|/)mtp[-_./]", re.IGNORECASE)
_QUANT = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?F\d\d|MXFP4\w*)", re.IGNORECASE)


def gguf_models(names: list[str]) -> list[str]:
    """The first file of each model. An "imatrix" file that names no quant is calibration data."""
    files = [name for name in names if name.lower().endswith(".gguf") and not _COMPANION.search(name)]
    return sorted({shard_names(name)[0] for name in files if "imatrix" not in name.lower() or _QUANT.search(name)})


def may_be_head(name: str) -> bool:
    """Whether a file's header is worth reading to find out."""
    return bool(re.search("mtp|nextn|draft|head", name, re.IGNORECASE))


def gguf_heads(names: list[str], surely: bool = True) -> list[str]:
    """The first file of each MTP head: those that share the model's embedding first, then those of fewest bits."""

    def rank(name: str) -> tuple[bool, int, str]:
        bits = re.search(r"\d+", _quant(name)) if _QUANT.search(name) else None
        return "shared" not in name.lower(), int(bits[0]) if bits else 99, name

    files = [name for name in names if name.lower().endswith(".gguf") and not re.search(r"mmproj|(^|/)\.", name)]
    return sorted({shard_names(name)[0] for name in files if (_HEAD.search if surely else may_be_head)(name)}, key=rank)


def matching(models: list[str], wanted: str | None) -> list[str]:
    """The models that `wanted` may mean. It is a quant's name, or any other whole words of a file's path."""
    if not wanted:
        return models if len(models) == 1 else matching(models, DEFAULT_QUANT)
    found = [name for name in models if re.search(rf"(?<![a-z0-9]){re.escape(wanted)}(?!\w)", name, re.IGNORECASE)]
    exact = [name for name in found if wanted.lower() in (name.lower(), _quant(name).lower())]
    return exact or found


def _quant(name: str) -> str:
    return [name, *(match[0] for match in _QUANT.finditer(name))][-1]


def choose(repo: str, models: list[str], wanted: str | None) -> str:
    found = matching(models, wanted)
    if len(found) == 1:
        return found[0]
    quants = [_quant(name) for name in models]
    choices = [quant if quants.count(quant) == 1 else name for name, quant in zip(models, quants, strict=True)]
    choices = [choice for name, choice in zip(models, choices, strict=True) if name in (found or models)]
    raise ModelError(
        f"{repo} has {'more than one' if found else 'no'} {wanted or DEFAULT_QUANT} model. "
        f"Write {repo}:CHOICE, with one of {', '.join(choices)}."
    )
