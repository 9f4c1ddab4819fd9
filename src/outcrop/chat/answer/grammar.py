"""Compiles schemas, grammars and the tools' calls with llguidance. A caller's thread does this, never the engine's."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from, regex_to_lark

from outcrop.chat.conversation import Constraint, Json
from outcrop.chat.formats import ARGUMENTS_END, ID, KEY, NAME, VALUE_END, Format
from outcrop.chat.tokenizer import Tokenizer, any_of
from outcrop.chat.tools import Tool, as_json, choices
from outcrop.errors import RequestError

MAX_GRAMMAR = 1 << 20  # characters
MAX_DEPTH = 1000  # llguidance follows references by recursion, and a deep enough chain overflows the stack
KEPT = 16  # compiled grammars
LIMITS = LLParserLimits(verbose_errors=False)  # verbose errors quote the answer
# JSON is on one line, since a model that is offered free white space can write it for ever. Arguments are spaced as
# templates replay them.
ANSWER = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
ARGUMENTS = ANSWER
PLAIN = {"type", "properties", "required", "description", "title", "$schema", "$defs"}  # takes no other arguments
ANY = "/(?s:.*)/"
XML = f"""
text[lazy]: {ANY} {json.dumps(VALUE_END)}
UNCLOSED: ~({ANY} {json.dumps(VALUE_END.strip())} {ANY})
other: {json.dumps(KEY)} /[^<>\\n]+/ ">\\n" text
"""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _depth(source: Json | str) -> int:
    """No chain of references is deeper: it passes each only once. In a grammar, any rule, bracket or repeat may add."""
    if isinstance(source, str):
        return len(re.findall(r"::=|[:(\[{?*+]", source))
    deepest, level, depth = dict[str, int](), list[object]([source]), 0
    while level:
        depth += 1
        deepest |= {str(node["$ref"]): depth for node in level if isinstance(node, dict) and "$ref" in node}
        parents = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list | tuple)
        )
        level = [child for children in parents for child in children]
    return sum(deepest.values())


def _too_large(source: Json | str, text: str) -> str:
    if len(text) > MAX_GRAMMAR:
        return f"it has {len(text):,} characters, over the limit of {MAX_GRAMMAR:,}"
    return f"its rules or references could nest over {MAX_DEPTH:,} levels deep" * (_depth(source) > MAX_DEPTH)


def _json(schema: Json, tool: Tool) -> str:
    loose = {} if tool.strict else {"lenient": True, "coerce_one_of": True}
    shared = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
    return "%json " + json.dumps({**shared, **schema, "x-guidance": ARGUMENTS | loose})


def _bounded(schema: Json) -> str:
    """A raw string's length and pattern, which matches anywhere unless it is anchored."""
    bounds = f"UNCLOSED & /(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if not (pattern := str(schema.get("pattern", ""))):
        return bounds
    start, end = ("" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$"))
    return f"{bounds} & /{start}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){end}/"


def _xml(tool: Tool, rule: str) -> list[str]:
    """Arguments in any order, each at most once: the rule's parameter has a bit for each that has been written."""
    lines, options, end = list[str](), list[str](), _literal("\n" + VALUE_END)
    for bit, key in enumerate(tool.properties):
        values = []
        for variant in tool.variants(key):
            if listed := choices(variant):
                values += [f"{_literal(v if isinstance(v, str) else as_json(v, key))} {end}" for v in listed]
            elif variant.get("type", "string") != "string":
                values.append(f"{_json(variant, tool)} {end}")
            elif tool.strict and variant.keys() & {"pattern", "minLength", "maxLength"}:
                values.append(terminal := f"{rule.upper()}_{len(lines)}")
                lines.append(f"{terminal}: ({_bounded(variant)}) {end}")
            else:
                values = ["text"]  # which covers every other variant
                break
        lines.append(f"{rule}_{bit}: {_literal(f'{KEY}{key}>' + chr(10))} ({' | '.join(values)})")
        options.append(f"{rule}_{bit} {rule}_rest::set_bit({bit}) %if bit_clear({bit})")
    if tool.parameters.get("additionalProperties", "properties" not in tool.parameters):
        options.append(f"other {rule}_rest::_")
    complete = "true"
    for bit, key in enumerate(tool.properties):
        complete = f"and(bit_set({bit}), {complete})" if key in tool.required else complete
    if not tool.properties:
        return [f"{rule}: {'other* ' * len(options)}{_literal(ARGUMENTS_END)}"]
    options.append(f"{_literal(ARGUMENTS_END)} %if {complete}")
    return [f"{rule}: {rule}_rest::0x0", f"{rule}_rest::_ : {' | '.join(options)}", *lines]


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


class Grammars:
    """The matchers that it gives are shared: use a copy."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._find_control = tokenizer, any_of(tokenizer.controls)
        self._lock, self._built = threading.Lock(), list[LLTokenizer]()
        self._compile = lru_cache(KEPT)(self._compile_anew)
        self._calls = lru_cache(KEPT)(self._calls_anew)

    def spell(self, data: bytes) -> list[int]:
        """Byte by byte where the tokenizer would normalise the text."""
        spell = self._tokenizer.spell
        return spell(data) or [token for byte in data for token in spell(bytes([byte]))]

    def _vocabulary(self) -> LLTokenizer:
        with self._lock:
            if not self._built:
                ours, ids = self._tokenizer, range(len(self._tokenizer))
                if not (ends := sorted(ours.end_tokens)):
                    raise RequestError("This model has no end token, so its answers cannot be constrained.")
                special = [i for i in ids if ours.is_control(i) or i in ends]
                described = _Vocabulary(list(map(ours.piece, ids)), special, ends[0], self.spell)
                self._built.append(LLTokenizer(TokenizerWrapper(described), eos_token=ends))
            return self._built[0]

    def _compile_anew(self, grammar: str) -> LLMatcher:
        """With its first mask computed once, which also finds what fails only then."""
        matcher = LLMatcher(self._vocabulary(), grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        return matcher

    def _markup(self, *patterns: str, name: str = "") -> str:
        """Any of these texts in Lark, with their control tokens as such."""

        def terms(pattern: str) -> str:
            parts = self._find_control.split(pattern.replace(NAME, name))
            plain = (" /[a-zA-Z0-9]{9}/ ".join(map(_literal, part.split(ID))) for part in parts)
            tokens = (
                f"<[{self._tokenizer.special[p]}]>" if i % 2 else t
                for i, (p, t) in enumerate(zip(parts, plain, strict=True))
            )
            return " ".join(tokens)

        return f"({' | '.join(map(terms, patterns))})"

    def exactly(self, text: str) -> LLMatcher:
        return self._compile(f"start: {self._markup(text)}")

    def answer(self, constraint: Constraint) -> LLMatcher:
        source, field = constraint.source, constraint.field
        if not isinstance(source, dict if constraint.kind == "json_schema" else str):
            raise RequestError(f"{field} must be {'a JSON schema' if constraint.kind == 'json_schema' else 'text'}.")
        text = source if isinstance(source, str) else as_json({**source, "x-guidance": ANSWER}, field)
        if problem := _too_large(source, text):
            raise _refusal(field, problem)
        try:
            matcher = self._compile(grammar_from(constraint.kind, text))
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise _refusal(field, problem)
        return matcher

    def calls(self, form: Format, tools: Sequence[Tool], *, parallel: bool, opened: bool) -> LLMatcher:
        """A turn's calls and its end; if `opened`, from after the opener."""
        return self._calls(form, json.dumps([(t.name, t.parameters, t.strict) for t in tools]), parallel, opened)

    def _calls_anew(self, form: Format, described: str, parallel: bool, opened: bool) -> LLMatcher:
        def compiled(tools: list[Tool]) -> LLMatcher:
            more = f"({self._markup(form.between)} call)*" if parallel and form.between else ""
            lead = self._markup(form.openers[0] * (not opened) + form.before)
            options = [f"{self._markup(*form.heads, name=tool.name)} tool{n}" for n, tool in enumerate(tools)]
            lines = [f"start: {lead} call {more} {self._markup(form.after)}", XML * form.xml]
            lines.append(f"call: ({' | '.join(options)}) {self._markup(*form.tails)}")
            for n, tool in enumerate(tools):
                plain = tool.parameters.keys() <= PLAIN and "properties" in tool.parameters
                closed = {"additionalProperties": False} if plain else {}
                schema = {**closed, **tool.parameters, "type": "object"}
                lines += _xml(tool, f"tool{n}") if form.xml else [f"tool{n}: {_json(schema, tool)}"]
            return self._compile_anew(re.sub("[\ud800-\udfff]", "\ufffd", "\n".join(lines)))

        def loosened(tool: Tool, problem: str) -> Tool:
            if problem and tool.strict:
                raise _refusal(f"The strict tool {tool.name}'s schema", problem)
            return Tool(tool.name, "", {}) if problem else tool

        tools = [Tool(name, "", parameters, strict) for name, parameters, strict in json.loads(described)]
        tools = [loosened(tool, _too_large(tool.parameters, json.dumps(tool.parameters))) for tool in tools]
        if (matcher := compiled(tools)).is_error():
            matcher = compiled(tools := [loosened(tool, compiled([tool]).get_error()) for tool in tools])
        if problem := matcher.get_error():  # too large together
            matcher = compiled([loosened(tool, problem) for tool in tools])
        if matcher.is_error():
            raise _refusal("tools", matcher.get_error())
        return matcher


def _refusal(field: str, problem: str) -> RequestError:
    return RequestError(f"{field} cannot be enforced: {' '.join(problem.split())[:300]}. Correct or simplify it.")
