"""Markup is a dialect's fixed text, as its template writes it. The parser and the grammar both derive from that."""

import re

NAME = "\0"  # Markup has this where the tool's name goes.
ID = "\1"  # Markup has this where an id goes that the model made up.
NAME_CHARACTER = r"[\w.:/-]"
MAX_NAME = 256


def words(markup: str) -> list[str]:
    """The pieces of markup between which any white space, or none, may stand."""
    return re.findall(r"[{}:,]|[^\s{}:,]+", markup)


def pattern(*alternatives: str) -> str:
    """A regular expression for any of these pieces of markup. The group `name` is the tool's name."""
    # The look-ahead keeps a name that is still being written from counting as complete.
    name = rf"(?P<name>{NAME_CHARACTER}{{1,{MAX_NAME}}}+)(?=[\s\S])"
    spaced = (r"\s*".join(map(re.escape, words(markup))) for markup in alternatives)
    either = "|".join(spaced).replace(NAME, name).replace(ID, rf"[\w-]{{0,{MAX_NAME}}}")
    return f"(?:{either})"
