"""The mask: holds an answer to its schema, its tools' arguments and its reasoning budget, and leaves the rest free."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.parser import AnswerParser
from outcrop.chat.syntax.calls import Entry
from outcrop.chat.tokenizer import Tokenizer
from outcrop.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from outcrop.chat.answer.grammar import Grammars

Mask = NDArray[np.uint32]
TOKEN_BYTES = array("i").itemsize


def _mask(vocabulary_size: int, tokens: Iterable[int]) -> Mask:
    mask = np.zeros((vocabulary_size + 31) // 32, np.uint32)
    for token in tokens:
        mask[token // 32] |= 1 << token % 32
    return mask


def _packed(tokens: Iterable[int]) -> bytes:
    """Packed ids are immutable, and quick to extend and compare."""
    return array("i", tokens).tobytes()


def spell(tokenizer: Tokenizer, data: bytes) -> list[int]:
    """Plain tokens for these bytes; one for each byte where the tokenizer would normalise the text."""
    return tokenizer.spell(data) or [token for byte in data for token in tokenizer.spell(bytes([byte]))]


class Grammar:
    """Owns a copy of a matcher, and moves it to whatever path of packed tokens it is asked about. One thread uses it.

    So an answer and its drafts share one matcher, whose lexer states are built only once.
    """

    def __init__(self, shared: LLMatcher) -> None:
        self._matcher = shared.deep_copy()
        self._path = b""
        self._masked = b""  # This is the path of the matcher's latest mask.

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def fits(self, path: bytes) -> bool:
        if not path.startswith(self._path):
            length = min(len(path), len(self._path))
            differ = np.frombuffer(path[:length], np.int32) != np.frombuffer(self._path[:length], np.int32)
            shared = int(differ.argmax()) * TOKEN_BYTES if differ.any() else length
            self._matcher.rollback((len(self._path) - shared) // TOKEN_BYTES)
            self._path = path[:shared]
        tokens = array("i", path[len(self._path) :]).tolist()
        if tokens and not self._path.startswith(self._masked):
            # llguidance keeps its latest mask through a rollback, and would give it again on a branch of equal depth.
            self._mask()
        taken = self._matcher.try_consume_tokens(tokens) if tokens else 0
        self._path = path[: len(self._path) + taken * TOKEN_BYTES]
        return taken == len(tokens) and not self._matcher.is_error()

    def allowed(self, path: bytes) -> Mask | None:
        """None if the path does not fit, or if the grammar has proved too costly."""
        if not self.fits(path):
            return None
        mask = self._mask()
        return None if self._matcher.is_error() else mask

    def _mask(self) -> Mask:
        self._masked = self._path
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint32)


class AnswerConstraint:
    """A `TokenConstraint`. It is built on the caller's thread, and then used only by the engine's.

    It owns a parser, which alone knows where the answer is. `_paths` has the grammars that apply there, each with the
    tokens that it has to take. A token is allowed if one of them allows it.
    """

    def __init__(self, answer_format: AnswerFormat, grammars: Callable[[], Grammars], tokenizer: Tokenizer) -> None:
        self._format = answer_format
        self._tokenizer = tokenizer
        self._syntax = answer_format.dialect.calls
        self._reasoning = answer_format.dialect.reasoning
        self._parser = AnswerParser(answer_format)
        self._only_end = _mask(len(tokenizer), tokenizer.end_tokens)
        self._controls = _mask(len(tokenizer), [tokenizer.special[text] for text in tokenizer.controls])
        self._no_opener = self._mask_without_openers() if answer_format.tool_choice == "none" else None
        self._calls = Grammar(grammars().calls(answer_format)) if answer_format.tools else None
        self._demands: dict[Grammar, bytes] = {}  # The answer's text must fit one of these from its start.
        self._after_header: dict[Grammar, bytes] = {}  # These wait for the header that must come before the text.
        if answer_format.constraint:
            schema = Grammar(grammars().answer(answer_format.constraint))
            header = self._reasoning.before_text if self._reasoning and answer_format.reasoning != "over" else ""
            if answer_format.tool_choice != "required":
                self._demands[Grammar(grammars().exactly(header)) if header else schema] = b""
                self._after_header = {schema: b""} if header else {}
        if self._calls and answer_format.demanded:
            self._demands[self._calls] = self._path_to(None)
        self._paths = {} if self._parser.thinking else self._demands
        if self._paths and self._reasoning and answer_format.reasoning == "possible" and answer_format.reasoning_budget:
            self._paths = self._paths | {Grammar(grammars().exactly(self._reasoning.opener)): b""}
        self._entry: Entry | None = None  # This is the parser's entry that `_paths` follows.
        self._forced: Sequence[int] = ()
        self._reasoning_tokens = 0
        self._draft: tuple[list[int], AnswerConstraint] | None = None  # This is the latest draft, and its state.

    def _mask_without_openers(self) -> Mask | None:
        special = self._tokenizer.special
        openers = [special[opener] for opener in self._syntax.openers if opener in special] if self._syntax else []
        return ~_mask(len(self._tokenizer), openers) if openers else None

    def _path_to(self, entry: Entry | None) -> bytes:
        assert self._syntax
        text = self._parser.bytes_from(entry.offset) if entry else b""
        return _packed(spell(self._tokenizer, self._syntax.prelude(self._format.tools, entry).encode() + text))

    def _is_promised(self) -> bool:
        """Whether the request was promised that what is being written fits its grammar."""
        return self._format.demanded or (self._entry is not None and self._entry.tool.strict)

    def allowed(self, ahead: Sequence[int] = ()) -> Mask | None:
        if ahead:
            return self._after(list(ahead)).allowed()
        if self._forced:
            return _mask(len(self._tokenizer), self._forced[:1])
        if self._paths:
            return self._allowed_by_grammars()
        if self._parser.is_done:
            return self._only_end
        if self._format.demanded and not self._parser.thinking and not self._parser.may_end:
            return ~self._only_end
        if self._no_opener is not None and not self._parser.thinking and not self._parser.in_code():
            return self._no_opener
        return None

    def _after(self, ahead: list[int]) -> AnswerConstraint:
        """The state after a draft. The engine asks about each of a draft's prefixes in turn, so one state is kept."""
        if self._draft and self._draft[0] == ahead[: len(self._draft[0])]:
            taken, state = self._draft
        else:
            taken = []
            state = copy(self)
            state._parser = self._parser.fork()
        for token in ahead[len(taken) :]:
            state.accept(token)
        self._draft = (ahead, state)
        return state

    def _allowed_by_grammars(self) -> Mask | None:
        paths = {}
        union = None if self._is_promised() else self._only_end  # A call that the model ends early is reported as cut.
        for grammar, path in self._paths.items():
            mask = grammar.allowed(path)
            if mask is not None:
                paths[grammar] = path
                mask = mask[: len(self._only_end)]  # llguidance adds a bit of its own, which may take a word.
                union = mask if union is None else union | mask
        if not paths and self._is_promised():
            error = " ".join(" ".join(grammar.error for grammar in self._paths).split())
            reason = error[:200] or "the model wrote past it"
            raise RequestError(f"The answer's schema or grammar failed midway ({reason}). Simplify it.")
        self._paths = paths
        if union is not None and self._takes_control_as_text():
            union = union | self._controls
        return union if paths else None

    def _takes_control_as_text(self) -> bool:
        """A file may hold a control token, which no grammar's string allows. A promised string might not fit it."""
        return self._parser.in_json_string and not self._is_promised()

    def accept(self, token: int) -> int:
        self._draft = None
        if token in self._tokenizer.end_tokens:
            if not self._parser.thinking or self._may_end_in_reasoning():
                return token
            self._forced = self._closer()
            token = self._forced[0]
        self._advance(token)
        return token

    def _may_end_in_reasoning(self) -> bool:
        """A model may go from reasoning to its calls without closing it. No grammar has held those calls.

        It may also have closed it, with a closer that could still have turned out to be quoted.
        """
        ended = self._parser.fork()
        calls = ended.end(finished=True).calls
        return not ended.thinking or (bool(calls) and not self._format.demanded)

    def _spelled(self, markup: str) -> list[int]:
        special = self._tokenizer.special
        parts = self._tokenizer.split_at_special(markup)
        spellings = ([special[part]] if part in special else spell(self._tokenizer, part.encode()) for part in parts)
        return list(chain.from_iterable(spellings))

    def _closer(self) -> list[int]:
        assert self._reasoning
        return self._spelled(self._reasoning.closer)

    def _advance(self, token: int) -> None:
        parser = self._parser
        was_thinking = parser.thinking
        was_forced = bool(self._forced)
        piece = self._tokenizer.piece(token)
        if was_forced:
            self._forced = self._forced[1:]
        elif self._paths:
            as_text = self._tokenizer.is_control(token) and self._takes_control_as_text()
            taken = _packed(spell(self._tokenizer, piece) if as_text else [token])
            self._paths = {grammar: path + taken for grammar, path in self._paths.items()}
        if not self._tokenizer.is_control(token) or parser.reads(piece.decode()):
            parser.feed(piece)
        if parser.thinking:
            self._paths = {}
            if was_thinking:
                self._reasoning_tokens += 1
            if 0 <= self._format.reasoning_budget <= self._reasoning_tokens and not was_forced:
                assert self._reasoning
                self._forced = self._spelled(self._reasoning.padding) + self._closer()
        elif was_thinking:
            self._begin_answer()
        elif parser.after_header and self._after_header:
            self._paths = self._after_header
            self._after_header = {}
        if parser.entry is not self._entry:
            self._entry = parser.entry
            self._paths = {self._calls: self._path_to(self._entry)} if self._calls and self._entry else {}

    def _begin_answer(self) -> None:
        """The token that closed the reasoning may hold more. Only the grammars that take those bytes are left."""
        assert self._reasoning
        if not self._demands:
            return
        begun = self._parser.bytes_from(self._parser.answer_start).lstrip()
        if not begun:
            self._forced = self._spelled(self._reasoning.gap)
        tokens = _packed(spell(self._tokenizer, begun))
        paths = {grammar: path + tokens for grammar, path in self._demands.items()}
        self._paths = {grammar: path for grammar, path in paths.items() if grammar.fits(path)} or self._demands


def constrain(
    answer_format: AnswerFormat, grammars: Callable[[], Grammars], tokenizer: Tokenizer
) -> AnswerConstraint | None:
    """None if there is nothing to watch over. `grammars` is called only if a grammar is needed."""
    has_rules = answer_format.constraint or answer_format.tools or answer_format.tool_choice == "none"
    if has_rules or answer_format.reasoning != "over":
        return AnswerConstraint(answer_format, grammars, tokenizer)
    return None
