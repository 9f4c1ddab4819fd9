import math

import numpy as np
import pytest
from support import scripted
from support.scripted import BOS, END, HI, START, THINK, WAIT, write_model

import outcrop
from outcrop.sampling import Sampling


@pytest.fixture
def stand_in(monkeypatch):
    return scripted.install(monkeypatch)


@pytest.fixture
def engine(stand_in, tmp_path):
    with outcrop.Engine(write_model(tmp_path / "m.gguf", {"tokenizer.ggml.add_bos_token": True})) as engine:
        yield engine


def text(chunks):
    return "".join(chunk.text for chunk in chunks)


def test_generate(engine, stand_in):
    stand_in.script = [*"é".encode(), START, THINK]
    *steps, last = engine.generate("hi")
    assert [(c.token, c.text) for c in steps] == [(0xC3, ""), (0xA9, "é"), (START, ""), (THINK, "<think>"), (END, "")]
    assert (last.token, last.finish_reason, last.timings.predicted_n) == (None, "eos", 5)
    assert stand_in.latest.runs[0].request.prompt == [BOS, HI]


def test_token_ids_are_taken_as_they_are(engine, stand_in):
    assert text(engine.generate(np.array([7, 96]), max_tokens=3)) == "abc"
    assert stand_in.latest.runs[0].request.prompt == [7, 96]


def test_chat_gets_the_bos_that_its_template_lacks(engine, stand_in):
    list(engine.chat([{"role": "user", "content": "hi"}], chat_template_kwargs={"thinking": True}, max_tokens=0))
    rendered = [START, *b"user\n", HI, END, 10, START, *b"assistant\n", THINK]
    assert stand_in.latest.runs[0].request.prompt == [BOS, *rendered]


def test_messages_may_come_from_an_iterator(engine, stand_in):
    list(engine.chat(iter([{"role": "user", "content": "hi"}]), max_tokens=0))
    assert HI in stand_in.latest.runs[0].request.prompt


def test_a_stop_string_cancels_and_hides_what_the_engine_ran_ahead_to(engine, stand_in):
    stand_in.script = [*b"ok HALT and more", WAIT]
    chunks = list(engine.generate("hi", stop="HALT"))
    assert (text(chunks), chunks[-1].finish_reason) == ("ok ", "stop")
    assert (chunks[-1].timings.predicted_n, chunks[-1].timings.predicted_ms) == (7, pytest.approx(120))


@pytest.mark.parametrize("read", [0, 1])
@pytest.mark.parametrize("close", [True, False])
def test_abandoning_an_answer_cancels_it(engine, stand_in, read, close):
    stand_in.script = [HI, WAIT]
    answer = engine.generate("hi")
    assert [next(answer).text for _ in range(read)] == ["hi"] * read
    assert not stand_in.latest.runs[0].cancelled.is_set()
    if close:
        answer.close()
    else:
        del answer
    assert stand_in.latest.runs[0].cancelled.is_set()


def test_tokens_that_the_file_suppresses_are_banned(stand_in, tmp_path):
    with outcrop.Engine(write_model(tmp_path / "m.gguf", {"tokenizer.ggml.suppress_tokens": [START, 9999]})) as engine:
        list(engine.generate("hi", max_tokens=0, logit_bias={1: 2}))
    assert stand_in.latest.runs[0].request.sampling.logit_bias == {1: 2, START: -math.inf}


def test_the_request_beats_the_file_which_beats_the_defaults(stand_in, tmp_path):
    keys = {"temp": 0.6, "top_k": -1, "top_p": 0.9, "min_p": "junk"}
    with outcrop.Engine(write_model(tmp_path / "m.gguf", {f"general.sampling.{k}": v for k, v in keys.items()})) as it:
        list(it.generate("hi", max_tokens=0, temperature=0, top_p=None, seed=5, logit_bias={1: 2}, ignore_eos=True))
    expected = Sampling(temperature=0, top_k=0, top_p=0.9, seed=5, logit_bias={1: 2, END: -math.inf})
    assert stand_in.latest.runs[0].request.sampling == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.generate("x" * 700), "701 tokens.*512 tokens"),
        (lambda engine: engine.generate([]), "empty"),
        (lambda engine: engine.generate([{"role": "user"}]), r"chat\(\)"),
        (lambda engine: engine.generate("x", temp=1), "no option 'temp'.*temperature"),
        (lambda engine: engine.generate("x", max_tokens=-1), "max_tokens"),
        (lambda engine: engine.generate("x", stop=[1]), "^stop: "),
        (lambda engine: engine.generate("x", stop=5), "^stop: "),
        (lambda engine: engine.generate("x", max_tokens=2.5), "max_tokens"),
        (lambda engine: engine.generate(b"x"), "not bytes"),
        (lambda engine: engine.generate(None), "not NoneType"),
        (lambda engine: engine.generate(np.array([[7, 96]])), "not ndarray"),
        (lambda engine: engine.chat([{"role": "user"}], chat_template_kwargs="x"), "must be a mapping"),
        (lambda engine: engine.chat("hello"), "list like"),
        (lambda engine: engine.chat([]), "list like"),
        (lambda engine: engine.chat([{"role": "usr"}]), "role 'usr'"),
        (lambda engine: engine.chat([{"role": "user"}], tool_choice="required"), "tool_choice"),
        (lambda engine: engine.chat([{"role": "user"}], json_schema={"type": "rock"}), "json_schema cannot be"),
        (lambda engine: engine.chat([{"role": "user"}], reasoning_effort="huge"), "reasoning_effort"),
        (lambda engine: engine.chat([{"role": "user"}], reasoning_budget=-2), "reasoning_budget"),
    ],
)
def test_bad_requests_fail_at_the_call(engine, call, message):
    with pytest.raises(outcrop.RequestError, match=message):
        call(engine)


