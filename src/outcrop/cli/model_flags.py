"""The flags of the commands that choose, fetch and delete models. See `arguments` for why imports are late."""

import argparse

COMPANIONS = ("mtp", "mmproj", "no_mmproj")
MAX_GIB = 65536


def another_pc(parser: argparse.ArgumentParser, with_card: bool = False) -> None:
    """`plan` already has --vram-budget-gib among the engine's options."""
    group = parser.add_argument_group("another PC")
    group.add_argument("--ram-gib", type=_gib, metavar="F", help="imagine a PC with this much free RAM")
    if with_card:
        card = "imagine a card with this much free VRAM; 0 is none"
        group.add_argument("--vram-budget-gib", type=_gib_or_zero, metavar="F", help=card)


def doctor(parser: argparse.ArgumentParser) -> None:
    another_pc(parser, with_card=True)


def pull(parser: argparse.ArgumentParser) -> None:
    from outcrop.cli import flags
    from outcrop.config import Config

    parser.add_argument("model", metavar="MODEL", help="owner/repo[:quant] on Hugging Face, or a folder of safetensors")
    flags.add(parser.add_argument_group("engine"), {name: Config.declared()[name] for name in COMPANIONS})


def list_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON array")


def rm(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="a name that `outcrop list` shows")
    original = "delete only the safetensors that it was converted from; the conversion still runs"
    parser.add_argument("--original", action="store_true", help=original)


def _gib(text: str, least: float = 0.001) -> float:
    try:
        if least <= float(text) <= MAX_GIB:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected GiB as a number from {least:g} to {MAX_GIB:,}, like 32, not {text!r}")


def _gib_or_zero(text: str) -> float:
    return _gib(text, least=0)
