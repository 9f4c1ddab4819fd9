"""`outcrop bench`: prints the speeds that `outcrop.cli.bench` measures."""

import json
from argparse import Namespace
from dataclasses import asdict

from outcrop.cli import bench, flags
from outcrop.cli.loading import load
from outcrop.cli.terminal import plain, say
from outcrop.config import Config

PROMPT_TOKENS = 2048
ANSWER_TOKENS = 128


def main(args: Namespace) -> None:
    with load(args.model, flags.options(Config, args)) as runtime:
        context = runtime.status().context
        answer_tokens = min(ANSWER_TOKENS, context // 2)
        prompt_tokens = min(PROMPT_TOKENS, context - answer_tokens)
        say("Measuring...")
        report = bench.measure(runtime.loop, prompt_tokens, answer_tokens)
    if args.json:
        print(json.dumps({"model": runtime.name, **asdict(report)}))
    else:
        _print_table(runtime.name, report)


def _print_table(model: str, report: bench.Report) -> None:
    print(plain(f"{model} on {report.device}, {report.threads} threads\n"))
    print(f"Prefill   {report.prefill_tps:9.1f} tokens/s over {report.prompt_tokens} tokens")
    print(f"Decode    {report.decode_tps:9.1f} tokens/s over {report.answer_tokens} tokens")
    if report.hit_rate is not None:
        print(f"Hit rate  {report.hit_rate:9.1%} (PCIe pulls count as misses)")
    print("\nDecoding       GB/s   Ceiling    Share")
    for lane in report.bandwidth:
        share = f"{lane.achieved_gbps / lane.ceiling_gbps:.0%}" if lane.ceiling_gbps else "-"
        print(f"{lane.name:<10}{lane.achieved_gbps:9.1f}{lane.ceiling_gbps:10.1f}{share:>9}")
