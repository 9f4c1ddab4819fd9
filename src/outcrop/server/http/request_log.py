"""One line in the log for each request. No line holds a prompt, a query or a key."""

import logging
import re
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger("outcrop.requests")
# Monitors and the web page ask for these many times a minute, so only a refusal is logged.
POLLED = re.compile("/(v1/)?(health|models)|/metrics|/props|/monitor|/markdown|/cache/handle|/web/.*")
MAX_PATH = 100
CLIENT_LEFT = 499  # Nobody receives this status.


class RequestLog:
    """ASGI middleware. A route may add words to its line through the list `request.state.log_notes`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        status = CLIENT_LEFT
        notes: list[str] = []
        scope.setdefault("state", {})["log_notes"] = notes

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            status = 500
            raise
        finally:
            if status >= 400 or not POLLED.fullmatch(scope["path"]):
                route = f"{scope['method']} {quote(scope['path'], errors='replace')[:MAX_PATH]}"
                line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {route} {status} {time.perf_counter() - began:.2f} s"
                log.info("%s", "; ".join([line, *notes]))