BAD_SAMPLING = {
    "temperature": (-1, math.nan, math.inf, "hot"),
    "top_k": (-1, 2.5),
    "top_p": (1.5,),
    "min_p": (-0.1,),
    "repeat_penalty": (0,),
    "frequency_penalty": (math.inf, 1001),
    "repeat_last_n": (-2, 2.5, math.inf),
    "seed": (0.5, [1]),
    "logit_bias": ({-1: 1}, {1: math.nan}, {"a": 1}, {1.5: 1}, {1: "x"}, [(1, 1)]),
}


def test_bad_sampling_values_are_named_and_numpy_numbers_are_taken(engine, stand_in):
    for name, values in BAD_SAMPLING.items():
        for value in values:
            with pytest.raises(outcrop.RequestError, match=f"^{name}: "):
                engine.generate("hi", **{name: value})
    numbers = {"temperature": np.float32(0.5), "top_k": np.int64(3), "logit_bias": {np.int32(1): np.float32(2)}}
    engine.generate("hi", max_tokens=np.int64(1), stop=("a", "b"), **numbers)
    (run,) = stand_in.latest.runs
    assert run.request.sampling == Sampling(temperature=0.5, top_k=3, logit_bias={1: 2})


def test_a_failure_is_raised_where_it_happens(engine, stand_in):
    stand_in.script = [HI, outcrop.OutcropError("out of memory")]
    answer = engine.generate("hi")
    assert next(answer).text == "hi"
    with pytest.raises(outcrop.OutcropError, match="out of memory"):
        next(answer)


def test_closing_ends_running_answers_and_refuses_new_ones(engine, stand_in):
    stand_in.script = [WAIT]
    answer = engine.generate("hi")
    engine.close()
    for use in (lambda: next(answer), lambda: engine.generate("hi")):
        with pytest.raises(outcrop.OutcropError, match="closed"):
            use()


def test_a_bad_tokenizer_is_refused_before_the_weights_load(stand_in, tmp_path):
    with pytest.raises(outcrop.ModelError, match=r"m\.gguf.*mystery"):
        outcrop.Engine(write_model(tmp_path / "m.gguf", {"tokenizer.ggml.pre": "mystery"}))
    assert stand_in.latest is None


def test_a_model_without_a_template_only_generates(stand_in, tmp_path):
    with outcrop.Engine(write_model(tmp_path / "m.gguf", {"tokenizer.chat_template": None}), threads=3) as engine:
        assert text(engine.generate("a", max_tokens=2)) == "bc"
        with pytest.raises(outcrop.RequestError, match="no chat template"):
            engine.chat([{"role": "user", "content": "hi"}])
    assert (stand_in.latest.config.threads, stand_in.latest.closed) == (3, True)


def test_text_is_realigned_and_marked_unless_it_opts_out(engine, stand_in):
    opening = [BOS, START, *b"system\nS", END, *b"\n"]
    asked = [*opening, START, *b"user\nQ", END, *b"\n"]
    said = [*asked, START, *b"assistant\nhi"]
    stand_in.cached = [(said[:-2], b"hi")]
    turns = {"system": "S", "user": "Q", "assistant": "hi"}
    messages = [{"role": role, "content": content} for role, content in [*turns.items(), ("user", "?")]]
    engine.chat(messages)
    engine.chat(messages, cache_prompt=False)
    engine.generate([*said[:-2], HI])
    warm, one_shot, ids = (run.request for run in stand_in.latest.runs)
    assert (warm.prompt[: len(said)], warm.root) == (said, len(opening))
    assert warm.turns == [len(asked), len(warm.prompt) - len(b"|assistant\n")]
    assert (one_shot.cache_prompt, HI in one_shot.prompt) == (False, True)
    assert (ids.prompt[-1], ids.root, ids.turns) == (HI, len(opening), [len(asked)])
    with pytest.raises(outcrop.RequestError, match="cache_prompt"):
        engine.generate("hi", cache_prompt="never")


def test_chat_gives_reasoning_and_calls_apart(engine, stand_in):
    stand_in.script = [THINK, *b'Hm.</think>So.<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>']
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}}]
    chunks = list(engine.chat([{"role": "user", "content": "hi"}], tools=tools))
    first, *_, last = deltas = [delta for chunk in chunks for delta in chunk.tool_calls]
    assert ("".join(c.reasoning for c in chunks), text(chunks), chunks[-1].finish_reason) == (
        "Hm.",
        "So.",
        "tool_calls",
    )
    assert (first.name, "".join(delta.arguments for delta in deltas), last.closed) == ("f", '{"a": 1}', True)
