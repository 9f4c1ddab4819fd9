"""Which schemas and grammars are taken, and what they then allow."""

import json

import pytest
from support.chatting import ask, refused, tool

from outcrop.chat.answer.limits import MAX_CHAIN, MAX_NESTING, MAX_PROPERTIES
from outcrop.chat.conversation import Constraint
from outcrop.errors import RequestError

NUMBER = {"type": "number"}
A, B = ({"type": "object", "properties": {key: NUMBER}} for key in "ab")
USES = ["answer", "strict answer", "tool", "strict tool", "XML tool"]


@pytest.fixture(params=USES)
def use(request):
    return request.param


@pytest.fixture
def fits(load, use):
    """Whether the mask lets a value of a schema through, as the answer or as a tool's argument."""
    runtime = load("qwen-coder" if use == "XML tool" else "smollm")

    def fits(schema, value):
        text = json.dumps(value)
        if "answer" in use:
            return (
                refused(runtime, ask(constraint=Constraint("json_schema", schema, strict="strict" in use)), text)
                is None
            )
        declared = tool("f", x={key: each for key, each in schema.items() if key != "$defs"})
        declared["function"]["parameters"]["$defs"] = schema.get("$defs", {})
        declared["function"]["strict"] = "strict" in use
        call = f'<tool_call>\n{{"name": "f", "arguments": {{"x": {text}}}}}\n</tool_call>'
        if use == "XML tool":
            call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
        return refused(runtime, ask(tools=[declared]), call) is None

    return fits


def test_a_schema_that_lists_properties_gets_no_others(fits):
    tree = {"type": "object", "properties": {"a": NUMBER, "left": {"$ref": "#/$defs/tree"}}}
    for schema, allowed, other in [
        (A, {"a": 1}, {"a": 1, "z": 1}),
        ({"type": "array", "items": A}, [{"a": 1}], [{"z": 1}]),
        ({"anyOf": [A, B]}, {"b": 1}, {"a": 1, "b": 1}),
        ({"allOf": [{"$ref": "#/$defs/a"}, B], "$defs": {"a": A}}, {"a": 1, "b": 1}, {"a": 1, "z": 1}),
        (A | {"anyOf": [{"required": ["a"]}, B | {"required": ["b"]}]}, {"a": 1, "b": 1}, {"a": 1, "z": 1}),
        ({"$ref": "#/$defs/tree", "$defs": {"tree": tree}}, {"left": {"left": {}}}, {"left": {"z": 1}}),
        (A | {"required": ["c"]}, {"a": 1, "c": 1}, {"a": 1, "c": 1, "z": 1}),
        (A | {"additionalProperties": NUMBER}, {"a": 1, "z": 1}, {"z": "text"}),
    ]:
        assert (fits(schema, allowed), fits(schema, other)) == (True, False), schema
    assert fits({"type": "object"}, {"z": 1}) and fits({"type": "object", "properties": {}}, {"z": 1})


def test_an_unknown_format_is_taken_and_logged(fits, use, caplog):
    schema = {"type": "array", "items": {"type": "string", "format": "file-path"}}
    assert (fits(schema, ["a"]), fits(schema, [1]), caplog.text.count("format 'file-path'")) == (True, False, 1)
    is_free = use in ("tool", "XML tool")  # Nothing demands these calls, so the model's own value stands.
    assert fits({"type": "array", "items": {"type": "string", "format": "uuid"}}, ["z"]) == is_free


@pytest.mark.parametrize(
    ("more", "named"), [({"uniqueItems": True}, "uniqueItems"), ({"items": {"pattern": "^(?!x)"}}, "pattern")]
)
def test_a_keyword_that_cannot_be_enforced_is_logged_or_if_strict_refused(fits, use, caplog, more, named):
    schema = {"type": "array", **more}
    if "strict" in use:
        with pytest.raises(RequestError, match="cannot be enforced"):
            fits(schema, ["a"])
    else:
        assert (fits(schema, ["a"]), fits(schema, {}), named in caplog.text) == (True, False, True)


def test_schemas_at_the_limits_work(fits, caplog):
    wide = {"type": "object", "properties": {f"key{n}": NUMBER for n in range(MAX_PROPERTIES)}}
    assert (fits(wide, {"key5": 1, "key599": 2, "key1999": 3}), fits(wide, {"key5": "a"})) == (True, False)
    deep, value = NUMBER, 1
    for _ in range(MAX_NESTING - 3):
        deep, value = {"type": "array", "items": deep}, [value]
    assert (fits(deep, value), fits(deep, [1])) == (True, False)
    links = MAX_CHAIN // 3
    chain = {str(n): {"type": "object", "properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(links)}
    chained = {"$ref": "#/$defs/0", "$defs": chain | {str(links): NUMBER}}
    assert (fits(chained, {"a": {"a": {}}}), fits(chained, {"a": 1})) == (True, False)
    flat = {str(n): {"const": n} for n in range(1500)}
    many = {"anyOf": [{"type": "null"}, {"type": "object", "properties": {n: {"$ref": f"#/$defs/{n}"} for n in flat}}]}
    assert (fits(many | {"$defs": flat}, {"1400": 1400}), fits(many | {"$defs": flat}, {"7": 8})) == (True, False)
    assert not caplog.text


def test_a_schema_past_a_limit_is_refused_before_the_answer(load):
    wide = {"type": "object", "properties": {f"key{n}": NUMBER for n in range(MAX_PROPERTIES + 1)}}
    deep = json.loads('{"items": ' * MAX_NESTING + "{}" + "}" * MAX_NESTING)
    for schema, limit in [(wide, "over 2,000 properties"), (deep, "over 100 levels")]:
        with pytest.raises(RequestError, match=limit):
            load("smollm").prepare_chat(ask(constraint=Constraint("json_schema", schema)))


@pytest.mark.parametrize("arrow", ["::=", ":"], ids=["GBNF", "Lark"])
def test_flat_grammars_do_not_count_as_nested(load, arrow):
    runtime, start = load("smollm"), "root" if arrow == "::=" else "start"
    urls = [f'"https://example.com/(a)?q=[{n}]*"' for n in range(1001)]
    rules = "".join(f"\nu{n} {arrow} {url}" for n, url in enumerate(urls))
    for body in (" | ".join(urls), " | ".join(f"u{n}" for n in range(1001)) + rules):
        asked = ask(constraint=Constraint("grammar", f"{start} {arrow} {body}"))
        assert refused(runtime, asked, "https://example.com/(a)?q=[1000]*") is None
        assert refused(runtime, asked, "https://example.org") == "org"
