"""Markdown as a tree of plain data, which `web/markdown.js` turns into nodes.

A node is a string, or a list of a tag, its attributes and its children. No HTML is written or parsed, so HTML in the
text stays text.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType
from pygments.util import ClassNotFound

from outcrop.server.markdown import literals, maths

Element = list[Any]
Node = str | Element

MAX_DEPTH = 40
MAX_COLOURED_CHARACTERS = 50_000
LINK_SCHEMES = ("http://", "https://", "mailto:")
# The page's own headings are of levels 1 and 2.
TAGS = {"h1": "h3", "h2": "h4", "h3": "h5", "h4": "h6", "h5": "h6", "s": "del"}
# The CSS class for each kind of Pygments token, which includes its subkinds.
COLOURS = {
    Comment: "comment",
    String: "string",
    Number: "number",
    Keyword: "keyword",
    Operator.Word: "keyword",
    Name.Function: "call",
    Name.Builtin: "call",
    Name.Tag: "call",
    Generic.Inserted: "string",
    Generic.Deleted: "keyword",
}


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("gfm-like", {"html": False, "maxNesting": MAX_DEPTH})
        # These two would hide what the model wrote: a line like "[1]: address", and the spelling of "&lt;".
        self.disable(["reference", "entity"])
        self.inline.ruler.before("escape", "maths", maths.inline_rule)
        self.inline.ruler.before("escape", "backslash", literals.backslash_rule)
        self.inline.ruler.before("emphasis", "operator", literals.operator_rule)
        self.block.ruler.before("lheading", "maths", maths.block_rule, {"alt": ["paragraph"]})
        assert self.linkify
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # Otherwise "main.py" would be an address.

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(LINK_SCHEMES)

    def normalizeLinkText(self, link: str) -> str:
        return link


_PARSER = _Parser()


def blocks(text: str) -> list[dict[str, Any]]:
    """Each top-level block, as the `line` on which it starts and its `node`. Lines must end in "\\n"."""
    lines = text.split("\n")
    found = []
    for tokens in _top_level(_PARSER.parse(text)):
        assert tokens[0].map
        first_line, end_line = tokens[0].map
        source = "\n".join(lines[first_line:end_line])
        node = _nodes(tokens, depth=0)[0] if _is_complete(tokens, source) else ["p", {"class": "plain"}, source]
        found.append({"line": first_line, "node": node})
    return found


def _top_level(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    start = 0
    for index, token in enumerate(tokens):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start : index + 1]
            start = index + 1


def _is_complete(tokens: Sequence[Token], source: str) -> bool:
    """The parser drops a row's cells beyond the header's, and whatever is nested too deeply."""
    kept = "".join(token.content + token.info for token in tokens)
    return sum(map(str.isalnum, kept)) >= sum(map(str.isalnum, source))


def _nodes(tokens: Sequence[Token], depth: int) -> list[Node]:
    """Emphasis can nest without end, so elements below twice `MAX_DEPTH` are left out, and their children move up."""
    root: list[Node] = []
    parents = [root]
    for token in tokens:
        if token.nesting < 0:
            parents.pop()
        elif token.nesting == 0:
            parents[-1].extend(_leaves(token, depth + len(parents)))
        elif depth + len(parents) > 2 * MAX_DEPTH:
            parents.append(parents[-1])
        else:
            element: Element = [TAGS.get(token.tag, token.tag), _attributes(token)]
            parents[-1].append(element)
            parents.append(element)
    return root


def _attributes(token: Token) -> dict[str, Any]:
    if token.type == "link_open":
        return {"href": token.attrs["href"], "title": token.attrs.get("title")}
    if token.type == "ordered_list_open":
        return {"start": token.attrs.get("start", 1)}
    if "style" in token.attrs:  # Only a table's cell has one.
        return {"class": str(token.attrs["style"]).removeprefix("text-align:")}
    return {}


def _leaves(token: Token, depth: int) -> list[Node]:
    match token.type:
        case "inline":
            return _nodes(token.children or [], depth)
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "hr":
            return [["hr", {}]]
        case "maths":
            return [maths.formula(token.content)]
        case "code_inline":
            return [["code", {}, token.content]]
        case "fence" | "code_block":
            info = token.info.strip()
            return [["pre", {"info": info}, *_coloured(token.content.removesuffix("\n"), info)]]
        case "image":  # It becomes a link, since loading it would tell its host of the conversation.
            address = str(token.attrs["src"])
            return [["a", {"href": address, "title": token.attrs.get("title")}, token.content or address]]
        case _:
            return [token.content] if token.content else []


def _coloured(code: str, info: str) -> list[Node]:
    lexer = _lexer(info.split()[0].lower()) if info else None
    if lexer is None or len(code) > MAX_COLOURED_CHARACTERS:
        return [code]
    # Many lexers need every line to end in a newline.
    tokens = list(lexer.get_tokens(code + "\n"))
    if "".join(text for _, text in tokens) != code + "\n":
        return [code]
    last_kind, last_text = tokens.pop()
    tokens.append((last_kind, last_text.removesuffix("\n")))
    nodes: list[Node] = []
    for colour, run in groupby(tokens, key=lambda token: _colour(token[0])):
        text = "".join(text for _, text in run)
        nodes.append(["span", {"class": colour}, text] if colour else text)
    return nodes


@lru_cache(maxsize=256)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


@lru_cache(maxsize=256)
def _colour(kind: _TokenType) -> str | None:
    """That of the kind itself, or else of its nearest parent."""
    return next((COLOURS[each] for each in reversed(kind.split()) if each in COLOURS), None)
