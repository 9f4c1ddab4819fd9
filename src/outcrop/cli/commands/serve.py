"""`outcrop serve`: the HTTP server, until a signal ends it or the engine fails for good."""

import os
from argparse import Namespace
from contextlib import suppress

from outcrop import system
from outcrop.cli import flags
from outcrop.cli.loading import load
from outcrop.cli.terminal import say
from outcrop.config import Config, Serving
from outcrop.engine.stall import StalledError
from outcrop.server.app import Server


def main(args: Namespace) -> None:
    def start_draining() -> None:
        system.on_terminate(_interrupt)  # A second request to end does not wait for answers.
        server.stop()

    serving = flags.options(Serving, args)
    config = flags.options(Config, args)
    system.on_terminate(_interrupt)
    if args.unneeded:
        say(f"Outcrop does not need these options of llama-server, and ignores them: {' '.join(args.unneeded)}")
    failure = None
    with (
        suppress(KeyboardInterrupt),
        Server(serving) as server,
        load(args.model, config, serving.idle_unload) as runtime,
    ):
        runtime.sampling = runtime.sampling.updated(flags.given(flags.SAMPLING, args))
        system.on_terminate(start_draining)
        server.serve(runtime)
        say(f"Listening on {server.url}")
        failure = server.run()
        system.on_terminate(lambda: None)  # Closing saves the prompt cache, which must not be cut short.
    if isinstance(failure, StalledError):
        say(f"error: {failure}")
        os._exit(1)  # Python's own exit would wait for the threads that have hung.
    if failure:
        raise failure  # The exit status tells a supervisor such as systemd to start another process.


def _interrupt() -> None:
    raise KeyboardInterrupt
