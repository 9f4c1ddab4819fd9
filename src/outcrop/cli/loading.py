"""Loads a model for a command, and shows the user how that goes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from outcrop.api.runtime import Runtime
from outcrop.cli.planning import plan_before_download
from outcrop.cli.terminal import bars, say
from outcrop.config import Config


@contextmanager
def load(model: str, config: Config, idle_unload: float | None = None) -> Iterator[Runtime]:
    plan_before_download(model, config)
    with bars(in_bytes=True) as progress:
        runtime = Runtime(model, config, progress, idle_unload=idle_unload)
    with closing(runtime):
        say(f"{runtime.name}: {runtime.status().summary}")
        yield runtime
