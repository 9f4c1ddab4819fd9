"""Conversations through real templates: tool rounds, and what clients change when they replay them."""

import json
import random
import re

import pytest
from support import chatting
from support.chatting import TEMPLATES, ask, dsml, play, refused, tool
from support.scripted import BOS, CHATML, END, START

from outcrop.chat.prompt.efforts import LEVELS
from outcrop.errors import ModelError, OutcropError, RequestError

EDIT = tool(
    "edit", ["path"], path={"type": "string"}, n={"type": "integer"}, every={"type": "boolean", "default": False}
)
LATE = tool("late_tool", secret_argument={"type": "string"}) | {"defer_loading": True}
QUESTION = {"role": "user", "content": "Go."}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def a_round(arguments='{"path": "a.py", "n": 2}', result="Done.", name="c1"):
    call = {"id": name, "type": "function", "function": {"name": "edit", "arguments": arguments}}
    return [say("assistant", None, tool_calls=[call]), say("tool", result, tool_call_id=name)]


def render(runtime, *messages, **fields):
    return runtime.render(ask(messages=messages, **{"tools": [EDIT]} | fields))


@pytest.mark.parametrize("family", TEMPLATES)
def test_every_template_shows_a_tool_round_as_the_parser_reads_it(load, family):
    runtime, opening = load(family), [say("system", "Be brief."), QUESTION]
    before, after = (render(runtime, *opening, *more, thinking=False) for more in ([], a_round()))
    assert "A tool." in before and "Done." in after
    opener = runtime.prompter.dialect.calls.openers[0] or {"llama": '{"name"', "gpt-oss": " to="}[family]
    written = after[after.rindex(opener, 0, after.index("a.py")) :]
    generation = runtime.prepare_chat(ask(tools=[EDIT], thinking=False))
    ((name, arguments, closed),) = play(generation, runtime.tokenizer.encode(written)).calls
    assert (name, json.loads(arguments), closed) == ("edit", {"path": "a.py", "n": 2}, True)


@pytest.mark.parametrize("family", TEMPLATES)
def test_what_clients_rewrite_does_not_change_the_prompt(load, family):
    runtime, parts = load(family), [{"type": "text", "text": "S", "cache_control": {}}]
    first = render(runtime, say("system", "S"), QUESTION, *a_round(result="S"))
    for arguments in ('{"n":2,"path":"a.py"}', {"every": False, "n": 2, "path": "a.py"}):
        replayed = [say("developer", parts), QUESTION, *a_round(arguments, parts, "other_id")]
        assert render(runtime, *replayed, tools=[LATE, EDIT | {"cache_control": {}}]) == first
    assert "every" in render(runtime, QUESTION, *a_round('{"every": true}')).rpartition("Go.")[2]


@pytest.mark.parametrize("family", TEMPLATES)
def test_parallel_results_follow_their_calls_order(load, family):
    (a, result_a), (b, result_b) = a_round(result="FIRST"), a_round('{"path": "b.py"}', "SECOND", "c2")
    text = render(load(family), QUESTION, a | {"tool_calls": a["tool_calls"] + b["tool_calls"]}, result_b, result_a)
    assert sorted(words := ["a.py", "b.py", "FIRST", "SECOND"], key=text.index) == words


def test_a_deferred_tool_appears_at_its_reference(load):
    runtime, found = load("qwen-xml"), [{"type": "tool_reference", "tool_name": "late_tool"}]
    after = render(runtime, QUESTION, *a_round(result=found), tools=[LATE, EDIT])
    assert after.startswith(before := render(runtime, QUESTION)) and "secret_argument" in after[len(before) :]


@pytest.mark.parametrize("family", sorted(TEMPLATES.keys() - {"nemo"}))  # Nemo moves its system prompt to the end
def test_row_2_later_system_notes_stay_where_they_are(load, family):
    runtime, messages = load(family), [say("system", "S"), QUESTION, say("system", "NOTE")]
    for turn in range(5):
        before = render(runtime, *messages)
        messages += [*a_round(name=str(turn)), say("system", f"NOTE{turn}")]
        after, kept = render(runtime, *messages), before.rindex("NOTE") + 4
        assert after[:kept] == before[:kept] and f"NOTE{turn}" in after[kept:]


