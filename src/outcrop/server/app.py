"""The application, and the thread that serves it."""

import ipaddress
import logging
import socket
import threading
import time
from typing import Self

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from outcrop.api.runtime import Runtime
from outcrop.config import Serving
from outcrop.errors import OutcropError
from outcrop.server import completions, errors, llamacpp, messages, monitor, responses, slots, status
from outcrop.server.guard import Guard, api_keys
from outcrop.server.service import Service

log = logging.getLogger("outcrop")
KEEP_OPEN_SECONDS = 300  # longer than clients pool a connection, or one could close just as a request is sent on it


def create_app(service: Service, keys: list[str]) -> FastAPI:
    app = FastAPI(title="Outcrop", docs_url=None, redoc_url=None)  # those pages load scripts from the network
    app.state.service = service
    for routes in (completions, responses, messages, llamacpp, slots, status, monitor):
        app.include_router(routes.router)
    for kind in (OutcropError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, errors.handle)
    app.add_middleware(Guard, service.options, keys)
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
        keys, self.service = api_keys(options), Service(options)
        listener = _listen(options.host, options.port)
        address, port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if not ipaddress.ip_address(address).is_loopback and not keys:
            log.warning("THERE IS NO API KEY: anyone who can reach %s can use the model. Set --api-key.", self.url)
        app = create_app(self.service, keys)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=2,
            timeout_keep_alive=KEEP_OPEN_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="outcrop-http", daemon=True)
        self._thread.start()

    def serve(self, runtime: Runtime) -> None:
        self.service.runtime = runtime

    def drain(self) -> None:
        """Turns new requests away, and gives those that it has taken some time to end."""
        self.service.draining, seconds = True, self.service.options.drain_seconds
        if count := len(self.service.tasks):
            log.info("Waiting up to %g s for %d answer%s to end.", seconds, count, "s" * (count > 1))
        deadline = time.monotonic() + seconds
        while self.service.tasks and time.monotonic() < deadline:
            time.sleep(0.02)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        http_log = logging.getLogger("uvicorn.error")
        http_log.disabled = True  # it would print a traceback for each stalled client that is cut off
        self._server.should_exit = True
        self._thread.join()
        http_log.disabled = False
