"""The page's Markdown renderer, in the browser."""

import random

import pytest

EXAMPLES = {
    "# A\n## B": "<h3>A</h3><h4>B</h4>",
    "a\r\nb\r\n\r\n---": "<p>a\nb</p><hr>",
    "*a **b** c* ***d*** ~~e~~": "<p><em>a <strong>b</strong> c</em> <strong><em>d</em></strong> <del>e</del></p>",
    "**a *b*** _c_": "<p><strong>a <em>b</em></strong> <em>c</em></p>",
    r"2 * 3 * 4, snake_case_name, \*x\*, **open": "<p>2 * 3 * 4, snake_case_name, *x*, **open</p>",
    "`*a*` ``b`c``": "<p><code>*a*</code> <code>b`c</code></p>",
    "- a\n  - b\n\n3. c": '<ul><li><p>a</p><ul><li><p>b</p></li></ul></li></ul><ol start="3"><li><p>c</p></li></ol>',
    "1. a\n\n   b\n\n2. c\n\nd": '<ol start="1"><li><p>a</p><p>b</p></li><li><p>c</p></li></ol><p>d</p>',
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "a | b\n-|-:\nc \\| d | e": '<div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
    '<tbody><tr><td>c | d</td><td class="right">e</td></tr></tbody></table></div>',
}
CODE = {"````md\n```\na\n```\n````": "```\na\n```", "1. x\n   ```c\n   /* a\n\n     b": "/* a\n\n  b"}
PIECES = [*"*_`~|->#[]()\\!\n\n\n  a", "```", "**", "1. ", "- ", "|-|", "```js\n", "mailto:a", '"', "//", "<b>", "\t"]


@pytest.fixture
def rendered(serve, visit):
    """Renders the texts in turn into one node, and gives a property of that, or of its first `inner`."""
    page = visit(serve(None))
    script = """async ([texts, inner, property]) => {
      const { render } = await import("./web/markdown.js"), node = document.createElement("div");
      for (const text of texts) render(node, text);
      return (inner ? node.querySelector(inner) : node)[property];
    }"""
    return lambda *texts, inner="", prop="innerHTML": page.evaluate(script, [[*texts], inner, prop])


def test_examples(rendered):
    assert {text: rendered(text) for text in EXAMPLES} == EXAMPLES
    assert {text: rendered(text, inner="pre", prop="textContent") for text in CODE} == CODE
    for text in ("(see http://localhost/a_(b)_c).", '[x](http://localhost/a_(b)_c "title")'):
        assert rendered(text, inner="a", prop="href") == "http://localhost/a_(b)_c"


def test_streaming_ends_as_the_whole_text_would_and_loses_no_letter(rendered):
    chance = random.Random(0)
    for _ in range(150):
        text = "".join(chance.choices([*PIECES, "Z", "Z"], k=60))
        assert rendered(*(text[:end] for end in range(len(text) + 1))) == (whole := rendered(text)), text
        assert whole.count("Z") >= text.count("Z"), text


def test_floods_of_marks_end(rendered):
    for piece in ("> ", "- ", "[", "*a ", "**a ", "*a** ", "` ``", "_a ", "[a](", "|", " "):
        assert "Z" in rendered(f"{piece * 20_000}Z", prop="textContent")
