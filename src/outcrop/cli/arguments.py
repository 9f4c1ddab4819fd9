"""The command line's grammar. It imports nothing heavy, so that help and usage errors come at once."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from outcrop.cli import llama_flags
from outcrop.config import KEYS, NAMES, SWITCH, Config, Option, Options, Serving, number

T = TypeVar("T", bound=Options)

# Flags of `run` and `chat`, and the defaults of `serve`. Each is named after the request's option that it sets.
SAMPLING = {
    "max_tokens": Option(number(0), "longest answer; without it, until the model ends or the context is full", "-n"),
    "temperature": Option(number(0, whole=False), "0 always takes the likeliest token"),
    "top_k": Option(number(0), "keep the N likeliest tokens; 0 keeps all"),
    "top_p": Option(number(0, 1, whole=False), "keep the likeliest tokens that together have this probability"),
    "min_p": Option(number(0, 1, whole=False), "keep tokens with at least this share of the best one's probability"),
    "repeat_penalty": Option(number(0, whole=False), "divide the logits of recent tokens by this; 1 is off"),
    "presence_penalty": Option(number(-100, 100, whole=False), "subtract this from the logit of each recent token"),
    "frequency_penalty": Option(number(-100, 100, whole=False), "subtract this for each time that it occurred"),
    "repeat_last_n": Option(number(-1), "how many tokens count as recent; -1 is all"),
    "seed": Option(number(0, 2**63 - 1), "makes sampling repeatable"),
}


def _bias(text: str) -> tuple[int, float]:
    token, _, amount = text.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a token id and a number, like 15043=-inf, not {text!r}") from None


def _add(group: "argparse._ArgumentGroup", options: dict[str, Option], defaults: object = None) -> None:
    for name, option in options.items():
        flag = f"--{name.replace('_', '-')}"
        how: dict[str, Any] = {"metavar": option.kind.placeholder, "type": partial(option.read, source=flag)}
        if option.kind is SWITCH:
            how = {"action": "store_true"}
        elif option.kind in (NAMES, KEYS):
            how["action"] = "extend"
        default = getattr(defaults, name, None)
        text = f"{option.help} (default: {default})" if default and default != "auto" else option.help
        group.add_argument(*filter(None, (option.short, flag)), default=argparse.SUPPRESS, help=text, **how)


def _sentence(summary: str) -> str:
    return f"{summary[0].upper()}{summary[1:]}."


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Options that were not given are absent from the result."""
    about = "Runs mixture-of-experts models far larger than the graphics card."
    parser = argparse.ArgumentParser("outcrop", description=about, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, usage: str = "") -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=summary,
            description=_sentence(summary),
            usage=f"outcrop {name} -m MODEL [options]{usage}",
            epilog="The model, and each engine or server option, also comes from OUTCROP_<NAME>, like OUTCROP_THREADS.",
            allow_abbrev=False,
        )
        model = os.environ.get("OUTCROP_MODEL")
        where = "a GGUF file, a folder, or owner/repo[:quant] on Hugging Face"
        sub.add_argument("-m", "--model", default=model, required=not model, help=where)
        return sub

    run = command("run", "print one answer", " PROMPT")
    run.add_argument("prompt", metavar="PROMPT", help="the question; - reads it from standard input")
    chat = command("chat", "hold a conversation in the terminal")
    for sub in (run, chat):
        answers = sub.add_argument_group("answers", "Sampling defaults come from the model file.")
        answers.add_argument("--system", metavar="TEXT", help="the system message")
        _add(answers, SAMPLING)
        answers.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this; repeatable")
        adjust = "add F to a token's logit; -inf bans it; repeatable"
        answers.add_argument("--logit-bias", action="append", type=_bias, default=[], metavar="ID=F", help=adjust)
    serve = command("serve", "serve the model over HTTP")
    _add(serve.add_argument_group("server"), Serving.declared(), Serving)
    defaults = serve.add_argument_group("sampling", "For requests that do not say; otherwise from the model file.")
    _add(defaults, {name: option for name, option in SAMPLING.items() if name not in Serving.declared()})
    bench = command("bench", "measure speed, beside this machine's ceilings")
    plan = command("plan", "show where every byte would go, without loading anything")
    for sub in (bench, plan):
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    for sub in (run, chat, serve, bench, plan):
        _add(sub.add_argument_group("engine"), Config.declared(), Config)
    stored = "list or clear the conversations that the prompt cache keeps on disk"
    cache = commands.add_parser("cache", help=stored, description=_sentence(stored), allow_abbrev=False)
    cache.add_argument("action", choices=("list", "clear"))
    _add(cache.add_argument_group("engine"), {"cache_dir": Config.declared()["cache_dir"]})
    checks = "check this machine, and say which Flash-Next file suits it"
    commands.add_parser("doctor", help=checks, description=_sentence(checks))
    words, unneeded = list(sys.argv[1:] if argv is None else argv), list[str]()
    if words[:1] == ["serve"]:
        words[1:], unneeded = llama_flags.translate(words[1:], os.environ)
    return parser.parse_args(words, argparse.Namespace(unneeded=unneeded))


def options(kind: type[T], args: argparse.Namespace) -> T:
    return kind.load(**{name: value for name, value in vars(args).items() if name in kind.declared()})


def answer_options(args: argparse.Namespace) -> dict[str, Any]:
    sampling = {name: value for name, value in vars(args).items() if name in SAMPLING}
    return sampling | {"stop": args.stop, "logit_bias": dict(args.logit_bias)}
