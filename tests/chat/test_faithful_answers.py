"""Whatever valid answer a model means, the client gets exactly that. The model obeys the mask, as a real one must."""

import json
import random
import textwrap

import pytest
from support import chatting, scripted
from support.chatting import DSML, RESPELT, TEMPLATES, ask, dsml, play, say, tool
from support.scripted import END, permits

STRING = {"type": "string"}
SPAN = {"type": "object", "properties": {"start": {"type": "integer"}, "end": {"type": "integer"}, "note": STRING}}
EDITS = {"type": "array", "items": {"$ref": "#/$defs/span"}}
WRITE = tool("write", ["path", "content"], path=STRING, content=STRING, edits=EDITS, force={"type": "boolean"})
WRITE["function"]["parameters"]["$defs"] = {"span": SPAN}
TOOLS = [WRITE, tool("shell", ["command"], command=STRING), tool("stop")]

XML_EXAMPLE = "<tool_call>\n<function=shell>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>"
# Lines of files. Any number of them, in any order, can be told from the end of an argument.
LINES = [
    *("", " ", "\tpass", "é 中 🙂 \x7f", 'say("a\\n")', "null", "123", "}]", "```", "`", "a\r", "<think>"),
    *('  <parameter key="host">db</parameter>', "x</parameter>\ny", "</parameter>\nz", "</function>.", "</tool_call>"),
    *("<parameter=path>a</parameter>", "use <parameter=path> here\n.", "</parameter>\n</function>\n</tool_call>\nmore"),
    *(XML_EXAMPLE, '{"name": "stop", "arguments": {}}', "[TOOL_CALLS]stop[ARGS]{}", "<|tool_call|>"),
    *('a <|"|> b', "x</arg_value>y", "<tool_call|>", "<|message|>"),
]
DSML_PARAMETER = f'<{DSML}parameter name="path" string="true">a</{DSML}parameter>'
LINES += [DSML, DSML_PARAMETER, f"x</{DSML}parameter>y", f"</{DSML}parameter>\n</{DSML}invoke>\nmore"]
LINES += [dsml(family, [("shell", {"command": "ls"})]) for family in ("deepseek-4", "deepseek-4.1")]
FINAL = "<|channel|>final<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"
# What a model writes around its reasoning, after its family's prompt.
REASONING_TAGS = {
    "qwen-xml": ("", "\n</think>\n\n"),
    "qwen-json": ("<think>\n", "\n</think>\n\n"),
    "ministral": ("[THINK]", "[/THINK]"),
    "glm": ("", "</think>"),
    **dict.fromkeys(("glm-5.3", "deepseek-3.2", "deepseek-4", "deepseek-4.1"), ("", "</think>")),
    "glm-4.6": ("\n<think>", "</think>\n"),
    "gemma": ("<|channel>thought\n", "\n<channel|>"),
    "gpt-oss": ("<|channel|>analysis<|message|>", NEXT_MESSAGE),
}


