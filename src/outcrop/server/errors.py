"""Errors as llama.cpp's server sends them."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from outcrop.errors import ContextOverflowError, RequestError

TYPES = {403: "permission_error", 404: "not_found_error", 500: "server_error", 503: "unavailable_error"}

# ASCII only, because a request can hold lone surrogates, and some of it is sent back.
dump = json.JSONEncoder(separators=(",", ":")).encode


def reply(body: object, status: int = 200) -> Response:
    return Response(dump(body), status, media_type="application/json")


def describe(error: Exception) -> dict[str, Any]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, message = 400, _invalid(error)
    else:
        status, message = 400 if isinstance(error, RequestError) else 500, str(error)
    body = {"code": status, "message": message, "type": TYPES.get(status, "invalid_request_error")}
    if isinstance(error, ContextOverflowError):
        body |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    return {"error": body}


def _invalid(error: RequestValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"The body is not valid JSON: {first['ctx']['error']}, at character {first['loc'][1]}."
    if len(first["loc"]) < 2:
        return "The body must be a JSON object."
    return f"{first['loc'][1]}: {first['msg']}."


def refusal(error: Exception) -> Response:
    body = describe(error)
    response = reply(body, body["error"]["code"])
    response.headers.update(getattr(error, "headers", None) or {})
    return response


async def handle(request: Request, error: Exception) -> Response:
    return refusal(error)
