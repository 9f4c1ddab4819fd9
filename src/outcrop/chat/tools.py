"""A request's tools, checked, and what their schemas say about each argument."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from outcrop.chat import schemas
from outcrop.chat.conversation import Json
from outcrop.chat.syntax.markup import MAX_NAME, NAME_CHARACTER
from outcrop.errors import RequestError

VALID_NAME = re.compile(f"{NAME_CHARACTER}{{1,{MAX_NAME}}}")
MAX_TOOLS = 1024
NO_DEFAULT = object()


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
    def shapes(self) -> list[Json]:
        """The objects of which the arguments are one. A tool whose list of properties is empty takes no arguments."""
        shapes: list[Json] = []
        for variant in schemas.variants(self.parameters, self.parameters):
            closed = {"additionalProperties": False} if variant.get("properties") == {} else {}
            shapes.append({**closed, **variant, "type": "object"})
        return shapes

    @cached_property
    def merged_shape(self) -> Json:
        """One object that allows all that the shapes do, for a syntax that has no unions of arguments."""
        options: dict[str, dict[int, object]] = {}
        for shape in self.shapes:
            for key, schema in schemas.properties(shape).items():
                options.setdefault(key, {})[id(schema)] = schema
        properties = {}
        for key, by_id in options.items():
            distinct = list(by_id.values())
            properties[key] = distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
        always = set.intersection(*(set(schemas.required(shape)) for shape in self.shapes))
        return {"properties": properties, "required": [key for key in properties if key in always]}

    @property
    def properties(self) -> dict[str, Any]:
        properties: dict[str, Any] = self.merged_shape["properties"]
        return properties

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(self.merged_shape["required"])

    @cached_property
    def takes_others(self) -> bool:
        return any(map(schemas.takes_others, self.shapes))

    def takes(self, key: str, written: Collection[str]) -> bool:
        """Whether this argument may follow those."""
        return key not in written and (key in self.properties or self.takes_others)

    def missing(self, written: Collection[str]) -> bool:
        """Whether a required argument is not among those."""
        return not self.required.issubset(written)

    def variants(self, key: str) -> list[Json]:
        """The schemas of which an argument fits one."""
        other = self.shapes[0].get("additionalProperties")
        return schemas.variants(self.properties.get(key, other), self.parameters)

    @cached_property
    def _defaults(self) -> dict[str, object]:
        """For each argument, the value that leaving it out stands for."""
        defaults = dict.fromkeys(self.properties, NO_DEFAULT)
        for key, schema in self.properties.items():
            if isinstance(schema, dict) and key not in self.required:
                defaults[key] = schema.get("default", NO_DEFAULT)
        return defaults

    def tidy(self, arguments: Json) -> Json:
        """A past call's arguments in the schema's order and without defaults, however the client rewrote them."""
        tidied = {}
        for key, default in self._defaults.items():
            if key in arguments and (type(arguments[key]) is not type(default) or arguments[key] != default):
                tidied[key] = arguments[key]
        for key in sorted(arguments.keys() - self._defaults.keys(), key=str):
            tidied[key] = arguments[key]
        return tidied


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
        name = function.get("name")
        if not isinstance(name, str) or not VALID_NAME.fullmatch(name) or name in tools:
            raise RequestError(f"tools[{place}] needs a name of its own, of up to 256 letters, digits and _-.:/ signs.")
        description = function.get("description") or ""
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(description, str) or not isinstance(parameters, Mapping):
            raise RequestError(f"The tool {name} needs text as its description, and a JSON schema as its parameters.")
        as_json(parameters, f"The schema of the tool {name}")
        strict = bool(function.get("strict"))
        tools[name] = Tool(name, description, parameters, strict, deferred=bool(entry.get("defer_loading")))
    return tools
