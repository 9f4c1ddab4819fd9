"""Plans a model for a command, and puts the plan into lines."""

from outcrop.cli.terminal import say
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.memory.plan.report import as_table
from outcrop.memory.plan.verdict import judge
from outcrop.preview import is_large_download, preview


def plan_before_download(model: str, config: Config) -> None:
    """Before a large download it shows the memory plan, so that the user can still choose another file."""
    if not is_large_download(model):
        return
    with preview(model, config) as headers:
        plan = make_plan(headers.file, config)
        verdict = judge(plan, config, headers.savings)
    for line in plan_lines(plan, config):
        say(line)
    say(verdict.text)
    say("Ctrl-C stops the download, and the next run carries on from there.")


def make_plan(file: ModelFile, config: Config, ram_gib: float | None = None) -> ModelPlan:
    from outcrop.runner.devices import plan_only  # This is late so that a bad file is reported without delay.

    return plan_only(file, config, ram_gib)


def plan_lines(plan: ModelPlan, config: Config) -> list[str]:
    warnings = [f"warning: {warning}" for warning in plan.warnings]
    return warnings if config.quiet else [as_table(plan), *warnings]
