"""The application, and the thread that serves it."""

import gc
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

from outcrop import system
from outcrop.api.runtime import Runtime
from outcrop.config import Config, Serving
from outcrop.errors import OutcropError
from outcrop.server import lacking, monitor, page
from outcrop.server.anthropic import messages
from outcrop.server.http import errors
from outcrop.server.http.guard import Guard
from outcrop.server.http.keys import Keys, api_keys
from outcrop.server.http.request_log import RequestLog
from outcrop.server.http.workers import Workers
from outcrop.server.llamacpp import adapters, completion, slots, status, tokens
from outcrop.server.markdown import route as markdown_route
from outcrop.server.ollama import answers as ollama_answers
from outcrop.server.ollama import models as ollama_models
from outcrop.server.openai import chat, completions, models, responses
from outcrop.server.service import Service
from outcrop.server.swapper import OpenRuntime, Swapper

log = logging.getLogger("outcrop")
# This is longer than clients pool a connection. Otherwise one could close just as a request is sent on it.
KEEP_ALIVE_SECONDS = 300


def create_app(service: Service, keys: Keys) -> FastAPI:
    app = FastAPI(title="Outcrop", docs_url=None, redoc_url=None)  # Those two pages load scripts from the network.
    app.state.service = service
    app.state.workers = Workers()
    llamacpp = completion, tokens, slots, status, adapters
    ollama = ollama_answers, ollama_models
    for routes in (chat, completions, responses, models, messages, *llamacpp, *ollama, monitor, lacking):
        app.include_router(routes.router)
    if not service.options.no_webui:
        app.include_router(page.router)
        app.include_router(markdown_route.create_router())
    for kind in (OutcropError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, errors.handle)
    app.add_middleware(Guard, service.options, keys)
    app.add_middleware(RequestLog)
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
    """Owns the listening socket and the event loop's thread. The thread that made it calls its methods.

    It listens from the start, so that a busy port is reported, and /health answers, before a model has loaded. Close
    the runtime before leaving the `with` block, so that the answers which that cuts can still be sent their 503.
    """

    def __init__(self, options: Serving) -> None:
        keys = Keys(api_keys(options))
        self.owner_key = keys.add_owner()
        self.service = Service(options)
        listener = _listen(options.host, options.port)
        address, port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if not ipaddress.ip_address(address).is_loopback and not keys:
            log.warning("THERE IS NO API KEY: anyone who can reach %s can use the model. Set --api-key.", self.url)
        config = uvicorn.Config(
            create_app(self.service, keys),
            loop=system.EVENT_LOOP,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=2,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="outcrop-http", daemon=True)
        self._thread.start()

    def serve(self, runtime: Runtime) -> None:
        self.service.only_runtime = runtime

    def serve_pulled(self, config: Config, open_runtime: OpenRuntime) -> Swapper:
        """Offers every pulled model. The caller closes the swapper, as it would a runtime."""
        service = self.service
        service.config = config
        service.swapper = Swapper(open_runtime, lambda: bool(service.tasks), service.options.max_queue)
        return service.swapper

    def stop(self) -> None:
        """Turns new requests away, and lets `run` return. A signal's handler may call it."""
        self.service.draining = True
        if self.service.swapper:
            self.service.swapper.stop()

    def run(self) -> OutcropError | None:
        """Waits for `stop`, or until the engine fails for good, and then drains. Returns that failure."""
        # A collection that walked everything loaded so far would hold up the engine's thread between two steps.
        gc.freeze()
        failure = None
        while not self.service.draining and not failure:
            time.sleep(0.2)
            failure = self._failure()
        self.drain()
        return failure

    def _failure(self) -> OutcropError | None:
        runtime = self.service.runtime
        return runtime.status().failure if runtime else None

    def drain(self) -> None:
        """Turns new requests away, and gives those that it has taken some time to end."""
        self.stop()
        seconds = self.service.options.drain_seconds
        count = len(self.service.tasks)
        if count:
            log.info("Waiting up to %g s for %d %s to end.", seconds, count, "answer" if count == 1 else "answers")
        deadline = time.monotonic() + seconds
        while self.service.tasks and time.monotonic() < deadline:
            time.sleep(0.02)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        http_log = logging.getLogger("uvicorn.error")
        http_log.disabled = True  # It would print a traceback for each stalled client that is cut off.
        self._server.should_exit = True
        self._thread.join()
        http_log.disabled = False
