"""`outcrop serve`: the HTTP server, until a signal ends it or the engine fails for good."""

import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from outcrop import library, system
from outcrop.api.runtime import Runtime
from outcrop.cache.disk.folder import location
from outcrop.cli import flags
from outcrop.cli.announcement import announcing
from outcrop.cli.loading import load
from outcrop.cli.terminal import logging_to, say
from outcrop.config import Config, Serving
from outcrop.engine.stall import StalledError
from outcrop.errors import OutcropError
from outcrop.files import Progress
from outcrop.server.app import Server

log = logging.getLogger("outcrop")


def main(args: Namespace) -> None:
    def start_draining() -> None:
        system.on_terminate(_interrupt)  # A second request to end does not wait for answers.
        server.stop()

    serving = flags.options(Serving, args)
    config = flags.options(Config, args)
    logging.getLogger("outcrop.requests").setLevel(logging.WARNING if config.quiet else logging.INFO)
    system.on_terminate(_interrupt)
    failure = None
    with suppress(KeyboardInterrupt), ExitStack() as opened:
        if serving.log_file:
            opened.enter_context(logging_to(system.user_path(serving.log_file)))
        if args.unneeded:
            log.info(
                "Outcrop does not need these options of llama-server, and ignores them: %s", " ".join(args.unneeded)
            )
        server = opened.enter_context(Server(serving))
        model = opened.enter_context((_all_pulled if args.model is None else _one_model)(server, args, config))
        opened.enter_context(announcing(server.url, server.owner_key, model, config))
        system.on_terminate(start_draining)
        _say_what_is_stored(config)
        log.info("Listening on %s", server.url)
        failure = server.run()
        system.on_terminate(lambda: None)  # Closing saves the prompt cache, which must not be cut short.
    if isinstance(failure, StalledError):
        say(f"error: {failure}")
        os._exit(1)  # Python's own exit would wait for the threads that have hung.
    if failure:
        raise failure  # The exit status tells a supervisor such as systemd to start another process.


@contextmanager
def _one_model(server: Server, args: Namespace, config: Config) -> Iterator[Path | None]:
    with load(args.model, config, server.service.options.idle_unload) as runtime:
        _set_sampling(runtime, args)
        server.serve(runtime)
        yield runtime.file.path


@contextmanager
def _all_pulled(server: Server, args: Namespace, config: Config) -> Iterator[Path | None]:
    def open_runtime(model: library.Pulled, progress: Progress) -> Runtime:
        runtime = Runtime(model.path, earlier_configs.get(model, config), progress, idle_unload=serving.idle_unload)
        earlier_configs[model] = runtime.supervisor.config_to_reload
        _set_sampling(runtime, args)
        log.info("%s: %s", model.name, runtime.status().summary)
        return runtime

    serving = server.service.options
    earlier_configs: dict[library.Pulled, Config] = {}  # A model that comes back gets the context that it had.
    for_one_model = {
        "--alias": serving.alias,
        "--lora": config.adapters,
        "--mmproj": config.mmproj,
        "--mtp": config.mtp,
    }
    for flag, value in for_one_model.items():
        if value:
            raise OutcropError(f"{flag} belongs to one model. Name that with -m, or leave {flag} out.")
    names = [model.name for model in library.pulled()]
    if names:
        log.info("A request loads the model that it names: %s", ", ".join(names))
    else:
        log.warning("There are no models yet. Get one with `outcrop pull`, or name a file with -m.")
    with closing(server.serve_pulled(config, open_runtime)):
        yield None


def _set_sampling(runtime: Runtime, args: Namespace) -> None:
    runtime.sampling = runtime.sampling.updated(flags.given(flags.SAMPLING, args))


def _say_what_is_stored(config: Config) -> None:
    if not config.prompt_cache or not config.cache_spill_mib:
        return
    same_folder = " with the same --cache-dir" if config.cache_dir else ""
    size = f"{config.cache_spill_mib / 1024:.3g} GiB"
    where = location(config.cache_dir)
    log.info(
        "Conversations are stored in %s, up to %s. `outcrop cache clear`%s deletes them.", where, size, same_folder
    )


def _interrupt() -> None:
    raise KeyboardInterrupt
