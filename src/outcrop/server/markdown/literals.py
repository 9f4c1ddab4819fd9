"""Rules that keep the asterisks of arithmetic and the backslashes of paths, which CommonMark would take for marks."""

import re

from markdown_it.rules_inline import StateInline

MAX_PATH = 260
# Scripts without spaces are left out, since their emphasis always stands between letters.
OPERAND = r"0-9A-Za-z\u00b2\u00b3\u00c0-\u052f"
OPERATOR = re.compile(rf"(?<=[{OPERAND})\]])\*\*?(?=[{OPERAND}(\[])")
# A drive, a share, a folder like ".." or "%TEMP%", or a backslash before what only a file's name would start with.
PATH_SIGN = re.compile(r"(?<!\w)[A-Za-z]:\\|(?<![^\s(\"'*])(?:\\\\\w|(?:\.\.?|~|%\w+%)\\)|\w\\(?:[^\W_]|__|\*?\.\w)")
REST_OF_PATH = re.compile(r"(?:\\\*+(?=[.\\\w])|[^\s`*\]])+")
ESCAPABLE = frozenset("*_`~|#$<>!+-.")


def _take(state: StateInline, text: str, silent: bool) -> bool:
    if not silent:
        state.pending += text
    state.pos += len(text)
    return True


def operator_rule(state: StateInline, silent: bool) -> bool:
    """Keeps the asterisks of 2*3*4 and x**2, unless they end bold text, as in **A**pple."""
    found = OPERATOR.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    previous = state.delimiters[-1] if state.delimiters else None
    if found[0] == "**" and previous and previous.length > 1 and previous.open:
        return False
    return _take(state, found[0], silent)


def backslash_rule(state: StateInline, silent: bool) -> bool:
    """Leaves a backslash to the rule for escapes only if it stands before one of Markdown's marks, outside a path."""
    source = state.src
    start = state.pos
    if source[start] != "\\":
        return False
    rest = REST_OF_PATH.match(source, start, min(state.posMax, start + MAX_PATH))
    assert rest
    before = source[max(start - MAX_PATH, 0) : start].rpartition("\n")[2]
    # A folder's name may have spaces, so the sign can be in an earlier word. Then this word has begun already.
    nearby = before if before[-1:].strip() else ""
    if PATH_SIGN.search(nearby + rest[0]):
        return _take(state, rest[0].rstrip("_~"), silent)
    following = source[start + 1 : min(start + 2, state.posMax)]
    if following in ESCAPABLE:
        return False
    return _take(state, f"\\{following}" if following in ("\\", "[", "]") else "\\", silent)
