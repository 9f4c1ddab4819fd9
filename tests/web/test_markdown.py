"""The page's Markdown: the server's tree, its worker, and the view in the browser."""

import random
import re

import httpx
import pytest
from support.scripted import PATIENCE

from outcrop.server.markdown import route, worker
from outcrop.server.markdown.tree import blocks

EXAMPLES = {
    "# A\n## B": "<h3>A</h3><h4>B</h4>",
    "a\r\nb\r\n\r\n---": "<p>a\nb</p><hr>",
    "*a **b** c* ***d*** ~~e~~": "<p><em>a <strong>b</strong> c</em> <em><strong>d</strong></em> <del>e</del></p>",
    "**a *b*** _c_": "<p><strong>a <em>b</em></strong> <em>c</em></p>",
    r"2 * 3 * 4, snake_case_name, \*x\*, **open": "<p>2 * 3 * 4, snake_case_name, *x*, **open</p>",
    "`*a*` ``b`c`` main.py": "<p><code>*a*</code> <code>b`c</code> main.py</p>",
    "- a\n  - b\n\n3. c": '<ul><li><p>a</p><ul><li><p>b</p></li></ul></li></ul><ol start="3"><li><p>c</p></li></ol>',
    "1. a\n\n   b\n\n2. c\n\nd": '<ol start="1"><li><p>a</p><p>b</p></li><li><p>c</p></li></ol><p>d</p>',
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "a | b\n-|-:\nc \\| d | e": '<div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
    '<tbody><tr><td>c | d</td><td class="right">e</td></tr></tbody></table></div>',
    "a | b\n-|-\nc | d | surplus": '<p class="plain">a | b\n-|-\nc | d | surplus</p>',
    r"**A**pple, **2*3*4**, snake\_case **C:\a\_b**": "<p><strong>A</strong>pple, <strong>2*3*4</strong>, "
    r"snake_case <strong>C:\a\_b</strong></p>",
    "[1]: note": "<p>[1]: note</p>",
}
CODE = {
    "````md\n```\na\n```\n````": "```\na\n```",
    "1. x\n   ```c\n   /* a\n\n     b": "/* a\n\n  b",
    "```py\n\n\tx = 1\n\n```": "\n\tx = 1\n",
}
# Each of these is shown just as it is.
VERBATIM = [
    "2*3*4, (a+b)*(c+d)*e, x[0]*y[1]*z and 2**n + 3**n",
    r"C:\Users\me\.ssh\_old\*.pub or D:\(x)\[y]\$z\ and C:\Program Files\_a_\#1",
    r"\\host\share\__pycache__\x, ..\_build\*, %TEMP%\~a and src\__init__.py",
    "C:\\dir\\\nand a shell's \\\nnext line",
    "$5 and $10, $5-$9, $HOME/bin:$PATH, ${a}/${b}",
    r"\(x^2 is not closed, \[1\] is no TeX, and \(\nosuch{x}\) and $\frac{a$ cannot be drawn",
]
FORMULAS = {
    r"So \(x^2\), *too*.": ("inline", "x2"),
    "So $a_1*b_1*c$": ("inline", "a1*b1*c"),
    r"\(50% < \text{a<b}\)": ("inline", "50%<a<b"),
    r"So \[\pi \le 4\]": ("block", "\u03c0\u22644"),
    "So:\n$$\na\n=\nb\n+ c\n$$\nOr": ("block", "a=b+c"),
    "1. So:\n   \\[\\begin{aligned}\n   a &= b \\\\\n   c &= d\\end{aligned}\n   \\]": ("block", "a=bc=d"),
    r"$\href{mailto:a}{b} \style{color:red}{c}$": ("inline", "bc"),
}
PIECES = [*"*_`~|->#[]()\\!\n\n\n  a", "```", "**", "1. ", "- ", "|-|", "```js\n", "mailto:a", '"', "//", "<b>", "\t"]
PIECES += ["$", "$$", "\\(", "\\)", "\\[", "\\]", "C:\\"]

# Each list of texts is shown in turn in a node of its own. The result is a property of that, or of its first `inner`.
SHOW = """async ([sequences, inner, property]) => {
  const { MarkdownView } = await import("./web/markdown.js");
  return Promise.all(sequences.map(async (texts) => {
    const node = document.createElement("div");
    const view = new MarkdownView(node);
    for (const text of texts) await view.show(text);
    return (inner ? node.querySelector(inner) : node)[property];
  }));
}"""
SKIP_PAUSES = """() => {
  const wait = setTimeout;
  window.setTimeout = (action, milliseconds) => wait(action, milliseconds < 1000 ? 0 : milliseconds);
}"""


