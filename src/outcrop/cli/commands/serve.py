"""`outcrop serve`: the HTTP server, until a signal ends it."""

import gc
import sys
import time
from argparse import Namespace
from contextlib import suppress

from outcrop import system
from outcrop.cli import flags
from outcrop.cli.loading import load
from outcrop.cli.terminal import say
from outcrop.config import Config, Serving
from outcrop.server.app import Server


def main(args: Namespace) -> None:
    def start_draining() -> None:
        system.on_terminate(_interrupt)  # A second request to end does not wait for answers.
        server.service.draining = True

    serving = flags.options(Serving, args)
    config = flags.options(Config, args)
    system.on_terminate(_interrupt)
    if args.unneeded:
        say(f"Outcrop does not need these options of llama-server, and ignores them: {' '.join(args.unneeded)}")
    with suppress(KeyboardInterrupt), Server(serving) as server, load(args.model, config) as runtime:
        # The engine's thread needs the GIL between steps of a few milliseconds. So it must not wait Python's usual
        # 5 ms for a handler to let go, nor for a collection that walks everything loaded so far.
        sys.setswitchinterval(0.0005)
        gc.freeze()
        runtime.sampling = runtime.sampling.updated(flags.given(flags.SAMPLING, args))
        system.on_terminate(start_draining)
        server.serve(runtime)
        say(f"Listening on {server.url}")
        failure = None
        while not server.service.draining:
            time.sleep(0.2)
            if not failure and (failure := runtime.scheduler.failure):  # stay, so that clients and /health learn why
                say(f"error: The engine has stopped, and the server needs a restart: {failure}")
            if serving.idle_unload:
                runtime.unloader.unload_after(serving.idle_unload)
        server.drain()
        system.on_terminate(lambda: None)  # Closing saves the prompt cache, which must not be cut short.


def _interrupt() -> None:
    raise KeyboardInterrupt
