"""What a JSON schema says about a value. Schemas are not validated, so a keyword of the wrong type counts as absent."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any
from urllib.parse import unquote

from outcrop.chat.conversation import Json

MAX_EXPANSIONS = 256  # One value's unions and references are followed this many times. References can form cycles.
TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
DEFINITIONS = ("$defs", "definitions")
COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "$comment", "$schema", *DEFINITIONS})


def type_of(value: object) -> str:
    return TYPES.get(type(value), "null")


def keyword(schema: Json, name: str, kind: type) -> Any:
    """The keyword's value, or an empty one of its kind."""
    value = schema.get(name)
    return value if isinstance(value, kind) else kind()


def choices(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(keyword(schema, "enum", list))


def required(schema: Json) -> list[str]:
    return list(dict.fromkeys(key for key in keyword(schema, "required", list) if isinstance(key, str)))


def properties(schema: Json) -> dict[str, Any]:
    """The schema of each key that it names, also if only as required."""
    listed = dict(keyword(schema, "properties", dict))
    return listed | {key: {} for key in required(schema) if key not in listed}


def takes_others(schema: Json) -> bool:
    """An object that lists properties and is silent on others gets no others."""
    if "patternProperties" in schema:
        return True
    others = schema.get("additionalProperties", schema.get("unevaluatedProperties"))
    return not keyword(schema, "properties", dict) if others is None else others is not False


def is_plain_reference(schema: Json) -> bool:
    return isinstance(schema.get("$ref"), str) and schema.keys() - ANNOTATIONS == {"$ref"}


def resolve(reference: str, root: Json) -> object:
    """None if it points nowhere in this schema."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    target: object = root
    for escaped in reference.split("/")[1:]:
        step = unquote(escaped).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and step.isdecimal():
            target = dict(enumerate(target)).get(int(step[:9]))
        else:
            target = target.get(step) if isinstance(target, Mapping) else None
    return target


def merged(outer: Json, inner: Json) -> Json:
    """Both schemas at once, roughly: their keys add up, and otherwise the outer one's keywords win."""
    both = {**inner, **outer}
    if "properties" in outer and "properties" in inner:
        both["properties"] = keyword(outer, "properties", dict) | keyword(inner, "properties", dict)
    if "required" in outer and "required" in inner:
        both["required"] = required(outer) + required(inner)
    return both


def variants(schema: object, root: Json) -> list[Json]:
    """The schemas of which a value fits one. None has unions or references, and each has at most one `type`."""
    budget = iter(range(MAX_EXPANSIONS))

    def expand(node: object) -> list[Json]:
        if not isinstance(node, Mapping) or next(budget, None) is None:
            return [{}]
        found: list[Json] = [{key: value for key, value in node.items() if key not in COMBINATORS}]
        for options in _unions(node, root):
            inner = [variant for option in options for variant in expand(option)]
            found = list(islice((merged(a, b) for a in found for b in inner), MAX_EXPANSIONS))
        return found

    return [typed for variant in expand(schema) for typed in _by_type(variant)]


def _unions(schema: Json, root: Json) -> Iterator[list[object]]:
    """Lists of schemas. A value must fit one schema of each list."""
    if isinstance(schema.get("$ref"), str):
        yield [resolve(schema["$ref"], root)]
    for part in keyword(schema, "allOf", list):
        yield [part]
    for name in ("anyOf", "oneOf"):
        if keyword(schema, name, list):
            yield schema[name]


def _by_type(variant: Json) -> list[Json]:
    rest = {key: value for key, value in variant.items() if key != "type"}
    kinds = keyword(variant, "type", list) or [variant.get("type")]
    known = [kind for kind in (*dict.fromkeys(TYPES.values()), "integer", "null") if kind in kinds]
    if not known and "properties" in variant:
        known = ["object"]
    if not known and "items" in variant:
        known = ["array"]
    if "null" not in known and known and variant.get("nullable") is True:  # This is OpenAPI's way to say it.
        known.append("null")
    return [{**rest, "type": kind} for kind in known] or [rest]


def types(options: list[Json]) -> set[str]:
    """The JSON types that a value of one of these variants may have. Integers count as numbers."""
    found = set[str]()
    for variant in options:
        if choices(variant):
            found.update(map(type_of, choices(variant)))
        elif "type" in variant:
            found.add("number" if variant["type"] == "integer" else variant["type"])
        else:
            found.update(TYPES.values(), ["null"])
    return found
