"""Text to token ids and back, from a GGUF file's metadata."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import groupby
from os.path import commonprefix
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from outcrop.chat import bpe
from outcrop.errors import ModelError, RequestError
from outcrop.files.tokens import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED

Tokens = NDArray[np.int32]

# A file names one or two end tokens, but models also end a turn with these.
ENDINGS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "</s>")
MAX_TEXT = 8 << 20  # characters, about two million tokens; encoding takes over 100 bytes of RAM for each
RECENT, RUN_COST = 8 << 20, 100  # characters whose ids are kept, in about 20 MB; and what each run adds to them
REMEDY = "Download the model again, or use another GGUF file of it."


def _branches(words: list[str]) -> str:
    """A pattern that reads what sorted words share only once: a vocabulary can have a thousand that start alike."""
    shared = commonprefix(words)  # noqa: RUF071
    if len(words) == 1:
        return re.escape(shared)
    groups = groupby((word[len(shared) :] for word in words), key=lambda rest: rest[:1])
    return f"{re.escape(shared)}(?:{'|'.join(reversed([_branches(list(group)) for _, group in groups]))})"


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the words that start at a place. `split` keeps them, at its odd places."""
    return re.compile(f"({_branches(ordered)})" if (ordered := sorted(set(words))) else "(?!)")


