"""Compiles schemas, grammars and the tools' calls with llguidance. A caller's thread does this, never the engine's."""

import json
import logging
import re
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from

from outcrop.chat.answer.constraint import spell
from outcrop.chat.answer.enforceable import enforceable
from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.limits import MAX_CHARACTERS, grammar_problem, schema_problem
from outcrop.chat.conversation import Constraint
from outcrop.chat.syntax.calls import CallSyntax
from outcrop.chat.syntax.rules import HEADER, Rules
from outcrop.chat.tokenizer import Tokenizer
from outcrop.chat.tools import Tool, as_json
from outcrop.errors import RequestError

log = logging.getLogger(__name__)

KEPT_GRAMMARS = 16
MAX_TOOLS_CHARACTERS = 4 * MAX_CHARACTERS  # This is for the schemas of all of a request's tools together.
LIMITS = LLParserLimits(
    max_items_in_row=20_000,  # An object takes four for each optional property.
    step_max_items=500_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=1_000_000,
    verbose_errors=False,  # Verbose errors quote the answer.
)
# An answer's JSON is on one line, since a model that is offered free white space can write it for ever.
ANSWER_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class _Vocabulary:
    """A tokenizer in the form that llguidance's `TokenizerWrapper` takes."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    spell: Callable[[bytes], list[int]]
    bos_token_id: None = None

    def __call__(self, data: bytes) -> list[int]:
        return self.spell(data)


def _one_line(problem: str) -> str:
    return " ".join(problem.split())[:300]


def _refusal(field: str, problem: str) -> RequestError:
    return RequestError(f"{field} cannot be enforced: {_one_line(problem)}. Correct or simplify it.")


def _log_dropped(what: str, keywords: Collection[str]) -> None:
    if keywords:
        log.warning("Not enforced in %s: %s.", what, _one_line(", ".join(sorted(keywords))))


class Grammars:
    """Owns one model's latest compiled grammars. The matchers that it gives are shared, so use a copy.

    Any thread may call it. No lock is held while a grammar compiles, and llguidance releases the GIL for that.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._control_tokens = {text: tokenizer.special[text] for text in tokenizer.controls}
        self._vocabularies: dict[frozenset[int], LLTokenizer] = {}
        self._vocabulary_lock = threading.Lock()
        self._kept = lru_cache(KEPT_GRAMMARS)(self._compile)
        self._kept_answers = lru_cache(KEPT_GRAMMARS)(self._compile_answer)
        self._kept_calls = lru_cache(KEPT_GRAMMARS)(self._compile_calls)

    def exactly(self, markup: str) -> LLMatcher:
        rules = Rules(self._control_tokens)
        return self._kept(rules.lark(rules.markup(markup)))

    def answer(self, constraint: Constraint) -> LLMatcher:
        is_schema = constraint.kind == "json_schema"
        if not isinstance(constraint.source, dict if is_schema else str):
            raise RequestError(f"{constraint.field} must be {'a JSON schema' if is_schema else 'text'}.")
        if isinstance(constraint.source, str):
            text = constraint.source
            problem = grammar_problem(text)
        else:
            text = as_json(constraint.source, constraint.field)
            problem = schema_problem(constraint.source, text)
        if problem:
            raise _refusal(constraint.field, problem)
        return self._kept_answers(text, is_schema, constraint.strict, constraint.field)

    def calls(self, answer_format: AnswerFormat) -> LLMatcher:
        """The grammar that `CallSyntax.grammar` describes, for the tools that may be called."""
        described = tuple((tool.name, json.dumps(tool.parameters), tool.strict) for tool in answer_format.tools)
        syntax = answer_format.dialect.calls
        return self._kept_calls(syntax, described, answer_format.demanded, answer_format.parallel_calls)

    def _built_vocabulary(self, as_text: frozenset[int]) -> LLTokenizer:
        """The control tokens in `as_text` stand for their text, like any plain token."""
        with self._vocabulary_lock:
            if as_text not in self._vocabularies:
                tokenizer = self._tokenizer
                ends = sorted(tokenizer.end_tokens)
                if not ends:
                    raise RequestError("This model has no end token, so its answers cannot be constrained.")
                ids = range(len(tokenizer))
                special = sorted({*filter(tokenizer.is_control, ids)} - as_text | {*ends})
                described = _Vocabulary(list(map(tokenizer.piece, ids)), special, ends[0], partial(spell, tokenizer))
                self._vocabularies[as_text] = LLTokenizer(TokenizerWrapper(described), eos_token=ends)
            return self._vocabularies[as_text]

    def _compile(self, grammar: str, as_text: frozenset[int] = frozenset()) -> LLMatcher:
        """Its first mask is computed too, which finds what fails only then."""
        matcher = LLMatcher(self._built_vocabulary(as_text), grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        return matcher

    def _compile_answer(self, text: str, is_schema: bool, strict: bool, field: str) -> LLMatcher:
        dropped = set[str]()
        try:
            if is_schema:
                schema, dropped = enforceable(json.loads(text), strict=strict)
                schema["x-guidance"] = ANSWER_OPTIONS | {"lenient": not strict}
                matcher = self._compile(f"{HEADER}\nstart: %json {json.dumps(schema)}")
            else:
                matcher = self._compile(grammar_from("grammar", text))
        except ValueError as error:
            raise _refusal(field, str(error)) from None
        if matcher.is_error():
            raise _refusal(field, matcher.get_error())
        _log_dropped(field, dropped.union(matcher.get_grammar_warnings()))
        return matcher

    def _compile_calls(
        self, syntax: CallSyntax, described: tuple[tuple[str, str, bool], ...], demanded: bool, parallel: bool
    ) -> LLMatcher:
        # The grammar enters a call's arguments again from their text, so it must take their markers in any spelling.
        markers = syntax.arguments.markers
        controls = {
            text: token for text, token in self._control_tokens.items() if not any(text in each for each in markers)
        }
        as_text = frozenset(self._control_tokens.values()).difference(controls.values())

        def compiled(tools: list[Tool]) -> LLMatcher:
            rules = Rules(controls, syntax.arguments.quote)
            grammar = syntax.grammar(rules, tools, demanded=demanded, parallel=parallel)
            return self._compile(LONE_SURROGATE.sub("\ufffd", grammar), as_text)

        def without_faults(tools: list[Tool]) -> list[Tool]:
            """Finds the tools that do not compile by halving, since there may be a thousand."""
            problem = compiled(tools).get_error()
            if not problem:
                return tools
            if len(tools) == 1:
                return [_freed(tools[0], problem)]
            middle = len(tools) // 2
            return without_faults(tools[:middle]) + without_faults(tools[middle:])

        tools = _enforceable_tools(described, bounded=demanded)
        matcher = compiled(tools)
        if matcher.is_error():
            tools = without_faults(tools)
            matcher = compiled(tools)
        if matcher.is_error():  # They are too large together.
            matcher = compiled([_freed(tool, matcher.get_error()) for tool in tools])
        if matcher.is_error():
            raise _refusal("tools", matcher.get_error())
        return matcher


def _enforceable_tools(described: tuple[tuple[str, str, bool], ...], *, bounded: bool) -> list[Tool]:
    tools = []
    dropped = set[str]()
    characters = 0
    for name, text, strict in described:
        tool = Tool(name, "", json.loads(text), strict)
        characters += len(text)
        problem = schema_problem(tool.parameters, text)
        if characters > MAX_TOOLS_CHARACTERS:
            problem = f"the tools' schemas have over {MAX_TOOLS_CHARACTERS:,} characters in all"
        if problem:
            tools.append(_freed(tool, problem))
            continue
        parameters, keywords = enforceable(tool.parameters, strict=strict, bounded=bounded)
        if tool.parameters.get("properties") == {} and not tool.properties:
            parameters.setdefault("additionalProperties", False)
        dropped.update(f"{keyword} of {name}" for keyword in keywords)
        tools.append(Tool(name, "", parameters, strict))
    _log_dropped("the tools' schemas", dropped)
    return tools


def _freed(tool: Tool, problem: str) -> Tool:
    """A tool whose schema cannot be enforced takes any arguments, unless it is strict."""
    if tool.strict:
        raise _refusal(f"The strict tool {tool.name}'s schema", problem)
    log.warning("The schema of the tool %s is not enforced: %s.", tool.name, _one_line(problem))
    return Tool(tool.name, "", {})
