"""Errors, each in the shape of the API that was called."""

import re
from collections.abc import Sequence

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from outcrop.errors import ContextOverflowError, OutcropError, RequestError, TemplateError
from outcrop.server.http.replies import Json, reply
from outcrop.server.http.request_log import CLIENT_LEFT

RETRY = {"Retry-After": "2"}
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded", 500: "server_error", 503: "server_error"}
ANTHROPIC_PATHS = re.compile("/v1/messages")
OPENAI_PATHS = re.compile("/v1/(?!health$)|/chat/|/responses|/models")
OLLAMA_PATHS = re.compile("/api/")


class ClientLeftError(HTTPException):
    def __init__(self) -> None:
        super().__init__(CLIENT_LEFT, "The client has left.")


def loading_model() -> HTTPException:
    return HTTPException(503, "Loading model", RETRY)


def shutting_down() -> HTTPException:
    return HTTPException(503, "The server is shutting down. Try again when it is back.", RETRY)


def invalid(place: Sequence[int | str], problem: str) -> str:
    """The message for a field that pydantic has refused."""
    return f"{'.'.join(map(str, place))}: {problem}." if place else "The body must be a JSON object."


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    # Clients repeat a request after a 5xx, which cannot mend a model's template.
    return 400 if isinstance(error, RequestValidationError | RequestError | TemplateError) else 500


def _message(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return invalid(first["loc"][1:], first["msg"])
    if isinstance(error, OutcropError):
        return str(error)
    return f"The server met an unexpected {type(error).__name__}. Its log has the details."


def describe(error: Exception, path: str) -> Json:
    """Agents compact their history only when they recognise an overflow, so those are worded to the letter."""
    status = status_of(error)
    kind = TYPES.get(status, "invalid_request_error")
    message = _message(error)
    counts = {}
    if isinstance(error, ContextOverflowError):
        counts = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    if OLLAMA_PATHS.match(path):
        return {"error": message}
    if ANTHROPIC_PATHS.match(path):
        if counts:
            size = counts["n_prompt_tokens"]
            message = f"prompt is too long: {size} tokens > {min(counts['n_ctx'], size - 1)} maximum"
        return {"type": "error", "error": {"type": ANTHROPIC_TYPES.get(status, kind), "message": message}}
    if OPENAI_PATHS.match(path):
        code = "context_length_exceeded" if counts else OPENAI_CODES.get(status)
        return {"error": {"type": kind, "code": code, "message": message, "param": None, **counts}}
    if counts:
        kind = "exceed_context_size_error"
    return {"error": {"code": status, "message": message, "type": kind, **counts}}


def refusal(request: Request, error: Exception) -> Response:
    response = reply(describe(error, request.scope["path"]), status_of(error))
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


async def handle(request: Request, error: Exception) -> Response:
    return refusal(request, error)