def spaced(rng, value):
    """JSON with any key order, white space and escapes."""

    def space():
        return rng.choice(["", "", " ", "\n", "\n    ", "\t"])

    if isinstance(value, dict):
        members = [f"{spaced(rng, key)}{space()}:{space()}{spaced(rng, item)}" for key, item in value.items()]
        rng.shuffle(members)
        return "{" + ",".join(space() + member + space() for member in members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(space() + spaced(rng, item) + space() for item in value) + "]"
    return json.dumps(value, ensure_ascii=rng.random() < 0.3)


def bare(rng, value):
    """Gemma's notation, with any key order."""
    if isinstance(value, dict):
        members = [f"{key}:{bare(rng, item)}" for key, item in rng.sample(list(value.items()), len(value))]
        return "{" + rng.choice([",", ", "]).join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(bare(rng, item) for item in value) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def written(family, calls, rng=None, opener=True):
    """Calls as each family writes them, spelled out here so that they do not depend on the dialects."""
    rng = rng or random.Random(0)
    gap = rng.choice(["\n", "\n", "", "\n\n  "])

    def envelope(name, arguments, key="arguments"):
        return spaced(rng, {"name": name, key: arguments})

    def parameter(key, value):
        return f"<parameter={key}>\n{value if isinstance(value, str) else spaced(rng, value)}\n</parameter>{gap}"

    def function(name, arguments):
        parameters = [parameter(*each) for each in rng.sample(list(arguments.items()), len(arguments))]
        return f"<function={name}>\n{''.join(parameters)}</function>"

    def argument(key, value):
        text = value if isinstance(value, str) else spaced(rng, value)
        return f"<arg_key>{key}</arg_key>{gap}<arg_value>{text}</arg_value>{gap}"

    def glm_call(name, arguments):
        members = [argument(*each) for each in rng.sample(list(arguments.items()), len(arguments))]
        return f"<tool_call>{name}{gap}{''.join(members)}</tool_call>"

    tag = "<|tool_call|>" if family == "granite" else "[TOOL_CALLS]"
    if family in ("qwen-xml", "qwen-coder"):
        tag, text = "<tool_call>", "\n".join(f"<tool_call>{gap}{function(*call)}{gap}</tool_call>" for call in calls)
    elif family in ("qwen-json", "granite-4", "smollm"):
        tag, text = "<tool_call>", "\n".join(f"<tool_call>{gap}{envelope(*call)}{gap}</tool_call>" for call in calls)
    elif family.startswith("glm"):
        tag, text = "<tool_call>", gap.join(glm_call(*call) for call in calls)
    elif family.startswith("deepseek"):
        shuffled = [(name, dict(rng.sample(list(arguments.items()), len(arguments)))) for name, arguments in calls]
        text = dsml(family, shuffled, gap, lambda value: spaced(rng, value))
        tag = text[: text.index(">") + 1]
    elif family == "gemma":
        tag = "<|tool_call>"
        text = "".join(f"{tag}call:{name}{bare(rng, arguments)}<tool_call|>" for name, arguments in calls)
    elif family == "gpt-oss":
        ((name, arguments),) = calls
        recipient, channel = f" to=functions.{name}", "<|channel|>commentary"
        address = rng.choice([recipient + channel, channel + recipient])
        tag, text = "", f"{address}{rng.choice([' json', ' <|constrain|>json', ''])}<|message|>{spaced(rng, arguments)}"
    elif family in ("granite", "nemo"):
        text = f"{tag}[{f',{gap}'.join(envelope(*call) for call in calls)}]"
    elif family in ("mistral", "ministral"):
        text = "".join(f"{tag}{name}[ARGS]{spaced(rng, arguments)}" for name, arguments in calls)
    else:
        tag, text = "<|python_tag|>", "<|python_tag|>" + envelope(*calls[0], "parameters")
    return text if opener else text.removeprefix(tag).lstrip()


def any_call(rng):
    content = "\n".join(rng.choices(LINES, k=rng.randrange(5)))
    span = dict(rng.sample([("start", 1), ("end", -20), ("note", rng.choice(LINES))], rng.randrange(4)))
    optional = dict(rng.sample([("edits", [span, {}]), ("force", False)], rng.randrange(3)))
    write = ("write", {"path": "a b.py", "content": content, **optional})
    return rng.choice([write, write, write, ("shell", {"command": content}), ("stop", {})])


def any_prose(family, rng):
    example = written(family, [("shell", {"command": "git clean -fdx"})], rng)
    sentences = [
        "Plain words.",
        "A call starts with <tool_call> or [TOOL_CALLS], and ends with </tool_call>.",
        "Write `<tool_call>` and then <function=shell> and so on.",
        'It is like <tool_call>{"name": "shell", "arguments": {...}}</tool_call> in form.',
        "Each <parameter=command> ends with </parameter> as usual.",
        written(family, [("undeclared", {})], rng) + "\nis no tool of mine.",
        f"Never run this:\n```xml\n{example}\n```",
        f"1. Or this:\n\n   ~~~~\n{example}\n~~~\n{example}\n   ~~~~",
        f"Say `{' '.join(example.split())}` for that.",
        f"Say `` ` {' '.join(example.split())} `` for that.",
        "Press the ` key.",
        f'```python\ndef f():\n    """As in\n    ```\n{textwrap.indent(example, "    ")}\n    ```\n    """\n```',
        f"```diff\n- ```\n> ```\n{example}\n```",
        f"Never write {' '.join(example.split())} in a reply.",
        f"Or this:\n\n{textwrap.indent(example, '    ')}",
        "    return indented",
        '{"name": "Ada", "arguments": {"a": 1}}',
    ]
    return "\n\n".join(rng.sample(sentences, rng.randrange(4)))


def any_answer(family, rng):
    """The model's text, and what the client must get."""
    calls = [any_call(rng) for _ in range(rng.randrange(2 if family in ("llama", "gpt-oss") else 3))]
    prose = any_prose(family, rng)
    opening, closing = REASONING_TAGS.get(family, ("", ""))
    if closing.endswith(("]", ">")):  # No line begins after this tag.
        prose = prose.lstrip()
    reasoning = closing and f"I end with `{closing.strip()}`.\n{written(family, [any_call(rng)], rng)}\nOr not."
    header, separator = "", "\n\n"
    if family == "gpt-oss" and (prose or not calls):
        header, separator = FINAL.replace("final", "commentary") if calls else FINAL, NEXT_MESSAGE
    text = opening + reasoning + closing + header + prose
    if calls:
        text += separator * bool(prose) + written(family, calls, rng, opener=len(calls) > 1 or rng.random() < 0.7)
        text += rng.choice(["", "\n", " \n\n"])
    return text, (reasoning, prose, calls, "tool_calls" if calls else "eos")


@pytest.fixture(scope="module", params=TEMPLATES)
def family(request):
    return request.param


@pytest.fixture
def runtime(load, family):
    return load(family, words=PIECES)


# Tokens that reach across the borders of the markup, as real vocabularies have.
PIECES = ['":', '": {"', '{"', '"}', '"}}', "}}\n", "}\n</", ">\n", ">\n<", ">\n</", "\n</", "</", "=path", "=content"]
PIECES += ["parameter", "function", "\n\n", "``", "`<", ".\n\n", ">{", "[{", "}]", "]{", '",', " <", "{}", "tool_call>"]


def any_spelling(runtime, text, rng):
    """Tokens for this text. Control tokens are spelled out, as a model does that quotes one."""
    words = [word for word in runtime.tokenizer.special if word not in runtime.tokenizer.controls]
    tokens, at = [], 0
    while at < len(text):
        fitting = [word for word in words if text.startswith(word, at)]
        word = rng.choice(fitting) if fitting and rng.random() < 0.8 else text[at]
        tokens += [runtime.tokenizer.special[word]] if word in fitting else word.encode()
        at += len(word)
    return tokens


def received(answer):
    calls = [(name, json.loads(arguments) if closed else None) for name, arguments, closed in answer.calls]
    return answer.reasoning, answer.text, calls, answer.finish


def test_the_client_gets_exactly_what_the_model_meant(runtime, family):
    rng = random.Random(family)
    conversation = ask(tools=TOOLS, thinking=True if family.startswith(("gemma", "deepseek")) else None)
    for _ in range(25):
        text, meant = any_answer(family, rng)
        for tokens in (text.encode(), any_spelling(runtime, text, rng)):
            assert received(say(runtime, conversation, tokens)) == meant, text


@pytest.mark.parametrize("family", sorted(TEMPLATES.keys() - RESPELT))
def test_a_call_that_is_cut_anywhere_is_never_reported_with_other_arguments(runtime, family):
    rng = random.Random(family)
    content = "x\n</parameter>\ny</parameter>\n" + XML_EXAMPLE + "\nz"
    if family.startswith("deepseek"):
        example = dsml(family, [("shell", {"command": "ls"})])
        content = f"{example.splitlines()[2].partition('ls')[2]}y\n{example}\nz"
    arguments = {"path": "a", "content": content}
    tokens = any_spelling(runtime, written(family, [("write", arguments)], rng), rng)
    prompt = runtime.encode_chat(ask(tools=TOOLS, thinking=False))
    for cut in range(len(tokens)):
        for reason in ("limit", "eos"):
            _, _, calls, finish = received(play(runtime.prepare(prompt), tokens[:cut], reason))
            assert calls in ([], [("write", None)], [("write", arguments)])
            assert finish == "limit" or calls != [("write", None)]


def test_a_draft_sees_the_masks_that_the_answer_will(runtime, family):
    rng = random.Random(family)
    text, _ = any_answer(family, rng)
    tokens = any_spelling(runtime, text + written(family, [any_call(rng)], rng), rng)
    drafting, plain = (runtime.prepare_chat(ask(tools=TOOLS)).request.guide for _ in range(2))
    for start in range(0, len(tokens), 3):
        foreseen = [drafting.allowed(tokens[start : start + count]) for count in range(6)]
        for token, mask in zip(tokens[start : start + 3], foreseen, strict=False):
            assert str(plain.allowed()) == str(mask) and permits(mask, token)
            plain.accept(token)
            drafting.accept(token)


def xml_write(content, *more):
    parameters = [("path", "a"), ("content", content), *more]
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters)
    return f"<tool_call>\n<function=write>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    "text",
    [
        xml_write("a\n</parameter>\n<parameter=unknown>\nb"),
        xml_write("a\n</parameter>\n<parameter=path>\nb"),
        xml_write("<parameter=x>\n1\n</parameter>\n<parameter=force>\ntrue"),
        xml_write("<function=shell>\n<parameter=command>\nls"),
    ],
)
def test_a_value_that_reads_both_ways_is_never_reported_whole(load, text):
    assert received(say(load("qwen-coder"), ask(tools=TOOLS), text.encode()))[2:] == ([("write", None)], "limit")


