"""The application, and the thread that serves it."""

import ipaddress
import logging
import socket
import threading
from typing import Self

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from outcrop.api.runtime import Runtime
from outcrop.config import Serving
from outcrop.errors import OutcropError
from outcrop.server import errors, llamacpp, slots
from outcrop.server.guard import Guard, origins
from outcrop.server.relay import ready

log = logging.getLogger("outcrop")


async def health(request: Request) -> Response:
    ready(request)
    return errors.reply({"status": "ok"})


def create_app(options: Serving) -> FastAPI:
    """It answers 503 until `state.runtime` is set."""
    app = FastAPI(openapi_url=None)
    app.state.runtime = None
    for path in ("/health", "/v1/health"):
        app.add_api_route(path, health, methods=["GET", "HEAD"])
    app.include_router(llamacpp.router)
    app.include_router(slots.router)
    for kind in (OutcropError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, errors.handle)
    if options.allow_origin:
        app.add_middleware(CORSMiddleware, allow_origins=origins(options), allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Guard, options)  # added last, so it runs first
    return app


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise OutcropError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server:
    """Listens from the start, so that a busy port is reported, and /health answers, before a model has loaded."""

    def __init__(self, options: Serving) -> None:
        listener = _listen(options.host, options.port)
        address, port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if not ipaddress.ip_address(address).is_loopback:
            log.warning("There is no authentication: anyone who can reach %s can use the model.", self.url)
        self._app = create_app(options)
        config = uvicorn.Config(
            self._app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=2
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="outcrop-http", daemon=True)
        self._thread.start()

    def serve(self, runtime: Runtime) -> None:
        self._app.state.runtime = runtime

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        http_log = logging.getLogger("uvicorn.error")
        http_log.disabled = True  # it would print a traceback for each stalled client that is cut off
        self._server.should_exit = True
        self._thread.join()
        http_log.disabled = False
