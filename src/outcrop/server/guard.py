"""What a request must pass before any work is done for it: who sent it, its key, and how large it is."""

import hashlib
import hmac
import ipaddress
import re

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outcrop.config import Serving
from outcrop.errors import OutcropError
from outcrop.server.errors import refusal
from outcrop.text import read_text

MAX_BODY = 32 << 20
KEYLESS = re.compile("/health|/v1/health|/|/web/[^/]+")  # paths that anyone may read


def _name(host: str) -> str:
    return re.sub(r":\d*$", "", host.lower()).strip("[]").removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def api_keys(options: Serving) -> list[str]:
    if not options.api_key_file:
        return [*options.api_key]
    try:
        lines = [line.strip() for line in read_text(options.api_key_file).splitlines()]
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise OutcropError(f"Cannot read {options.api_key_file}: {reason}. Check --api-key-file.") from None
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise OutcropError(f"{options.api_key_file} holds no key. Write one on each line, or drop --api-key-file.")
    return [*options.api_key, *keys]


class Guard:
    def __init__(self, app: ASGIApp, options: Serving, keys: list[str]) -> None:
        self.app, self.origins = app, {origin.lower().rstrip("/") for origin in options.allow_origin}
        self.hosts = {"localhost", *map(_name, (options.host, *options.allow_host))}
        self.keys = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]
        # A preflight carries no key, and an allowed page must be able to read a refusal.
        self.shared = CORSMiddleware(self.admit, [*self.origins], ["*"], ["*"], expose_headers=["Retry-After"])

    def check_sender(self, host: str, origin: str | None) -> None:
        # A web page reaches a local server under its own name by DNS rebinding, or from its own origin by posting.
        # An address cannot be rebound, so every address passes.
        if not (self.hosts & {_name(host), "*"} or _is_address(_name(host))):
            raise HTTPException(403, f"The host {host!r} is not allowed. Start the server with --allow-host to add it.")
        if origin is not None and origin.partition("://")[2] != host and not self.origins & {origin, "*"}:
            raise HTTPException(
                403, f"The origin {origin!r} is not allowed. Start the server with --allow-origin for it."
            )

    def check_key(self, request: Request) -> None:
        """Digests are compared, all of them, so the time tells neither a key's letters nor its length."""
        if not self.keys or (request.method in ("GET", "HEAD") and KEYLESS.fullmatch(request.scope["path"])):
            return
        bearer = re.sub("(?i)^bearer +", "", request.headers.get("authorization", ""))
        sent = [
            hashlib.sha256(key.encode("latin-1")).digest() for key in (bearer, request.headers.get("x-api-key", ""))
        ]
        if not sum(hmac.compare_digest(each, key) for each in sent for key in self.keys):
            problem = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})

    async def read_body(self, request: Request) -> bytes:
        too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY >> 20} MiB. Send less at a time.")
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise too_large
        received = bytearray()
        async for part in request.stream():
            received += part
            if len(received) > MAX_BODY:
                raise too_large
        return bytes(received)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self.check_sender(request.headers.get("host", "localhost"), request.headers.get("origin"))
        except HTTPException as error:
            return await refusal(request, error)(scope, receive, send)
        return await (self.shared if self.origins else self.admit)(scope, receive, send)

    async def admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self.check_key(request)
            unread: list[Message] = [{"type": "http.request", "body": await self.read_body(request)}]
        except HTTPException as error:
            return await refusal(request, error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        # Every body is JSON, whatever it is labelled: `curl -d` calls it a form.
        headers = [header for header in scope["headers"] if header[0] != b"content-type"]
        return await self.app({**scope, "headers": [*headers, (b"content-type", b"application/json")]}, replay, send)