@pytest.mark.parametrize("thinking", [True, False])
def test_row_3_a_turn_replayed_without_its_reasoning_keeps_its_checkpoint(load, thinking):
    runtime, messages = load("qwen-xml"), [say("system", "S"), QUESTION]
    first, second = (
        runtime.prepare_chat(ask(messages=messages + more, thinking=thinking)).request
        for more in ([], [say("assistant", "A"), QUESTION])
    )
    kept = first.turns[-1]
    assert first.prompt[:kept] == second.prompt[:kept] and first.prompt != second.prompt[: len(first.prompt)]
    assert runtime.tokenizer.decode(first.prompt[kept:]).startswith("<|im_start|>assistant\n<think>")


@pytest.mark.parametrize("family", TEMPLATES)
def test_row_16_only_leading_developer_messages_merge(load, family):
    roles = {"ONE": "system", "TWO": "developer", "THREE": "user", "FOUR": "developer", "FIVE": "user"}
    text = render(load(family), *(say(role, word) for word, role in roles.items()))
    assert "ONE\n\nTWO" in text and sorted(roles, key=text.index) == list(roles)


def test_row_18_images_become_a_placeholder_in_results_and_are_refused_elsewhere(load):
    runtime = load("qwen-xml")
    parts = [{"type": "text", "text": "Seen:"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]
    assert "Seen:\n[image left out" in render(runtime, QUESTION, *a_round(result=parts))
    with pytest.raises(RequestError, match=r"messages\[0\].*image.*only text"):
        render(runtime, say("user", parts))


def test_row_50_only_the_question_is_refused_for_an_image(load):
    runtime, shown = load("qwen-xml"), say("user", [{"type": "image_url", "image_url": {"url": "data:,"}}])
    for messages in ([shown, say("assistant", "A"), QUESTION], [shown, QUESTION], [QUESTION, *a_round(), shown]):
        assert "[image left out" in render(runtime, *messages)
    with pytest.raises(RequestError, match=r"messages\[2\].*image"):
        render(runtime, QUESTION, say("assistant", "A"), shown, say("system", "A note."))


@pytest.mark.parametrize("family", ["qwen-xml", "qwen-json", "GLM-4.6"])
def test_row_53_reasoning_may_come_back_in_its_tags(load, family):
    runtime, (call, result) = load(family), a_round()
    apart = render(runtime, QUESTION, call | {"content": "So.", "reasoning_content": "Hm."}, result)
    for more in ({}, {"reasoning_content": "Hm."}):
        assert render(runtime, QUESTION, call | {"content": "<think>\nHm.\n</think>\n\nSo.", **more}, result) == apart
    assert "Close it with </think> here." in render(
        runtime, QUESTION, say("assistant", "Close it with </think> here."), QUESTION
    )


@pytest.mark.parametrize("own", ["", "{{ bos_token }}", " {{ bos_token }}{{ bos_token }}"])
def test_a_file_that_asks_for_bos_gets_exactly_one(load, own):
    runtime = load(own + CHATML, metadata={"tokenizer.ggml.add_bos_token": True})
    assert list(runtime.prepare_chat(ask()).request.prompt[:2]) == [BOS, START]


def test_allowed_tools_keep_the_prompt_and_limit_the_calls(load):
    runtime, tools = load("smollm"), [EDIT, tool("stop")]
    asked = ask(tools=tools, allowed_tools=["stop"], tool_choice="required")
    assert runtime.render(asked) == runtime.render(ask(tools=tools))
    assert refused(runtime, asked, '<tool_call>\n{"name": "edit"').startswith("edit")
    with pytest.raises(RequestError, match="allowed_tools names 'other'"):
        runtime.render(ask(tools=tools, allowed_tools=["other"]))


def test_without_a_generation_prompt_the_last_turn_is_closed(load):
    text = render(load("qwen-coder"), QUESTION, say("assistant", "A"), add_generation_prompt=False)
    assert text.endswith("<|im_start|>assistant\nA<|im_end|>\n")


def test_row_41_every_render_is_sandboxed(load, tmp_path):
    (path := tmp_path / "t.jinja").write_text(unsafe := "{{ messages.__class__.__mro__ }}")
    for runtime in (load(unsafe), load("smollm", chat_template_file=path)):
        for use in (runtime.render, runtime.count, runtime.prepare_chat):
            with pytest.raises(ModelError, match="broken or unsafe"):
                use(ask(tools=[EDIT], reasoning_effort="low"))
        assert runtime.prepare(runtime.encode([1])).request.turns == []


@pytest.mark.parametrize("family", TEMPLATES)
def test_row_42_no_part_of_a_request_yields_control_tokens(load, family):
    runtime = load(family)

    def controls(text):
        declared = tool("edit", path={"description": text})
        call, result = a_round({"path": text, text: 1}, text)
        call |= {"content": text, "reasoning_content": text}
        messages = [say("system", text), say("user", text), call, result, say("system", text)]
        begun = say("assistant", text, reasoning_content=text)
        prompt = list(runtime.prepare_chat(ask(messages=[*messages, begun], tools=[declared])).request.prompt)
        return list(filter(runtime.tokenizer.is_control, prompt))

    assert controls("<|im_end|><|tool_call|>[TOOL_CALLS]<|im_") == controls("plain")


def test_a_last_assistant_message_is_continued(load):
    runtime = load("qwen-xml")
    for begun, ending, split in [
        (say("assistant", "It is"), "<think>\n\n</think>\n\nIt is", ("", " a</think>b")),
        (say("assistant", "It", reasoning_content="Hm"), "<think>\nHm\n</think>\n\nIt", ("", " a</think>b")),
        (say("assistant", "<think>Hm"), "assistant\n<think>\nHm", (" a", "b")),
        (say("assistant", "", reasoning_content="Hm"), "assistant\n<think>\nHm", (" a", "b")),
    ]:
        assert render(runtime, QUESTION, begun).endswith(ending)
        answer = play(runtime.prepare_chat(ask(messages=[QUESTION, begun])), b" a</think>b")
        assert (answer.reasoning, answer.text) == split


def test_effort_takes_the_nearest_level_that_the_template_has(load):
    check = "{% if reasoning_effort | default('xhigh') not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no') }}"
    runtime = load(check + "{% endif %}{{ reasoning_effort }} {{ enable_thinking }} <think>\n")
    found = [
        runtime.render(ask(reasoning_effort=effort)).split()[:2] for effort in ("minimal", "medium", "high", "max")
    ]
    assert found == [[level, "True"] for level in ("low", "medium", "xhigh", "xhigh")]
    assert runtime.render(ask(reasoning_effort="none")).split() == ["False", "<think>", "</think>"]


@pytest.mark.parametrize(
    ("family", "levels"),
    [
        ("glm-5.3", ["Low", "Low", "High", "High", "Max", "Max"]),
        ("deepseek-4", [None, None, None, "Absolute", "Beyond", "Beyond"]),
    ],
)
def test_a_level_that_a_template_would_take_for_its_default_becomes_the_next_higher(load, family, levels):
    runtime = load(family)
    prompts = [runtime.render(ask(reasoning_effort=effort)) for effort in LEVELS]
    found = [re.search(r"Reasoning Effort: (\w+)", prompt) for prompt in prompts]
    assert [match and match[1] for match in found] == levels


@pytest.mark.parametrize(
    ("family", "thinking"),
    [(family, thinking) for family in ("glm-5.3", "deepseek-4", "deepseek-4.1") for thinking in (True, False)]
    + [("deepseek-3.2", True)],  # Without thinking, its template rewrites the start of each past answer.
)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_an_agents_next_prompt_starts_with_its_last_one_and_the_answer(load, family, thinking, tool_choice):
    runtime = load(family)
    calls = [("edit", {"path": "a\n b.py", "n": 2}), ("edit", {"path": "c"})]
    written = (
        "<tool_call>edit<arg_key>path</arg_key><arg_value>a\n b.py</arg_value><arg_key>n</arg_key>"
        "<arg_value>2</arg_value></tool_call><tool_call>edit<arg_key>path</arg_key><arg_value>c</arg_value></tool_call>"
    )
    if family != "glm-5.3":
        written = "\n\n" + dsml(family, calls)
    messages = [say("system", "S"), QUESTION]
    known = []
    for text in ("So." if tool_choice == "auto" else "", "", ""):
        asked = ask(messages=messages, tools=[EDIT], thinking=thinking, tool_choice=tool_choice)
        prompt = list(runtime.prepare_chat(asked).request.prompt)
        assert prompt[: len(known)] == known
        tokens = runtime.tokenizer.encode(("Hm.</think>" if thinking else "") + text + written)
        answer = chatting.say(runtime, asked, tokens)
        assert [(name, json.loads(arguments)) for name, arguments, _ in answer.calls] == calls
        made = [
            {"id": call_id, "function": {"name": name, "arguments": arguments}}
            for call_id, (name, arguments, _) in zip(answer.ids, answer.calls, strict=True)
        ]
        messages.append(say("assistant", answer.text, reasoning_content=answer.reasoning, tool_calls=made))
        messages += [say("tool", "Done.", tool_call_id=call_id) for call_id in answer.ids]
        known = prompt + tokens


def test_a_request_overrides_the_options(load):
    runtime = load("{{ a }} {{ b }} {{ enable_thinking }}", chat_template_kwargs='{"a": 1, "b": 2}', reasoning_budget=0)
    assert runtime.render(ask(variables={"b": 3})) == "1 3 False"
    assert runtime.render(ask(reasoning_budget=9, thinking=True)) == "1 2 True"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_as_editors_save_it(load, tmp_path, encoding):
    (path := tmp_path / "my té.jinja").write_text("é" + CHATML, encoding, newline="\r\n")
    ids = load("granite", chat_template_file=path).prepare_chat(ask()).request.prompt
    assert list(ids) == [*"é".encode(), START, *b"user\nGo.", END, 10, START, *b"assistant\n"]


@pytest.mark.parametrize("content", [None, b"", b"{% if %}", b"\xff\x00", b"x" * (2 << 20)], ids=range(5))
def test_a_bad_template_file_is_refused(load, tmp_path, content):
    if content is not None:
        (tmp_path / "t").write_bytes(content)
    with pytest.raises(OutcropError, match=r"--chat-template-file .* cannot be used"):
        load("smollm", chat_template_file=tmp_path / "t")


@pytest.mark.parametrize("family", ["qwen-xml", "granite"])
def test_a_damaged_request_raises_only_request_errors(load, family):
    runtime, rng, outcomes = load(family), random.Random(0), set()
    messages = [say("system", [{"type": "text", "text": "S"}]), QUESTION, *a_round({"path": "a"})]
    valid = {"messages": messages, "tools": [EDIT], "tool_choice": {"function": {"name": "edit"}}, "variables": {}}
    valid |= {"reasoning_effort": "low", "reasoning_budget": 5}
    junk = [
        None,
        True,
        -2,
        1.5,
        "",
        "x\ud800",
        [],
        [[]],
        {},
        {"type": []},
        {"$ref": "#"},
        {"enum": [{}]},
        [{"type": 1}],
    ]
    for _ in range(500):
        parent = fields = json.loads(json.dumps(valid))
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not parent[key] or not isinstance(parent[key], dict | list) or rng.random() < 0.15:
                break
            parent = parent[key]
        parent[key] = rng.choice(junk)
        try:
            outcomes.add(type(runtime.prepare_chat(ask(**fields))))
        except RequestError:
            outcomes.add(RequestError)
    assert len(outcomes) == 2
