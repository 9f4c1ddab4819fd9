"""`outcrop plan`: where every byte would go."""

import json
from argparse import Namespace
from contextlib import ExitStack

from outcrop.cli import flags
from outcrop.cli.loading import make_plan, plan_lines
from outcrop.cli.terminal import bars, say
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.memory.plan.report import as_json
from outcrop.opening import locate, outline


def main(args: Namespace) -> None:
    config = flags.options(Config, args)
    with ExitStack() as opened:
        header_only = opened.enter_context(outline(args.model))
        file = header_only or opened.enter_context(_open(args.model, config))
        plan = make_plan(file, config)
    if config.device == "auto" and config.vram_budget_gib and not plan.has_vram:
        say("warning: No card can be used, so this plan is for the CPU. Add --device cuda to imagine one.")
    lines = [json.dumps(as_json(plan))] if args.json else plan_lines(plan, config)
    for line in lines:
        print(line)


def _open(model: str, config: Config) -> ModelFile:
    with bars(in_bytes=True) as progress:
        return ModelFile(locate(model, progress, config.wants_own_tower))
