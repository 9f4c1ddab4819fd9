"""Errors, each in the shape of the API that was called."""

import json
from collections.abc import Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from outcrop.errors import ContextOverflowError, ModelError, OutcropError, RequestError

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded", 500: "server_error"}

# ASCII only, because a request can hold lone surrogates, and some of it is sent back.
_ENCODER = json.JSONEncoder(separators=(",", ":"))
dump = _ENCODER.encode


def reply(body: object, status: int = 200) -> Response:
    return Response(dump(body), status, media_type="application/json")


def long_reply(body: object) -> Response:
    """For a worker thread. It is slower than `reply`, but does not hold the GIL from start to end."""
    return Response("".join(_ENCODER.iterencode(body)), media_type="application/json")


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):
        return 400, invalid((first := error.errors()[0])["loc"][1:], first["msg"])
    if isinstance(error, OutcropError):  # clients repeat a request after a 5xx, which cannot mend a model's template
        return 400 if isinstance(error, RequestError | ModelError) else 500, str(error)
    return 500, f"The server met an unexpected {type(error).__name__}. Its log has the details."


def invalid(place: Sequence[int | str], problem: str) -> str:
    return f"{'.'.join(map(str, place))}: {problem}." if place else "The body must be a JSON object."


def describe(error: Exception, path: str) -> dict[str, Any]:
    """Agents compact their history only when they recognise an overflow, so those are worded to the letter."""
    status, message = _explain(error)
    kind, counts = TYPES.get(status, "invalid_request_error"), {}
    if isinstance(error, ContextOverflowError):
        counts = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    if path.startswith("/v1/messages"):
        if counts:
            size = counts["n_prompt_tokens"]
            message = f"prompt is too long: {size} tokens > {min(counts['n_ctx'], size - 1)} maximum"
        return {"type": "error", "error": {"type": ANTHROPIC_TYPES.get(status, kind), "message": message}}
    if path.startswith("/v1/") and path != "/v1/health":
        code = "context_length_exceeded" if counts else OPENAI_CODES.get(status)
        return {"error": {"type": kind, "code": code, "message": message, "param": None, **counts}}
    return {
        "error": {"code": status, "message": message, "type": "exceed_context_size_error" if counts else kind, **counts}
    }


def refusal(request: Request, error: Exception) -> Response:
    response = reply(describe(error, request.scope["path"]), _explain(error)[0])
    response.headers.update(getattr(error, "headers", None) or {})
    return response


async def handle(request: Request, error: Exception) -> Response:
    return refusal(request, error)
