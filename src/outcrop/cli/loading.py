"""Loads a model for a command, and shows the user how that goes."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from outcrop.api.runtime import Runtime
from outcrop.cli.planning import plan_before_download
from outcrop.cli.terminal import bars
from outcrop.config import Config

log = logging.getLogger("outcrop")


@contextmanager
def load(model: str, config: Config, idle_unload: float | None = None, show_plan: bool = True) -> Iterator[Runtime]:
    plan_before_download(model, config)
    if not show_plan:
        config = replace(config, quiet=True)
    with bars(in_bytes=True) as progress:
        runtime = Runtime(model, config, progress, idle_unload=idle_unload)
    with closing(runtime):
        log.info("%s: %s", runtime.name, runtime.status().summary)
        yield runtime
