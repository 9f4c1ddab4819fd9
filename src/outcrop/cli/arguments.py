"""The command line's grammar.

Only the chosen command's flags are built, and what declares them is imported only then. So `outcrop --help` loads no
library, and a command's help loads only pydantic.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from outcrop.cli import llama_flags, mistakes, model_flags


def _model_flag(parser: argparse.ArgumentParser, without: str = "") -> None:
    parser.epilog = "The model, and each engine or server option, also comes from OUTCROP_<NAME>, like OUTCROP_THREADS."
    where = "a GGUF file, a folder, or owner/repo[:quant] on Hugging Face"
    parser.add_argument("-m", "--model", help=where + without)


def _model_flags(parser: argparse.ArgumentParser, positionals: str = "") -> None:
    parser.usage = f"{parser.prog} [-m] MODEL [options] {positionals}".rstrip()
    _model_flag(parser)
    parser.add_argument("first_word", nargs="?", help=argparse.SUPPRESS)


def _engine_flags(parser: argparse.ArgumentParser) -> None:
    from outcrop.cli import flags
    from outcrop.config import Config

    flags.add(parser.add_argument_group("engine"), Config.declared())


def _text(argument: str) -> str:
    """Python keeps the bytes that the locale cannot decode as surrogates. They are read as UTF-8."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("it is not UTF-8 text; convert it, or set the locale that it is in") from None


def _logit_bias(text: str) -> tuple[int, float]:
    token, _, amount = text.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a token id and a number, like 15043=-inf, not {text!r}") from None


def _answer_flags(parser: argparse.ArgumentParser) -> None:
    from outcrop.cli import flags

    group = parser.add_argument_group("answers", "Sampling defaults come from the model file.")
    group.add_argument("--system", type=_text, metavar="TEXT", help="the system message")
    flags.add(group, {"max_tokens": flags.MAX_TOKENS, **flags.SAMPLING}, show_defaults=False)
    group.add_argument(
        "--stop", action="append", type=_text, metavar="TEXT", help="end the answer before this; repeatable"
    )
    group.add_argument(
        "--logit-bias",
        action="append",
        type=_logit_bias,
        default=[],
        metavar="ID=F",
        help="add F to a token's logit; -inf bans it; repeatable",
    )


def _run(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser, "[PROMPT]")
    question = "the question, which follows any text that is piped in; - reads a terminal too"
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help=question)
    picture = "an image that comes before the question; repeatable"
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help=picture)
    _answer_flags(parser)
    _engine_flags(parser)


def _chat(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser)
    _answer_flags(parser)
    _engine_flags(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    from outcrop.cli import flags
    from outcrop.config import Serving

    parser.usage = f"{parser.prog} [-m MODEL] [options]"
    _model_flag(parser, without="; without it, each request loads the pulled model that it names")
    flags.add(parser.add_argument_group("server"), Serving.declared())
    sampling = parser.add_argument_group("sampling", "For requests that do not say; otherwise from the model file.")
    flags.add(sampling, flags.SAMPLING, show_defaults=False)
    _engine_flags(parser)


def _report(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _engine_flags(parser)


def _plan(parser: argparse.ArgumentParser) -> None:
    _report(parser)
    model_flags.another_pc(parser)


def _cache(parser: argparse.ArgumentParser) -> None:
    from outcrop.cli import flags
    from outcrop.config import Config

    parser.add_argument("action", choices=("list", "clear"))
    flags.add(parser.add_argument_group("engine"), {"cache_dir": Config.declared()["cache_dir"]})


# Each command, with its summary and what adds its flags. Its code is the module of the same name in `commands`.
COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "run": ("print one answer", _run),
    "chat": ("hold a conversation in the terminal", _chat),
    "serve": ("serve one model over HTTP, or all that are pulled", _serve),
    "bench": ("measure speed, beside this machine's ceilings", _report),
    "plan": ("say whether a model fits and where every byte would go, without downloading it", _plan),
    "pull": ("download a model, and convert it if need be", model_flags.pull),
    "list": ("list the models that are downloaded or converted, with their sizes", model_flags.list_models),
    "rm": ("delete downloaded or converted models", model_flags.rm),
    "cache": ("list or clear the conversations that the prompt cache keeps on disk", _cache),
    "doctor": ("check this machine, and say which Flash-Next file suits it", model_flags.doctor),
}


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from outcrop.version import version

        print(f"outcrop {version()}")
        parser.exit()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Options that were not given are absent from the result. `unneeded` lists llama-server's ignored flags."""
    words = list(sys.argv[1:] if argv is None else argv)
    chosen = words[0] if words else ""
    about = "Runs mixture-of-experts models far larger than the graphics card."
    parser = argparse.ArgumentParser("outcrop", description=about, allow_abbrev=False)
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, add_flags) in COMMANDS.items():
        sentence = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=sentence, allow_abbrev=False)
        if name == chosen:
            add_flags(command)
            return _parse_command(command, name, words[1:])
    if chosen and not chosen.startswith("-"):
        parser.error(mistakes.unknown_command(chosen, COMMANDS))
    return parser.parse_args(words)


def _parse_command(parser: argparse.ArgumentParser, command: str, words: list[str]) -> argparse.Namespace:
    unneeded: list[str] = []
    if command == "serve":
        words, unneeded = llama_flags.translate(words, os.environ)
    # Flags may stand between the model and the prompt. The parser for that would overlook a `--`.
    literal_words: list[str] = []
    if command == "run" and "--" in words:
        end = words.index("--")
        literal_words = words[end + 1 :]
        words = words[:end]
    parse_known = parser.parse_known_args if "--" in words else parser.parse_known_intermixed_args
    args, unknown = parse_known(words, argparse.Namespace(command=command, unneeded=unneeded))
    if unknown:
        parser.error(mistakes.unknown_words(unknown, parser))
    if "first_word" in args:
        _assign_words(parser, args, literal_words)
    elif command == "serve" and args.model is None:
        args.model = os.environ.get("OUTCROP_MODEL") or None
    return args


def _assign_words(parser: argparse.ArgumentParser, args: argparse.Namespace, literal_words: list[str]) -> None:
    """The first word is the model, unless -m names that, or OUTCROP_MODEL does and the word can be a prompt."""
    takes_prompt = "prompt" in args
    words = [word for word in (args.first_word, getattr(args, "prompt", None)) if word is not None] + literal_words
    from_variable = os.environ.get("OUTCROP_MODEL")
    if args.model is None and from_variable and len(words) <= takes_prompt:
        args.model = from_variable
    if args.model is None:
        if not words:
            parser.error("name a model: a GGUF file, a folder, or owner/repo[:quant]")
        args.model = words.pop(0)
    if len(words) > takes_prompt:
        parser.error(f"unrecognized arguments: {words[-1]}" + (". Put the prompt in quotes." if takes_prompt else ""))
    try:
        args.prompt = _text(words[0]) if words else ""
    except argparse.ArgumentTypeError as error:
        parser.error(f"argument PROMPT: {error}")
