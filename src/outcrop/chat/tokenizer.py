"""Text to token ids and back, from a GGUF file's metadata."""

import heapq
import logging
import re
from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.chat import bpe
from outcrop.chat.encoder import PIECE_OVERHEAD, PlainEncoder
from outcrop.errors import ContextOverflowError, ModelError
from outcrop.files.gguf.tokens import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from outcrop.models.registry import true_split, turn_ends

Tokens = NDArray[np.int32]
# A segment is a piece of plain text and None, or a token's text (if it was given as text) and its id.
Segment = tuple[str, int | None]

# A file names one or two end tokens, but models also end a turn with these.
ENDINGS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "</s>",
    "<\uff5cend▁of▁sentence\uff5c>",
)
MODELS = ("gpt2", "llama", "gemma4")
BATCH_LENGTH = 64 << 10  # About this many characters are encoded between two looks at the limit.
KEY_PREFIX = "tokenizer.ggml."
REMEDY = "Download the model again, or use another GGUF file of it."


def _branches(words: list[str]) -> str:
    """A pattern that reads what sorted words share only once: a vocabulary can have a thousand that start alike."""
    shared = commonprefix(words)  # noqa: RUF071
    if len(words) == 1:
        return re.escape(shared)
    rests = [word[len(shared) :] for word in words]
    branches = [_branches(list(group)) for _, group in groupby(rests, key=lambda rest: rest[:1])]
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"  # Reversed, the empty rest is tried last.


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the words that start at a place. `split` keeps them, at its odd places."""
    ordered = sorted(set(words))
    return re.compile(f"({_branches(ordered)})" if ordered else "(?!)")


def _starts_of(words: Iterable[str]) -> list[re.Pattern[str]]:
    """A pattern for each first character. Such a pattern is found several times faster than one with a choice."""
    return [
        re.compile(f"{re.escape(first)}(?={_branches([word[1:] for word in group])})")
        for first, group in groupby(sorted(words), key=lambda word: word[0])
    ]


def _batches(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    batch: list[Segment] = []
    length = 0
    for segment in segments:
        batch.append(segment)
        length += len(segment[0]) + PIECE_OVERHEAD
        if length >= BATCH_LENGTH:
            yield batch
            batch = []
            length = 0
    if batch:
        yield batch


log = logging.getLogger("outcrop")


class Tokenizer:
    """Owns the vocabulary, which never changes, and the encoder. Any thread may call it.

    The vocabulary is checked at once. The encoder is built on a thread of its own, so that weights can load meanwhile.

    With a `limit`, encoding stops soon after that many tokens, and raises `ContextOverflowError` with an estimate of
    their whole number. A text that ends by then is returned whole, so the caller still has to check the length.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        keys = {key.removeprefix(KEY_PREFIX): metadata[key] for key in metadata if key.startswith(KEY_PREFIX)}
        if str(keys.get("model")) not in MODELS:
            raise ModelError(
                f"Its tokenizer is of type {keys.get('model')!r:.40}; Outcrop reads {', '.join(MODELS)}. {REMEDY}"
            )
        try:
            self._byte_level = keys["model"] == "gpt2"
            self._leading_space = keys["model"] == "llama" and bool(keys.get("add_space_prefix", True))
            self._prepend_scheme = str(keys.get("metaspace.prepend_scheme", "legacy"))
            self._tokens: list[str] = list(keys["tokens"])
            kinds = np.broadcast_to(keys.get("token_type", NORMAL), len(self))
            self._kinds: list[int] = kinds.tolist()
            special = np.flatnonzero(np.isin(kinds, (UNKNOWN, CONTROL, USER_DEFINED))).tolist()
            self.special = {self._tokens[token]: token for token in special if self._tokens[token]}
            self._find_special = any_of(self.special)
            self._find_starts = _starts_of(self.special)
            # The file gives some tokens a role, like bos, eos or padding.
            named = {key.removesuffix("_token_id"): int(keys[key]) for key in keys if key.endswith("_token_id")}
            self.named = {name: token for name, token in named.items() if 0 <= token < len(self)}
            suppressed = map(int, keys.get("suppress_tokens", ()))  # The model must never write these.
            self.suppressed = frozenset(token for token in suppressed if 0 <= token < len(self))
            build, adds_bos = self._recipe(keys, metadata.get("general.architecture"))
            if keys["model"] != "gemma4":  # Gemma 4 needs its BOS, although its first files say otherwise.
                adds_bos = keys.get("add_bos_token", adds_bos)
            self.opening = [self.named["bos"]] if adds_bos and "bos" in self.named else []
            self._closing = [self.named["eos"]] if keys.get("add_eos_token") and "eos" in self.named else []
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise ModelError(f"Its tokenizer is incomplete or damaged ({error}). {REMEDY}") from error
        self.controls = sorted(text for text, token in self.special.items() if self.is_control(token))
        self.end_tokens = self._end_tokens(turn_ends(str(metadata.get("general.architecture"))))
        builder = ThreadPoolExecutor(1, "outcrop-tokenizer")
        self._encoder = builder.submit(lambda: build(self._vocabulary()))
        builder.shutdown(wait=False)

    def _end_tokens(self, own: Sequence[str]) -> frozenset[int]:
        """An architecture's own endings replace the usual ones, which may mean something else to it."""
        roles = ("eos",) if own else ("eos", "eot", "eom")
        texts = own or [text for text in ENDINGS if text in self.controls]
        named = [self.named[role] for role in roles if role in self.named]
        return frozenset(named + [self.special[text] for text in texts if text in self.special])

    def _recipe(
        self, keys: dict[str, Any], architecture: object
    ) -> tuple[Callable[[dict[str, int]], PlainEncoder], bool]:
        """How to build the encoder from its vocabulary, and whether this family starts a text with BOS."""
        unknown = self._tokens[self._kinds.index(UNKNOWN)] if UNKNOWN in self._kinds else None
        if keys["model"] == "gemma4":
            return partial(bpe.listed_merges, merges=list(keys["merges"]), unknown=unknown), True
        if not self._byte_level:
            rows = zip(self._tokens, np.asarray(keys["scores"], float).tolist(), self._kinds, strict=True)
            scores = {token: score for token, score, kind in rows if kind == NORMAL}
            return partial(bpe.sentencepiece, scores=scores, unknown=unknown), True
        if "pre" not in keys:
            log.warning("The model's file does not say how to split text, so answers may be poor. Convert it again.")
        name = true_split(str(architecture), keys.get("pre", "default"))
        if name not in bpe.FAMILIES:
            raise ModelError(
                f"It splits text by the rule {name!r}. Use a model with one of: {', '.join(bpe.FAMILIES)}."
            )
        family = bpe.FAMILIES[name]
        family = replace(family, nfc=bool(keys.get("normalizer.nfc", family.nfc)))
        return partial(bpe.byte_level, merges=list(keys["merges"]), family=family), family.adds_bos

    def _vocabulary(self) -> dict[str, int]:
        """Without control tokens, so that no merge can make one. Of two tokens with one text, the first counts."""
        return {self._tokens[token]: token for token in reversed(range(len(self))) if self._kinds[token] != CONTROL}

    def __len__(self) -> int:
        return len(self._tokens)

    def wait(self) -> None:
        """Returns when the encoder is built."""
        error = self._encoder.exception()
        if error:
            raise ModelError(f"Its tokenizer is damaged ({error}). {REMEDY}") from error

    def is_control(self, token: int) -> bool:
        return token < len(self._kinds) and self._kinds[token] in (CONTROL, UNKNOWN)

    def encode(
        self,
        content: str | Sequence[int | str],
        *,
        add_special: bool = False,
        parse_special: bool = True,
        limit: int | None = None,
    ) -> list[int]:
        """Text, or a mixture of texts and ids. `add_special` puts the model's BOS and EOS around a leading text."""
        parts: list[int | str] = [content] if isinstance(content, str) else list(content)
        if add_special and parts and isinstance(parts[0], str):
            has_bos = parse_special and any(parts[0].startswith(self._tokens[bos]) for bos in self.opening)
            parts[:1] = [*([] if has_bos else self.opening), parts[0], *self._closing]
        segments = chain.from_iterable(
            self._segments(part, parse_special, ()) if isinstance(part, str) else [("", part)] for part in parts
        )
        size = sum(len(part) if isinstance(part, str) else 1 for part in parts)
        return self._encode_segments(segments, size, limit).tolist()

    def encode_array(self, text: str, *, quoted: Container[int] = (), limit: int | None = None) -> Tokens:
        """A control token's text stays text where it starts at an offset in `quoted`."""
        segments = self._segments(text, parse_special=True, quoted=quoted)
        return np.frombuffer(self._encode_segments(segments, len(text), limit), np.int32)

    def _segments(self, text: str, parse_special: bool, quoted: Container[int]) -> Iterator[Segment]:
        if not text:
            return
        start = 0  # The plain text that has not been given yet begins here.
        searched = 0
        starts = (map(re.Match.start, pattern.finditer(text)) for pattern in self._find_starts)
        for place in heapq.merge(*starts):
            found = self._find_special.match(text, place) if place >= searched else None
            if not found:
                continue
            token = self.special[found[0]]
            searched = found.end()
            if (parse_special and place not in quoted) or not self.is_control(token):
                yield from self._plain_segments(text[start:place], first=start == 0)
                yield found[0], token
                start = searched
        yield from self._plain_segments(text[start:], first=start == 0)

    def _plain_segments(self, text: str, first: bool) -> Iterator[Segment]:
        if text and self._gets_space(text, first):
            text = " " + text
        for piece in self._encoder.result().pieces(text):
            yield piece, None

    def _gets_space(self, text: str, first: bool) -> bool:
        """SentencePiece starts each run of text with a space. Newer exports never double one, or add only the first."""
        if not self._leading_space or self._prepend_scheme == "legacy":
            return self._leading_space
        return not text.startswith((" ", bpe.SPACE)) and (first or self._prepend_scheme != "first")

    def _encode_segments(self, segments: Iterable[Segment], size: int, limit: int | None) -> "array[int]":
        """`size` counts all the segments' characters, and one for a token that was given by its id."""
        ids = array("i")
        done = 0
        for batch in _batches(segments):
            if limit is not None and len(ids) > limit:
                raise ContextOverflowError(max(len(ids) * size // done, len(ids)), limit)
            encoded = self._encoder.result().encode([text for text, token in batch if token is None])
            for text, token in batch:
                if token is None:
                    ids += encoded[text]
                else:
                    ids.append(token)
                done += len(text) or 1
        return ids

    def spell(self, data: bytes) -> list[int]:
        """Plain tokens for exactly these bytes, which may start or end inside a character; or none if it cannot."""
        ids: list[int] = []
        for stray, text in re.findall("([\udc80-\udcff])|([^\udc80-\udcff]+)", data.decode(errors="surrogateescape")):
            ids += self._spell_text(text) if text else self._spell_byte(ord(stray) - 0xDC00)
        exact = b"".join(map(self.piece, ids)) == data
        return ids if exact and not any(map(self.is_control, ids)) else []

    def split_at_special(self, text: str) -> list[str]:
        """The special tokens in a text, and the runs between them."""
        return list(filter(None, self._find_special.split(text)))

    def _spell_text(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self.split_at_special(text):
            if part in self.special and not self.is_control(self.special[part]):
                ids.append(self.special[part])
            else:
                ids += self._encoder.result().model.encode(part).ids
        return ids

    def _spell_byte(self, byte: int) -> list[int]:
        name = bpe.CHARACTER_OF[byte] if self._byte_level else f"<0x{byte:02X}>"
        token = self._encoder.result().model.token_to_id(name)
        return [] if token is None else [token]

    def piece(self, token: int) -> bytes:
        """A token's bytes, which need not be whole characters. Ids that only pad the output layer have none."""
        if token >= len(self) or self._kinds[token] == UNUSED:
            return b""
        text = self._tokens[token]
        kind = self._kinds[token]
        if kind == BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
            return bytes.fromhex(text[3:5])
        if kind != NORMAL:
            return text.encode()
        if not self._byte_level:
            return text.replace(bpe.SPACE, " ").encode()
        try:
            return bytes(map(bpe.BYTE_OF.__getitem__, text))
        except KeyError:  # It is an added token that its converter marked as normal.
            return text.encode()

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")
