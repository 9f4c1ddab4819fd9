"""Turns a request's bytes into its route's `body` on a worker thread, so that the event loop serves the others."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError

from outcrop.server.errors import invalid

# Parsers hold the GIL until they are done, so these also bound how long one body can keep the engine waiting.
MAX_NESTING, MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES = 128, 250_000, 500_000, 1_200_000
PIECE = 1 << 20  # bytes that are looked at in one go
_BRACKETS, _NOT_STRUCTURE = bytes.maketrans(b"{}", b"[]"), bytes(set(range(256)) - set(b'"[]{},'))


def structure(text: bytes) -> tuple[int, int, int, int]:
    """A JSON text's depth, its lists and objects, its strings, and its commas. Unlike a parser, it builds nothing."""
    deepest = depth = containers = quotes = commas = 0
    escape = b""
    for start in range(0, len(text), PIECE):
        piece = (escape + text[start : start + PIECE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape, marks = b"\\" * piece.endswith(b"\\"), piece.translate(_BRACKETS, _NOT_STRUCTURE)
        outside = b"".join(marks.split(b'"')[quotes % 2 :: 2])
        codes = np.frombuffer(outside, np.uint8)
        depths = depth + np.cumsum((codes == ord("[")).astype(np.int32) - (codes == ord("]")))
        deepest, depth = int(depths.max(initial=deepest)), int(depths[-1]) if outside else depth
        containers += outside.count(b"[")
        quotes, commas = quotes + marks.count(b'"'), commas + outside.count(b",")
    return deepest, containers, quotes // 2, commas


def _check(text: bytes) -> None:
    depth, *counts = structure(text)
    if depth > MAX_NESTING:
        raise HTTPException(400, f"The body is nested more than {MAX_NESTING} levels deep. Flatten it.")
    limits = {"lists and objects": MAX_CONTAINERS, "strings": MAX_STRINGS, "values": MAX_VALUES}
    for count, (what, most) in zip(counts, limits.items(), strict=True):
        if count > most:
            raise HTTPException(400, f"The body has over {most:,} {what}. Send less at a time.")


def _read(data: bytes, shape: TypeAdapter[Any]) -> Any:
    try:
        if not (encoding := json.detect_encoding(data)).startswith("utf-8"):  # as Windows saves a file
            data = data.decode(encoding).encode()
        _check(data)
        return shape.validate_python(json.loads(data))
    except UnicodeError:
        raise HTTPException(400, "The body is not UTF-8. Save or send it in that encoding.") from None
    except json.JSONDecodeError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error.msg}, at character {error.pos}.") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise HTTPException(400, invalid(first["loc"], first["msg"])) from None
    except ValueError:
        raise HTTPException(400, "The body has a number of thousands of digits. Send it as text.") from None


class Intake(APIRoute):
    """FastAPI would parse and check on the event loop. Given a finished model as the JSON, it only passes that on."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, shape = super().get_route_handler(), TypeAdapter[Any](self.endpoint.__annotations__.get("body", Any))

        class Checked(Request):
            async def json(self) -> Any:
                return await asyncio.to_thread(_read, await self.body(), shape)

        async def checking(request: Request) -> Response:
            return await handle(Checked(request.scope, request.receive))

        return checking
