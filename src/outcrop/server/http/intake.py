"""Turns a request's bytes into its route's `body` on a worker thread, so that the event loop serves the others."""

import json
import re
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError

from outcrop.server.http.errors import invalid
from outcrop.server.http.workers import workers_of

# The parser holds the GIL until it is done, and the engine waits meanwhile. A limit on bytes is not enough: on one
# server core, 32 MiB of empty lists take it 4 s and 800 MiB.
MAX_CONTAINERS = 250_000
MAX_VALUES = 1_200_000
MAX_NESTING = 128  # Templates, schemas and replies are all walked by recursion.
TOO_DEEP = f"The body is nested more than {MAX_NESTING} levels deep. Flatten it."
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def _excess(text: str) -> str | None:
    if text.count("[") + text.count("{") > MAX_CONTAINERS:
        return f"{MAX_CONTAINERS:,} lists and objects"
    if text.count(",") + text.count(":") > MAX_VALUES:
        return f"{MAX_VALUES:,} keys and values"
    return None


def _check_size(text: str) -> None:
    """Punctuation inside strings does not count. Few bodies have so much that it is worth taking the strings out."""
    excess = _excess(text) and _excess(_STRING.sub("", text, MAX_VALUES))
    if excess:
        raise HTTPException(400, f"The body has over {excess}. Send less at a time.")


def _check_nesting(value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, (dict, list))]
        if not containers:
            return
        level = [child for each in containers for child in (each.values() if isinstance(each, dict) else each)]
    raise HTTPException(400, TOO_DEEP)


def _parse(data: bytes) -> object:
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_size(text)
        return json.loads(text)
    except UnicodeError:
        raise HTTPException(400, "The body is not UTF-8. Save or send it in that encoding.") from None
    except json.JSONDecodeError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error.msg}, at character {error.pos}.") from None
    except ValueError:
        raise HTTPException(400, "The body has a number of thousands of digits. Send it as text.") from None
    except RecursionError:
        raise HTTPException(400, TOO_DEEP) from None


def read_json(data: bytes, shape: TypeAdapter[Any]) -> Any:
    value = _parse(data)
    if data.count(b"[") + data.count(b"{") > MAX_NESTING:  # The walk is slow over a long prompt of token ids.
        _check_nesting(value)
    try:
        return shape.validate_python(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise HTTPException(400, invalid(first["loc"], first["msg"])) from None


class JsonRoute(APIRoute):
    """FastAPI would parse and check on the event loop. Given a finished model as the JSON, it only passes that on."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        shape = TypeAdapter[Any](self.endpoint.__annotations__.get("body", Any))

        class CheckedRequest(Request):
            async def json(self) -> Any:
                data = await self.body()
                workers = workers_of(self)
                workers.check_room()
                return await workers.run(lambda: read_json(data, shape))

        async def handle_checked(request: Request) -> Response:
            return await handle(CheckedRequest(request.scope, request.receive))

        return handle_checked