def test_the_mask_still_helps_with_keys_and_types(load):
    runtime, asked = load("qwen-coder"), ask(tools=TOOLS)
    assert chatting.refused(runtime, asked, xml_write("a").replace("content", "text")).startswith("text")
    assert chatting.refused(runtime, asked, xml_write("a\nb", ("force", "yes"))).startswith("yes")
    assert chatting.refused(runtime, asked, xml_write("a", ("edits", '[{"other": 1}]'))).startswith("other")


@pytest.mark.parametrize("family", ["qwen-coder", "smollm", "mistral", "granite", "deepseek-4"])
def test_text_may_follow_a_call(load, family):
    call = ("shell", {"command": "ls"})
    text = f"First.\n{written(family, [call])}\nThen </parameter> more.\n{written(family, [call])}\nDone."
    answer = say(load(family), ask(tools=TOOLS), text.encode())
    assert received(answer) == ("", "First.\nThen </parameter> more.\nDone.", [call, call], "tool_calls")


@pytest.mark.parametrize(
    ("before", "after", "is_call"),
    [
        ("Never: ```xml\nls\n\n", "\n```", False),
        ("See: ```py\nf()\n```\n", "", True),
        ("```py\nf()```\n\n", "", True),
        ("```py\nf()\n```", "", True),
        ("```md\nUse ```py\n", "\n```", False),
        ("```markdown\n# T\n```sh\nls\n```\n```\nNow:\n", "", True),
        ("```markdown\n```sh\nls\n```\n", "\n```", False),
        ("> ```\n> ls\n\nNow:\n", "", True),
        ("I will run ", "", True),
        ("I will.\n    ", "", True),
        ("\n\n    ", "", True),
        ("Like <function=shell><parameter=x> so.\n" * 40, "", True),
    ],
)
def test_careless_markdown_neither_makes_a_call_nor_hides_one(load, before, after, is_call):
    text = before + XML_EXAMPLE + after
    meant = (before.rstrip(), [("shell", {"command": "ls"})]) if is_call else (text, [])
    assert received(say(load("qwen-coder"), ask(tools=TOOLS), text.encode()))[1:3] == meant


