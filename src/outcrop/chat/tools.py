"""A request's tools, checked, and what their schemas say about each argument."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from outcrop.chat.conversation import Json
from outcrop.errors import RequestError

WORD = re.compile(r"[\w.:/-]{1,256}")  # a name that every format can hold
MAX_TOOLS, MAX_VARIANTS = 1024, 256
TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def type_of(value: object) -> str:
    return TYPES.get(type(value), "null")


def _typed(schema: Json, key: str, kind: type) -> Any:
    """Schemas are not validated, so a keyword of the wrong type counts as absent."""
    return value if isinstance(value := schema.get(key), kind) else kind()


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    strict: bool = False
    deferred: bool = False

    @property
    def shown(self) -> Json:
        """Only what the model needs, in one order, so that clients' other fields cannot change the prompt."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @cached_property
    def properties(self) -> dict[str, Any]:
        return dict(_typed(self.parameters, "properties", dict))

    @cached_property
    def required(self) -> list[Any]:
        return list(_typed(self.parameters, "required", list))

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        """For each argument, the value that leaving it out stands for, or `...`."""
        return {
            key: schema.get("default", ...) if isinstance(schema, dict) and key not in self.required else ...
            for key, schema in self.properties.items()
        }

    def variants(self, key: str) -> list[Json]:
        """The schemas of which an argument fits one, without unions or references. Each has at most one `type`."""
        budget = iter(range(MAX_VARIANTS))  # references can form cycles

        def expand(schema: object) -> Iterator[Json]:
            if not isinstance(schema, dict) or next(budget, None) is None:
                yield {}
                return
            rest = {k: v for k, v in schema.items() if k not in ("$ref", "anyOf", "oneOf", "allOf")}
            if reference := _typed(schema, "$ref", str):
                target: Any = self.parameters
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, Mapping) else None
                options = [target]
            elif kinds := _typed(rest, "type", list):
                options = [{"type": kind} for kind in kinds]
                del rest["type"]
            else:
                options = [*_typed(schema, "anyOf", list), *_typed(schema, "oneOf", list)]
                options = options or _typed(schema, "allOf", list)[:1]
            if not options:
                yield rest
            for option in options:
                yield from ({**variant, **rest} for variant in expand(option))

        return list(islice(expand(self.properties.get(key)), MAX_VARIANTS))

    def types(self, key: str) -> set[str]:
        """The JSON types that an argument may have. Integers count as numbers."""
        found = set[str]()
        for variant in self.variants(key):
            if values := choices(variant):
                found.update(map(type_of, values))
            elif kind := _typed(variant, "type", str):
                found.add("number" if kind == "integer" else kind)
            else:
                found.update(TYPES.values(), ["null"])
        return found

    def tidy(self, arguments: Json) -> Json:
        """A past call's arguments in the schema's order and without defaults, however the client rewrote them."""
        tidied = {}
        for key, default in self._defaults.items():
            if key in arguments and (type(value := arguments[key]) is not type(default) or value != default):
                tidied[key] = value
        for key in sorted(arguments.keys() - self._defaults.keys(), key=str):
            tidied[key] = arguments[key]
        return tidied


def choices(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(_typed(schema, "enum", list))


def as_json(value: object, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{field} must be plain JSON ({error}).") from None


def read_tools(given: Sequence[Json]) -> dict[str, Tool]:
    if not isinstance(given, list | tuple) or len(given) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS:,} tools.")
    tools: dict[str, Tool] = {}
    for place, entry in enumerate(given):
        function = entry.get("function") if isinstance(entry, Mapping) else None
        if not isinstance(function, Mapping):
            raise RequestError(f'tools[{place}] must be like {{"type": "function", "function": {{"name": ...}}}}.')
        name, description = function.get("name"), function.get("description") or ""
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(name, str) or not WORD.fullmatch(name) or name in tools:
            raise RequestError(f"tools[{place}] needs a name of its own, of up to 256 letters, digits and _-.:/ signs.")
        if not isinstance(description, str) or not isinstance(parameters, Mapping):
            raise RequestError(f"The tool {name} needs text as its description, and a JSON schema as its parameters.")
        as_json(parameters, f"The schema of the tool {name}")
        tools[name] = Tool(
            name, description, parameters, bool(function.get("strict")), bool(entry.get("defer_loading"))
        )
    return tools
