"""Suggestions for commands, flags and variables that were mistyped."""

import argparse
import difflib
import os
from collections.abc import Iterable, Iterator, Sequence

OTHER_VARIABLES = ("OUTCROP_MODEL", "OUTCROP_HOME")


def _guess(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)), None)


def unknown_command(word: str, commands: Iterable[str]) -> str:
    guess = _guess(word, commands, cutoff=0.6)
    return f"there is no command {word!r}. " + (f"Did you mean {guess}?" if guess else "--help lists them.")


def unknown_words(words: Sequence[str], parser: argparse.ArgumentParser) -> str:
    problem = f"unrecognized arguments: {' '.join(words)}"
    known = [flag for flag in parser.format_help().replace(",", " ").split() if flag.startswith("--")]
    for word in words:
        if word.startswith("-") and (guess := _guess("--" + word.lstrip("-").partition("=")[0], known)):
            return f"{problem}. Did you mean {guess.rstrip('.;')}?"
    return problem


def variable_warnings() -> Iterator[str]:
    """A variable that is like none of ours may be the user's own."""
    given = [name for name in os.environ if name.startswith("OUTCROP_") and name not in OTHER_VARIABLES]
    if not given:
        return
    from outcrop.config import Config, Serving
    from outcrop.validation import variable_of

    known = [*OTHER_VARIABLES, *map(variable_of, Config.declared() | Serving.declared())]
    suffixes = {name.removeprefix("OUTCROP_"): name for name in known}
    for name in given:
        if name not in known and (guess := _guess(name.removeprefix("OUTCROP_").upper(), suffixes, cutoff=0.75)):
            yield f"{name} is not an option, and is ignored. Did you mean {suffixes[guess]}?"
