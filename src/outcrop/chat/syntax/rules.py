"""Writes a grammar in llguidance's Lark, with rules for JSON values whose keys may come in any order.

llguidance's own `%json` fixes the order of keys, so it is used only for strict tools and for single values.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise

from outcrop.chat import schemas
from outcrop.chat.conversation import Json
from outcrop.chat.syntax import markup
from outcrop.chat.tokenizer import any_of
from outcrop.chat.tools import Tool

MAX_TRACKED_KEYS = 64  # A rule's parameter has this many bits. Further keys may be repeated or left out.
MAX_RULES = 100_000  # Unions can multiply a schema's size. Past this many rules, further values are left free.
# White space has a bound, since a model that is denied what it wants could otherwise write spaces for ever.
SPACE = r"[ \t\r\n]{1,256}"
JSON_OPTIONS = {
    "whitespace_pattern": SPACE,
    "json_allow_general_unicode_escapes": True,
}
# Without `no_forcing`, llguidance allows only the tokenizer's own spelling of a fixed text.
HEADER = '%llguidance {"no_forcing": true}'
COMMON = rf"""
WS: /{SPACE}/
REST: /(?s:.+)/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
INTEGER: /-?(0|[1-9][0-9]*)(\.0+)?/
any: string | NUMBER | "true" | "false" | "null" | any_array | any_object
any_array: "[" WS? (any WS? ("," WS? any WS?)*)? "]"
any_member: KEY WS? ":" WS? any WS?
any_object: "{{" WS? (any_member ("," WS? any_member)*)? "}}"
"""
JSON_STRINGS = r"""
KEY: /"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/
string: KEY
"""
ANY_TEXT = "/(?s:.*)/"
ANY_KEY = r'[^<>"\n]+'
BARE_KEY = r"[^\s:,{}\[\]<]([^\n:,{}\[\]<]*[^\s:,{}\[\]<])?"
SCALARS = {
    "string": "string",
    "number": "NUMBER",
    "integer": "INTEGER",
    "boolean": '("true" | "false")',
    "null": '"null"',
}
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _spellings(value: object) -> str:
    """A JSON value with and without escapes for what is not ASCII."""
    texts = dict.fromkeys([json.dumps(value, ensure_ascii=False), json.dumps(value)])
    return f"({' | '.join(map(literal, texts))})"


def _bare(value: object, quote: str) -> str:
    """A value with bare keys, and strings between quotes that need no escapes."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_bare(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def raw_text(variant: Json, ending: str) -> str:
    """Part of a terminal: text of the schema's length and pattern, in which the Lark `ending` does not occur."""
    from llguidance import regex_to_lark  # This module is loaded for every model, and llguidance is slow to load.

    length = f"{{{variant.get('minLength', 0)},{variant.get('maxLength', '')}}}"
    conditions = [f"/(?s:.{length})/", f"~({ANY_TEXT} {ending} {ANY_TEXT})"]
    pattern = str(variant.get("pattern", ""))
    if pattern:
        start = "" if pattern.startswith("^") else "(?s:.*)"
        end = "" if pattern.endswith("$") else "(?s:.*)"
        core = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
        conditions.append(f"/{start}(?:{core}){end}/")
    return f"({' & '.join(conditions)})"


def tracked_keys(variant: Json) -> dict[str, int]:
    """The bit that records each of an object's keys as written. Required keys have the lowest."""
    keys = dict.fromkeys([*schemas.required(variant), *schemas.properties(variant)])
    return {key: bit for bit, key in enumerate(keys) if bit < MAX_TRACKED_KEYS}


