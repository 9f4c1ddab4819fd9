"""`outcrop plan`: where every byte would go, and whether the model fits."""

import json
from argparse import Namespace

from outcrop.cli import flags
from outcrop.cli.planning import make_plan, plan_lines
from outcrop.cli.terminal import plain, say
from outcrop.config import Config
from outcrop.memory.plan.report import as_json
from outcrop.memory.plan.shortfalls import Shortfall
from outcrop.memory.plan.verdict import judge
from outcrop.preview import preview


def main(args: Namespace) -> None:
    config = flags.options(Config, args)
    with preview(args.model, config) as headers:
        plan = make_plan(headers.file, config, args.ram_gib)
        verdict = judge(plan, config, headers.savings)
    if any(warning.kind == Shortfall.CARD for warning in plan.warnings):
        say("This plan is for the card that is here. To imagine a PC with a larger one, also give --ram-gib.")
    if args.json:
        print(json.dumps(as_json(plan) | verdict.as_json()))
        return
    for line in (*plan_lines(plan, config), verdict.text):
        print(plain(line))
