"""Loads or plans a model for a command, and shows the user how that goes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from outcrop.api.runtime import Runtime
from outcrop.cli.terminal import bars, say
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.report import as_table
from outcrop.models.companions import attach_companions
from outcrop.opening import outline


@contextmanager
def load(model: str, config: Config, idle_unload: float | None = None) -> Iterator[Runtime]:
    """Before a large download it shows the memory plan, so that the user can still choose another file."""
    with outline(model) as header_only:
        if header_only:
            for line in plan_lines(make_plan(header_only, config), config):
                say(line)
            say("Ctrl-C stops the download, and the next run carries on from there.")
    with bars(in_bytes=True) as progress:
        runtime = Runtime(model, config, progress, idle_unload=idle_unload)
    with closing(runtime):
        say(f"{runtime.name}: {runtime.status().summary}")
        yield runtime


def make_plan(file: ModelFile, config: Config) -> Plan:
    from outcrop.runner.devices import plan_only  # This is late so that a bad file is reported without delay.

    with bars(in_bytes=True) as progress:
        attach_companions(file, config, progress)
    return plan_only(file, config)


def plan_lines(plan: Plan, config: Config) -> list[str]:
    warnings = [f"warning: {warning}" for warning in plan.warnings]
    return warnings if config.quiet else [as_table(plan), *warnings]