class Rules:
    """Owns the rules of one grammar while one thread writes it. A method returns Lark that refers to them."""

    def __init__(self, control_tokens: Mapping[str, int], quote: str = "") -> None:
        """With a `quote`, values are not JSON: that stands around raw strings, and keys are bare."""
        self._quote = quote
        self._control_tokens = control_tokens
        self._find_control = any_of(control_tokens)
        self._lines: list[str] = []
        self._count = 0
        self._value_rules: dict[tuple[int, object], str] = {}
        self._unwritten: list[tuple[str, object, Json]] = []  # Each is a rule's name, its schema and that one's root.

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, body: str) -> str:
        name = self.name()
        self.define(name, body)
        return name

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer never backtracks, so parts whose border is unclear must be joined in one."""
        name = self.name().upper()
        self.define(name, body)
        return name

    def lark(self, start: str) -> str:
        while self._unwritten:
            name, schema, root = self._unwritten.pop()
            options = [self.variant(variant, root) for variant in schemas.variants(schema, root)]
            self.define(name, " | ".join(dict.fromkeys(options)))
        strings = self._bare_strings() if self._quote else JSON_STRINGS
        return "\n".join([HEADER, f"start: {start}", COMMON, strings, *self._lines])

    def _bare_strings(self) -> str:
        quote = literal(self._quote)
        return f"KEY: /{BARE_KEY}/ | {quote} /[^<\\n]*/ {quote}\nstring: {self._quoted({})}"

    def _bare_key(self, key: str) -> str:
        """The template writes it bare, but the model often quotes one that is not a plain word."""
        quotes = ("",) if key.isidentifier() else ("", self._quote, '"', "'")
        return f"({' | '.join(literal(quote + key + quote) for quote in quotes)})"

    def _quoted(self, variant: Json) -> str:
        quote = literal(self._quote)
        text = raw_text(variant, quote)
        return self.terminal(f"{quote} {text} {quote}")

    def markup(self, *alternatives: str, name: str | None = "") -> str:
        """Any of these pieces of markup, with their control tokens as such, and with `name` filled in. None is any."""
        return f"({' | '.join(self._spaced(markup.words(each), name) for each in alternatives)})"

    def _spaced(self, words: Sequence[str], name: str | None) -> str:
        """A word that could be the rest of a name needs a space before it."""
        terms = [self._word(word, name) for word in words[:1]]
        for previous, word in pairwise(words):
            runs_on = previous.endswith(markup.NAME) and word[0].isalnum()
            terms += ["WS" if runs_on else "WS?", self._word(word, name)]
        return " ".join(terms)

    def _word(self, word: str, name: str | None) -> str:
        if name is None and markup.NAME in word:
            before, after = word.split(markup.NAME)
            return self.terminal(f"{literal(before)} /{ANY_KEY}/ {literal(after)}")
        terms = []
        for part in filter(None, self._find_control.split(word)):
            if part in self._control_tokens:
                terms.append(f"<[{self._control_tokens[part]}]>")
            else:
                texts = [literal(text.replace(markup.NAME, name or "")) for text in part.split(markup.ID)]
                terms.append(" /[a-zA-Z0-9]{9}/ ".join(texts))
        return " ".join(terms)

    def exact(self, schema: Json, tool: Tool) -> str:
        """A part of a strict tool's schema, with every keyword enforced and the keys in their order."""
        definitions = {key: tool.parameters[key] for key in schemas.DEFINITIONS if key in tool.parameters}
        return self.add("%json " + json.dumps({**definitions, **schema, "x-guidance": JSON_OPTIONS}))

    def value(self, schema: object, root: Json) -> str:
        """A JSON value. Its rule is written later, so that deep and cyclic schemas need no recursion."""
        if not schema or not isinstance(schema, dict) or self._count > MAX_RULES:
            return "any"
        key = (id(root), schema["$ref"] if schemas.is_plain_reference(schema) else id(schema))
        if key not in self._value_rules:
            self._value_rules[key] = self.name()
            self._unwritten.append((self._value_rules[key], schema, root))
        return self._value_rules[key]

    def variant(self, variant: Json, root: Json) -> str:
        """A JSON value that fits one of `schemas.variants`."""
        choices = schemas.choices(variant)
        if choices and self._quote:
            return self.add(" | ".join(self._word(_bare(choice, self._quote), "") for choice in choices))
        if choices and not any(isinstance(choice, dict | list) for choice in choices):
            return self.terminal(" | ".join(map(_spellings, choices)))
        if choices:
            return self._by_llguidance({"enum": choices})
        kind = variant.get("type")
        if kind == "object":
            return self._object(variant, root)
        if kind == "array":
            return self._array(variant, root)
        if kind not in SCALARS:
            return "any"
        bounds = {keyword: variant[keyword] for keyword in STRING_KEYWORDS + NUMBER_KEYWORDS if keyword in variant}
        if bounds and kind == "string" and self._quote:
            return self._quoted(bounds)
        return self._by_llguidance({"type": kind, **bounds}) if bounds else SCALARS[kind]

    def _by_llguidance(self, schema: Json) -> str:
        return self.add("%json " + json.dumps({**schema, "x-guidance": JSON_OPTIONS | {"lenient": True}}))

    def _array(self, variant: Json, root: Json) -> str:
        items = variant.get("items")
        leading = items if isinstance(items, list) else schemas.keyword(variant, "prefixItems", list)
        options = [self.value(schema, root) for schema in leading]  # Each kind is allowed in any place.
        if not leading or isinstance(items, dict):
            options.append(self.value(items, root))
        item = f"({' | '.join(options)}) WS?"
        least = schemas.keyword(variant, "minItems", int)
        most = variant.get("maxItems")
        if most == 0:
            return '("[" WS? "]")'
        repeats = f"{{{max(least - 1, 0)},{most - 1 if isinstance(most, int) else ''}}}"
        return f'("[" WS? ({item} ("," WS? {item}){repeats}){"" if least else "?"} "]")'

    def _object(self, variant: Json, root: Json) -> str:
        def member(key: str, schema: object) -> str:
            return f'{key} WS? ":" WS? {self.value(schema, root)} WS?'

        spelled = self._bare_key if self._quote else _spellings
        members = {key: member(spelled(key), schema) for key, schema in schemas.properties(variant).items()}
        other = member("KEY", variant.get("additionalProperties")) if schemas.takes_others(variant) else None
        if not members:
            return f'("{{" WS? ({other} ("," WS? {other})*)? "}}")' if other else '("{" WS? "}")'
        listed = self.name()
        rest = self.name()
        self.define(f"{listed}::_ ", " | ".join(self.any_order(variant, members, other, rest)))
        can_run_out = not other and len(members) <= MAX_TRACKED_KEYS  # A comma would then lead nowhere.
        if_any_left = f"%if not(is_ones([0:{len(members)}]))" if can_run_out else ""
        self.define(f"{rest}::_ ", f'"," WS? {listed}::_ {if_any_left} | "}}" {self.if_complete(variant)}')
        empty = "" if schemas.required(variant) else ' | "}"'
        return f'("{{" WS? ({listed}::0x0{empty}))'

    def any_order(self, variant: Json, members: Mapping[str, str], other: str | None, rest: str) -> Sequence[str]:
        """The alternatives of a rule that takes a member which is not yet written, and goes on with `rest`."""
        bits = tracked_keys(variant)
        options = []
        for key, member in members.items():
            if key in bits:
                options.append(f"{member} {rest}::set_bit({bits[key]}) %if bit_clear({bits[key]})")
            else:
                options.append(f"{member} {rest}::_")
        if other:
            options.append(f"{other} {rest}::_")
        return options

    def if_complete(self, variant: Json) -> str:
        """The condition, in such a rule, that every required member is written."""
        count = min(len(schemas.required(variant)), MAX_TRACKED_KEYS)
        return f"%if is_ones([0:{count}])" if count else ""