class Tokenizer:
    """Checks the vocabulary at once, and builds the encoder on a thread, so that weights can load meanwhile."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        prefix = "tokenizer.ggml."
        keys = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
        if str(keys.get("model")) not in ("gpt2", "llama"):
            raise ModelError(
                f"Its tokenizer is of type {keys.get('model')!r:.40}; Outcrop reads 'gpt2' and 'llama'. {REMEDY}"
            )
        try:
            self._byte_level = keys["model"] == "gpt2"
            self._leading_space = not self._byte_level and bool(keys.get("add_space_prefix", True))
            self._scheme = str(keys.get("metaspace.prepend_scheme", "legacy"))
            self._tokens: list[str] = list(keys["tokens"])
            kinds = np.broadcast_to(keys.get("token_type", NORMAL), len(self))
            self._kinds: list[int] = kinds.tolist()
            special = np.flatnonzero(np.isin(kinds, (UNKNOWN, CONTROL, USER_DEFINED))).tolist()
            self.special = {self._tokens[i]: i for i in special if self._tokens[i]}
            self._find_special = any_of(self.special)
            # A pattern with one first character is found several times faster than one with a choice of them.
            rests = {c: [w[1:] for w in words] for c, words in groupby(sorted(self.special), key=lambda w: w[0])}
            self._find_starts = [re.compile(f"{re.escape(c)}(?={_branches(rest)})") for c, rest in rests.items()]
            named = {key.removesuffix("_token_id"): int(keys[key]) for key in keys if key.endswith("_token_id")}
            self.named = {name: i for name, i in named.items() if 0 <= i < len(self)}  # bos, eos, padding...
            build, adds_bos = self._recipe(keys, metadata.get("general.architecture"))
            self.opening = [self.named["bos"]] if keys.get("add_bos_token", adds_bos) and "bos" in self.named else []
            self._last = [self.named["eos"]] if keys.get("add_eos_token") and "eos" in self.named else []
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise ModelError(f"Its tokenizer is incomplete or damaged ({error}). {REMEDY}") from error
        self.controls = sorted(text for text, i in self.special.items() if self.is_control(i))
        ends = [self.named[name] for name in ("eos", "eot", "eom") if name in self.named]
        self.end_tokens = frozenset(ends + [self.special[text] for text in ENDINGS if text in self.controls])
        self._recent, self._held, self._lock = OrderedDict[str, bytes](), 0, threading.Lock()
        builder = ThreadPoolExecutor(1, "outcrop-tokenizer")
        self._encoder = builder.submit(lambda: build(self._vocabulary()))
        builder.shutdown(wait=False)

    def _recipe(
        self, keys: dict[str, Any], architecture: object
    ) -> tuple[Callable[[dict[str, int]], tokenizers.Tokenizer], bool]:
        """How to build the encoder from its vocabulary, and whether this family starts a text with BOS."""
        if not self._byte_level:
            rows = zip(self._tokens, np.asarray(keys["scores"], float).tolist(), self._kinds, strict=True)
            scores = {token: score for token, score, kind in rows if kind == NORMAL}
            unknown = self._tokens[self._kinds.index(UNKNOWN)] if UNKNOWN in self._kinds else None
            return partial(bpe.sentencepiece, scores=scores, unknown=unknown), True
        name = keys.get("pre", "default")
        if name == "refact" and architecture == "granitemoe":
            name = "gpt-2"  # converters give Granite this name, but its own tokenizer does not split off digits
        if name not in bpe.FAMILIES:
            raise ModelError(
                f"It splits text by the rule {name!r}. Use a model with one of: {', '.join(bpe.FAMILIES)}."
            )
        family = bpe.FAMILIES[name]
        family = replace(family, nfc=bool(keys.get("normalizer.nfc", family.nfc)))
        return partial(bpe.byte_level, merges=list(keys["merges"]), family=family), family.adds_bos

    def _vocabulary(self) -> dict[str, int]:
        """Without control tokens, so that no merge can make one. Of two tokens with one text, the first counts."""
        return {self._tokens[i]: i for i in reversed(range(len(self))) if self._kinds[i] != CONTROL}

    def __len__(self) -> int:
        return len(self._tokens)

    def wait(self) -> None:
        """Returns when the encoder is built."""
        if error := self._encoder.exception():
            raise ModelError(f"Its tokenizer is damaged ({error}). {REMEDY}") from error

    def is_control(self, token: int) -> bool:
        return token < len(self._kinds) and self._kinds[token] in (CONTROL, UNKNOWN)

    def encode(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        ids: list[int] = self.encode_array(text, parse_special=parse_special).tolist()
        return self.opening + ids + self._last if add_special else ids

    def encode_array(self, text: str, *, parse_special: bool = True, quoted: Container[int] = ()) -> Tokens:
        """A control token's text stays text without `parse_special`, or where it starts at an offset in `quoted`."""
        if len(text) > MAX_TEXT:
            raise RequestError(f"The text has {len(text):,} characters, over the limit of {MAX_TEXT:,}. Shorten it.")
        runs, between, start, end = [], [], 0, 0
        for place in sorted(found.start() for pattern in self._find_starts for found in pattern.finditer(text)):
            if place < end or not (match := self._find_special.match(text, place)):
                continue
            token, end = self.special[match[0]], match.end()
            if (parse_special and place not in quoted) or not self.is_control(token):
                runs.append(text[start:place])
                between.append(token)
                start = end
        runs.append(text[start:])
        if self._leading_space:
            runs = [self._space(run, place == 0) + run for place, run in enumerate(runs)]
        ids = array("i")
        for run, after in zip(self._encode_runs(runs), [*between, 0], strict=True):
            ids.frombytes(run)
            ids.append(after)
        return np.frombuffer(ids, np.int32)[:-1]

    def _encode_runs(self, runs: list[str]) -> list[bytes]:
        """Each run's ids, packed. A conversation's next turn repeats nearly every run between two special tokens."""
        with self._lock:
            found = {run: self._recent[run] for run in runs if run in self._recent}
        new = list({run: None for run in runs if run not in found})
        valid = [re.sub("[\ud800-\udfff]", "\ufffd", run) for run in new]  # JSON and argv can carry lone surrogates
        encodings = self._encoder.result().encode_batch_fast(valid)  # releases the GIL, which `encode` does not
        found |= {run: array("i", encoding.ids).tobytes() for run, encoding in zip(new, encodings, strict=True)}
        with self._lock:
            for run, ids in found.items():
                self._held += (len(run) + RUN_COST) * (self._recent.pop(run, None) is None)
                self._recent[run] = ids
            while self._held > RECENT:
                self._held -= len(self._recent.popitem(last=False)[0]) + RUN_COST
        return [found[run] for run in runs]

    def _space(self, run: str, first: bool) -> str:
        """SentencePiece starts each run of text with a space. Newer exports never double one, or add only the first."""
        if self._scheme != "legacy" and (run.startswith((" ", bpe.SPACE)) or (self._scheme == "first" and not first)):
            return ""
        return " " if run else ""

    def spell(self, data: bytes) -> list[int]:
        """Plain tokens for exactly these bytes, which may start or end inside a character; or none if it cannot."""
        encoder, ids = self._encoder.result(), list[int]()
        for stray, text in re.findall("([\udc80-\udcff])|([^\udc80-\udcff]+)", data.decode(errors="surrogateescape")):
            if text:
                for place, part in enumerate(self._find_special.split(text)):
                    whole = place % 2 and not self.is_control(self.special[part])
                    ids += [self.special[part]] if whole else encoder.encode(part).ids
            else:
                byte = ord(stray) - 0xDC00
                name = next(c for c, b in bpe.BYTE_OF.items() if b == byte) if self._byte_level else f"<0x{byte:02X}>"
                ids += [token] if (token := encoder.token_to_id(name)) is not None else []
        return ids if b"".join(map(self.piece, ids)) == data and not any(map(self.is_control, ids)) else []

    def piece(self, token: int) -> bytes:
        """A token's bytes, which need not be whole characters. Ids that only pad the output layer have none."""
        if token >= len(self) or self._kinds[token] == UNUSED:
            return b""
        text, kind = self._tokens[token], self._kinds[token]
        if kind == BYTE and (byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", text)):
            return bytes.fromhex(byte[1])
        if kind != NORMAL:
            return text.encode()
        if not self._byte_level:
            return text.replace(bpe.SPACE, " ").encode()
        try:
            return bytes(map(bpe.BYTE_OF.__getitem__, text))
        except KeyError:  # an added token that its converter marked as normal
            return text.encode()

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")