def random_texts(count, length):
    rng = random.Random(0)
    return ["".join(rng.choices([*PIECES, "Z", "Z", "\n\n"], k=length)) for _ in range(count)]


@pytest.fixture
def page(serve, visit):
    return visit(serve(None), "#/chat")


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node[2:]))


def find(node, tag):
    if isinstance(node, str):
        return []
    return [node] if node[0] == tag else [found for child in node[2:] for found in find(child, tag)]


def shown(page, texts, inner="", prop="innerHTML"):
    return dict(zip(texts, page.evaluate(SHOW, [[[text] for text in texts], inner, prop]), strict=True))


def test_examples(page):
    assert shown(page, EXAMPLES) == EXAMPLES
    assert shown(page, CODE, "pre", "textContent") == CODE
    links = ["(see http://localhost/a_(b)_c).", '[x](http://localhost/a_(b)_c "title")']
    assert set(shown(page, links, "a", "href").values()) == {"http://localhost/a_(b)_c"}
    assert [*shown(page, [r"\(x^2\)"], "msup", "namespaceURI").values()] == ["http://www.w3.org/1998/Math/MathML"]


@pytest.mark.parametrize("text", VERBATIM)
def test_arithmetic_paths_and_prices_keep_their_characters(text):
    (block,) = blocks(text)
    assert text_of(block["node"]) == text


@pytest.mark.parametrize("text", FORMULAS)
def test_tex_becomes_mathml_and_keeps_its_source(text):
    whole = ["div", {}, *(block["node"] for block in blocks(text))]
    (formula,) = find(whole, "span")
    (drawn,) = find(formula, "math")
    assert (drawn[1]["display"], text_of(drawn)) == FORMULAS[text]
    assert text_of(formula[-1]).split() == re.search(r"(?s)[\\$].*(\$|\\[])])", text)[0].split()
    assert "'href'" not in str(drawn) and "'style'" not in str(drawn)


def test_streaming_ends_as_the_whole_text_would(page):
    page.evaluate(SKIP_PAUSES)
    texts = [*random_texts(12, 60), "a\n\nb\n\n1. c\n\n2. d\n\ne\nf|g\n-|-x"]
    prefixes = [[text[:end] for end in [*range(1, len(text), 1 + len(text) // 30), len(text)]] for text in texts]
    assert page.evaluate(SHOW, [prefixes, "", "innerHTML"]) == [*shown(page, texts).values()]


def test_only_the_end_of_a_growing_text_is_sent_again_and_without_the_server_it_is_plain(page):
    sent = []
    page.on("request", lambda request: request.url.endswith("/markdown") and sent.append(request.post_data))
    page.evaluate(SHOW, [[["a\n\nb\n\nc\n\nd", "a\n\nb\n\nc\n\nde"]], "", "innerHTML"])
    assert sent == ["a\n\nb\n\nc\n\nd", "c\n\nde"]
    page.context.set_offline(True)
    assert shown(page, ["**a** <b>"]) == {"**a** <b>": '<p class="plain">**a** &lt;b&gt;</p>'}


def test_no_letter_is_lost():
    for text in random_texts(1000, 60):
        assert str(blocks(text)).count("Z") >= text.count("Z"), text


@pytest.mark.parametrize(
    "piece",
    [
        "> ",
        "- ",
        "[",
        "*a ",
        "**a ",
        "*a** ",
        "` ``",
        "_a ",
        "[a](",
        "|",
        " ",
        "*",
        "\\(",
        "\\[",
        "$$\n",
        "\\[\n",
        "C:\\",
    ],
)
def test_floods_of_marks_keep_the_text_within(piece):
    assert "Z" in str(blocks(f"{piece * 2000}Z{piece * 2000}"))


def test_a_text_that_is_too_long_or_too_slow_is_refused_and_the_next_is_served(serve, monkeypatch):
    with httpx.Client(base_url=serve(None).url, trust_env=False, timeout=PATIENCE) as client:
        assert client.post("/markdown", content="a" * (route.MAX_BYTES + 1)).status_code == 413
        with monkeypatch.context() as patch:
            patch.setattr(worker, "MAX_SECONDS", 0)
            laborious = "*a* " * (route.MAX_BYTES // 4)  # A short text could be done before the timer's thread runs.
            assert client.post("/markdown", content=laborious).status_code == 422
        assert client.post("/markdown", content="é").json() == [{"line": 0, "node": ["p", {}, "é"]}]