@pytest.mark.parametrize("family", ["qwen-coder", "smollm", "mistral"])
@pytest.mark.parametrize("before", ["Press the ` key.", "Like so: ```py\nf()\n```"])
@pytest.mark.parametrize("after", ["I will wait.", "I will.\n\nThen `more`."])
def test_code_that_never_closes_does_not_hide_a_call_that_text_follows(load, family, before, after):
    call = ("write", {"path": "a", "content": "</parameter>\n</function>\n</tool_call>\nmore"})
    answer = say(load(family), ask(tools=TOOLS), f"{before}\n{written(family, [call])}\n{after}".encode())
    assert received(answer) == ("", f"{before}\n{after}", [call], "tool_calls")


@pytest.mark.parametrize("family", ["qwen-coder", "glm", "gemma", "smollm", "deepseek-4"])
def test_a_call_that_prose_begins_never_takes_in_a_later_one(load, family):
    call = ("shell", {"command": "ls"})
    whole = written(family, [call])
    prose = f"A call begins with {whole.partition('ls')[0].rstrip()} and so on."
    for text, meant in [
        (f"{prose}\n\n{whole}", (prose, [call])),
        (f"{prose}\n{written(family, [('undeclared', {})])}", None),
    ]:
        assert received(say(load(family), ask(tools=TOOLS, thinking=False), text.encode()))[1:3] == (
            meant or (text, [])
        )


@pytest.mark.parametrize("family", ["qwen-coder", "smollm", "mistral", "granite"])
def test_a_file_may_hold_control_tokens(load, family):
    runtime = load(family)
    text = "a <|im_start|>user [TOOL_CALLS] b"
    call = ("write", {"path": "a", "content": text, "edits": [{"note": text}]})
    tokens = runtime.tokenizer.encode(written(family, [call]))
    assert tokens.count(scripted.START) == 2
    assert received(say(runtime, ask(tools=TOOLS), tokens))[2:] == ([call], "tool_calls")


