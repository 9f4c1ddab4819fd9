"""What a request must pass before any work is done for it: who sent it, its key, and how large it is."""

import ipaddress
import re

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outcrop.config import Serving
from outcrop.server.http.errors import refusal
from outcrop.server.http.keys import Keys

MAX_BODY = 32 << 20
KEYLESS = re.compile("/health|/v1/health|/|/web/[^/]+")  # Anyone may read these paths.


def _host_name(host: str) -> str:
    """A `Host` header without its port, brackets and final dot."""
    return re.sub(r":\d*$", "", host.lower()).strip("[]").removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY >> 20} MiB. Send less at a time.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    received = bytearray()
    async for part in request.stream():
        received += part
        if len(received) > MAX_BODY:
            raise too_large
    return bytes(received)


class Guard:
    """ASGI middleware, which runs on the event loop and keeps nothing between requests.

    A request that passes has its whole body read. Unless its path needs no key, it has `request.state.key_scope`.
    """

    def __init__(self, app: ASGIApp, options: Serving, keys: Keys) -> None:
        self._app = app
        self._keys = keys
        self._origins = {origin.lower().rstrip("/") for origin in options.allow_origin}
        self._hosts = {"localhost", *map(_host_name, (options.host, *options.allow_host))}
        self._next: ASGIApp = self._admit
        if self._origins:
            # CORS comes before the key: a preflight carries none, and an allowed page must be able to read a refusal.
            self._next = CORSMiddleware(self._admit, [*self._origins], ["*"], ["*"], expose_headers=["Retry-After"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_sender(request.headers.get("host", "localhost"), request.headers.get("origin"))
        except HTTPException as error:
            await refusal(request, error)(scope, receive, send)
        else:
            await self._next(scope, receive, send)

    def _check_sender(self, host: str, origin: str | None) -> None:
        """A web page reaches a local server under its own name by DNS rebinding, or from its own origin by posting."""
        name = _host_name(host)
        if not self._hosts & {name, "*"} and not _is_address(name):  # An address cannot be rebound.
            raise HTTPException(403, f"The host {host!r} is not allowed. Start the server with --allow-host to add it.")
        if origin is not None and origin.partition("://")[2] != host and not self._origins & {origin, "*"}:
            raise HTTPException(
                403, f"The origin {origin!r} is not allowed. Start the server with --allow-origin for it."
            )

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if request.method not in ("GET", "HEAD") or not KEYLESS.fullmatch(scope["path"]):
                request.state.key_scope = self._keys.scope(request.headers)
            unread: list[Message] = [{"type": "http.request", "body": await _read_body(request)}]
        except HTTPException as error:
            await refusal(request, error)(scope, receive, send)
            return
        except ClientDisconnect:
            return

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        # Every body is JSON, whatever it is labelled: `curl -d` calls it a form.
        headers = [header for header in scope["headers"] if header[0] != b"content-type"]
        headers.append((b"content-type", b"application/json"))
        await self._app({**scope, "headers": headers}, replay, send)
