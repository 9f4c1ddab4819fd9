"""Rewrites a schema into the one that is enforced: objects are closed, and what cannot be enforced is left out."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import LLMatcher

from outcrop.chat import schemas
from outcrop.chat.conversation import Json
from outcrop.chat.syntax.rules import NUMBER_KEYWORDS, STRING_KEYWORDS

Schema = dict[str, Any]

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
UNENFORCEABLE = frozenset(
    {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "propertyNames"}
    | {"not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"}
)
# These would cut a value short or pad it out, and its call would still look whole: a maximum makes 900 into 90.
BOUNDS = frozenset({"minItems", "maxItems", *STRING_KEYWORDS, *NUMBER_KEYWORDS})


def _values(schema: Schema) -> Iterator[object]:
    """The schemas of the values inside a value."""
    for name in ("properties", "patternProperties"):
        yield from schemas.keyword(schema, name, dict).values()
    for name in ("items", "prefixItems", "additionalItems", "additionalProperties"):
        yield from schemas.keyword(schema, name, list) or [schema.get(name)]


def _branches(schema: Schema) -> Iterator[object]:
    for name in ("allOf", "anyOf", "oneOf"):
        yield from schemas.keyword(schema, name, list)


def _definitions(schema: Schema) -> Iterator[object]:
    for name in schemas.DEFINITIONS:
        yield from schemas.keyword(schema, name, dict).values()


def _reach(start: object, neighbours: Callable[[Schema], Iterator[object]]) -> list[Schema]:
    """Each schema that can be reached from `start`, once."""
    found: dict[int, Schema] = {}
    queue = [start]
    for node in queue:
        if isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            queue.extend(neighbours(node))
    return list(found.values())


def _everything(root: Schema) -> list[Schema]:
    return _reach(root, lambda node: iter([*_values(node), *_branches(node), *_definitions(node)]))


def _close_objects(root: Schema) -> None:
    """An object that lists properties and is silent on others gets no others.

    Where several schemas describe one object together, only the outermost is closed, with the properties of all.
    """

    def direct_parts(node: Schema) -> Iterator[object]:
        yield from _branches(node)
        if isinstance(node.get("$ref"), str):
            yield schemas.resolve(node["$ref"], root)

    def combines(node: Schema) -> bool:
        sources = sum(name in node for name in ("properties", "required", "$ref", "anyOf", "oneOf"))
        has_parts = any(name in node for name in schemas.COMBINATORS)
        return has_parts and sources + len(schemas.keyword(node, "allOf", list)) > 1

    nodes = _everything(root)
    combining = {"allOf": [part for node in nodes if combines(node) for part in direct_parts(node)]}
    partial = {id(part) for part in _reach(combining, direct_parts)[1:]}
    for node in nodes:
        if id(node) in partial:
            continue
        has_partial = any(id(part) in partial for part in direct_parts(node))
        if schemas.is_plain_reference(node) and node["$ref"] == "#":
            continue
        parts = _reach(node, direct_parts) if has_partial else [node]
        lists = any(schemas.keyword(part, "properties", dict) for part in parts)
        if lists and not any(part.keys() & {"additionalProperties", "patternProperties"} for part in parts):
            names: Schema = {key: {} for part in parts for key in schemas.properties(part)}
            node["properties"] = names | schemas.keyword(node, "properties", dict)
            node["additionalProperties"] = False


def _compiles(pattern: object) -> bool:
    schema = json.dumps({"type": "string", "pattern": pattern}, ensure_ascii=False).encode(errors="replace").decode()
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


def enforceable(schema: Json, *, strict: bool, bounded: bool = True) -> tuple[Schema, set[str]]:
    """A copy, and the keywords that it lacks. A `strict` schema loses only unknown formats, and may be refused."""
    root: Schema = json.loads(json.dumps(schema))
    dropped = set[str]()
    for node in _everything(root):
        others = node.pop("unevaluatedProperties", False)  # Objects are closed anyway.
        if others is not False:
            node.setdefault("additionalProperties", others)
        if "format" in node and node["format"] not in FORMATS:
            dropped.add(f"format {node.pop('format')!r:.40}")
        if strict:
            continue
        for name in node.keys() & UNENFORCEABLE:
            dropped.add(name)
            del node[name]
        if "pattern" in node and not _compiles(node["pattern"]):
            dropped.add(f"pattern {node.pop('pattern')!r:.40}")
        if not bounded:
            for name in node.keys() & BOUNDS:
                del node[name]
    _close_objects(root)
    return root, dropped