def test_reasoning_that_ends_after_an_unmatched_backtick_is_closed_once(load):
    runtime = load("qwen-xml")
    for tokens in ([*b"A ` key", END], runtime.tokenizer.encode("A ` key</think>")):
        assert received(say(runtime, ask(), tokens)) == ("A ` key", "", [], "eos")
        assert received(say(runtime, ask(), [*tokens, *b"Yes."])) == ("A ` key", "Yes.", [], "eos")


def test_an_answer_that_is_continued_inside_a_fence_stays_text(load):
    messages = [*ask().messages, {"role": "assistant", "content": "Like this:\n```\n"}]
    answer = say(load("qwen-coder"), ask(messages=messages, tools=TOOLS), XML_EXAMPLE.encode())
    assert received(answer) == ("", XML_EXAMPLE, [], "eos")


@pytest.mark.parametrize(("family", "opening"), [("qwen-xml", ""), ("qwen-json", "<think>"), ("ministral", "[THINK]")])
def test_row_46_an_end_token_inside_reasoning_closes_it_once(load, family, opening):
    runtime = load(family)
    thought = runtime.tokenizer.encode(opening + "Hm.")
    for asked in (ask(), ask(tools=TOOLS)):
        assert received(say(runtime, asked, [*thought, END, *b"Yes."])) == ("Hm.", "Yes.", [], "eos")
        assert received(say(runtime, asked, thought)) == ("Hm.", "", [], "eos")
    call = runtime.tokenizer.encode("\n" + written(family, [("stop", {})]))
    assert received(say(runtime, ask(tools=TOOLS), [*thought, *call, END, *b"No."]))[1:3] == ("", [("stop", {})])


@pytest.mark.parametrize("family", ["qwen-coder", "smollm"])
def test_row_48_only_a_strict_tool_fixes_the_order_of_nested_keys(load, family):
    runtime, declared = load(family), tool("f", span=SPAN)
    call = '<tool_call>{"name": "f", "arguments": {"span": SPAN}}</tool_call>'
    if family == "qwen-coder":
        call = "<tool_call>\n<function=f>\n<parameter=span>\nSPAN\n</parameter>\n</function>\n</tool_call>"
    ordered, swapped = (call.replace("SPAN", span) for span in ('{"start":1,\n "end":2}', '{"end": 2, "start": 1}'))
    assert chatting.refused(runtime, ask(tools=[declared]), swapped) is None
    declared["function"]["strict"] = True
    assert chatting.refused(runtime, ask(tools=[declared]), ordered) is None
    assert chatting.refused(runtime, ask(tools=[declared]), swapped).startswith("start")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING | {"maxLength": 2}, "abcd"),
        (STRING | {"minLength": 9}, "abcd"),
        (STRING | {"pattern": "^[a-c]+$"}, "abcd"),
        (STRING | {"format": "date-time"}, "2026-01-02T03:04"),
        ({"type": "integer", "maximum": 600}, 900),
        ({"type": "integer", "minimum": 10}, 1),
        ({"type": "array", "minItems": 2}, [1]),
    ],
)
def test_a_bound_never_cuts_or_pads_a_value_unless_that_was_asked_for(load, schema, value):
    runtime = load("smollm")
    declared = tool("f", s=schema)
    text = f'<tool_call>\n{{"name": "f", "arguments": {{"s": {json.dumps(value)}}}}}\n</tool_call>'
    assert chatting.refused(runtime, ask(tools=[declared]), text) is None
    assert chatting.refused(runtime, ask(tools=[declared], tool_choice="required"), text)
    declared["function"]["strict"] = True
    assert chatting.refused(runtime, ask(tools=[declared]), text)


@pytest.mark.parametrize("tools", [(), TOOLS], ids=["no tools", "tools"])
def test_row_54_stop_strings_match_control_tokens(load, tools):
    runtime, tokens = load("qwen-coder"), [*b"One.\n", scripted.START, *b"user\nTwo."]
    for stop, text in [("<|im_start|>", "One.\n"), ("\n<|im_start|>user", "One."), ("<|im_start", "One.\n")]:
        answer = say(runtime, ask(tools=tools), tokens, stop=stop)
        assert (answer.text, answer.finish) == (text, "stop")
    for stop in ("<|im_start|>system", "start", None):
        assert say(runtime, ask(tools=tools), tokens, stop=stop).text == "One.\nuser\nTwo."
