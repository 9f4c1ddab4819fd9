"""Finds TeX in Markdown, and has latex2mathml turn it into MathML, which browsers draw without a script or a font."""

import re
from typing import Any
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

MAX_CHARACTERS = 4000
MAX_LINES = 100
MAX_DEPTH = 60
DISPLAY_CLOSERS = {"$$": "$$", "\\[": "\\]"}
INLINE = re.compile(
    r"""
      \\\( (?:(?!\\\()[^`])+? \\\)
    | \\\[ [^\\^_=+`]*+ (?!\\[\[\]]) (?:(?!\\\[)[^`])+? \\\]  # Without a sign of TeX, these are escaped brackets.
    | \$\$ [^$`]+ \$\$
    | (?<![0-9A-Za-z$]) \$ (?!\s) [^$`\n]+ (?<![\s\\]) \$ (?![0-9A-Za-z_({$])  # Neither prices nor a shell's variables.
    """,
    re.VERBOSE,
)
# The others could link, load or style. Browsers ignore some of these, and chat.css stands in for them.
ATTRIBUTES = {
    *("accent", "accentunder", "columnalign", "depth", "display", "displaystyle", "fence", "form", "height"),
    *("largeop", "linebreak", "linethickness", "lspace", "mathvariant", "maxsize", "minsize", "movablelimits"),
    *("notation", "rspace", "scriptlevel", "separator", "stretchy", "width"),
}
CHILD_COUNTS = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "msubsup": 3}
CHARACTER_REFERENCE = re.compile("&#x([0-9A-F]{4,5});")


def inline_rule(state: StateInline, silent: bool) -> bool:
    found = INLINE.match(state.src, state.pos, min(state.posMax, state.pos + MAX_CHARACTERS))
    if not found:
        return False
    if not silent:
        state.push("maths", "", 0).content = found[0]
    state.pos = found.end()
    return True


def block_rule(state: StateBlock, first_line: int, end_line: int, silent: bool) -> bool:
    """A formula on lines of its own, in which a line like "- x" or "=" would otherwise make a list or a heading."""
    start = state.bMarks[first_line] + state.tShift[first_line]
    closer = DISPLAY_CLOSERS.get(state.src[start : start + 2])
    if not closer or state.is_code_block(first_line):
        return False
    for line in range(first_line, min(end_line, first_line + MAX_LINES)):
        if state.isEmpty(line) or state.sCount[line] < state.blkIndent:
            return False
        text_start = start + 2 if line == first_line else state.bMarks[line]
        inside, closed, after = state.src[text_start : state.eMarks[line]].partition(closer)
        if after.strip() or inside.strip() == "\\[":
            return False
        if closed:
            if not silent:
                token = state.push("maths", "", 0)
                token.content = state.getLines(first_line, line + 1, state.blkIndent, False).strip()
                token.map = [first_line, line + 1]
                state.line = line + 1
            return True
    return False


def formula(source: str) -> list[Any]:
    """The node for TeX in its delimiters. What cannot be drawn whole is shown as it was written."""
    mark_length = 2 if source.startswith(("\\", "$$")) else 1
    tex = source[mark_length:-mark_length]
    tex = re.sub(r"(?<!\\)%", r"\\%", tex)  # A model means per cent. As a comment, it would hide the rest.
    tex = re.sub(r"(\\begin|\\end)\{aligned\}", r"\1{align*}", tex)  # The library knows only the second.
    display = "block" if source[:2] in DISPLAY_CLOSERS else "inline"
    try:
        if len(tex) > MAX_CHARACTERS or not tex.strip():
            raise ValueError("It is too long, or empty.")
        drawn = _node(convert_to_element(tex, display=display), depth=0)
    except Exception:  # The library's errors have no common base.
        return ["span", {"class": "plain"}, source]
    parts = ["span", {"class": "drawn"}, drawn], ["span", {"class": "source"}, source]
    return ["span", {"class": "maths", "title": source}, *parts]


def _node(element: ElementTree.Element, depth: int) -> list[Any]:
    written = element.text or ""
    is_unknown_command = element.tag == "mi" and re.match(r"\\[A-Za-z]", written)
    if is_unknown_command or depth > MAX_DEPTH or CHILD_COUNTS.get(element.tag, len(element)) != len(element):
        raise ValueError("A browser would not draw it as it was meant.")
    attributes = {name: value for name, value in element.attrib.items() if name in ATTRIBUTES}
    text = CHARACTER_REFERENCE.sub(lambda found: chr(int(found[1], 16)), written)
    if element.tag == "mi" and text != written and text.isascii():  # This is how the library writes \mathrm{d}.
        attributes["mathvariant"] = "normal"
    children = [_node(child, depth + 1) for child in element]
    return [element.tag, attributes, *([text] if text else []), *children]
