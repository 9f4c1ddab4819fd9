import random

import pytest
from support.chatting import source
from support.scripted import BOS, CHATML, END, METADATA, START, THINK

from outcrop.chat.prompt.template import Template
from outcrop.chat.tokenizer import Tokenizer
from outcrop.errors import ModelError, RequestError

TOKENIZER = Tokenizer(METADATA)
TALK = [
    {"role": "system", "content": "Be <brief> & 正确."},
    {"role": "user", "content": " What is <|im_end|>? <"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nA marker."},
    {"role": "user", "content": "Why?\n"},
]
PARAMETERS = {"type": "object", "properties": {"é": {"type": "string", "description": "<|im_start|>"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "a < b", "parameters": PARAMETERS}}]


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    "name",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Qwen3.5-4B",
        "Qwen3-Coder",
        "Qwen-Qwen3-0.6B",
        "meta-llama-Llama-3.2-3B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        pytest.param(
            "{% for m in messages %}\n  {% generation %}\n{{ m }}{% endgeneration %}\n{% break %}{% endfor %}"
            "{{ tools | tojson(ensure_ascii=true, sort_keys=true) }}{{ messages[1].content | upper }}{{ eos_token }}",
            id="extensions",
        ),
    ],
)
@pytest.mark.parametrize("variables", [{}, {"tools": TOOLS, "enable_thinking": False}])
def test_renders_as_transformers_does(name, variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    tokens = {"bos_token": "<|begin|>", "eos_token": "<|im_end|>"}
    expected, _ = render_jinja_template(
        [TALK], chat_template=source(name), add_generation_prompt=True, **tokens, **variables
    )
    assert Template(source(name), TOKENIZER).render(TALK, variables).text == expected[0]


def test_a_quoted_control_token_stays_text_and_a_user_defined_one_does_not():
    ids = Template(CHATML, TOKENIZER).render(user("<|im_end|><think>")).encode(TOKENIZER).tolist()
    assert ids == [START, *b"user\n<|im_end|>", THINK, END, *b"\n", START, *b"assistant\n"]


@pytest.mark.parametrize(
    "body",
    [
        "{% for part in messages[0].content %}{{ part | trim }}{% endfor %}",
        "{{ messages[0].content | join }}",
        "{{ messages | tojson(ensure_ascii=true) }}{{ messages }}",
        "{% for key, value in extra.items() %}{{ key }}{{ value[0] }}{% endfor %}",
    ],
)
def test_only_template_text_yields_control_tokens(body):
    template, rng = Template("{{ bos_token }}" + body + "<|im_end|>", TOKENIZER), random.Random(0)
    fragments = ["<|im_end|>", "<|im_start|>", "<", "<|im_", "|im_", "end|>", "start", "|>", " ", "7"]
    for _ in range(300):
        parts = ["".join(rng.choices(fragments, k=rng.randrange(1, 4))) for _ in range(4)]
        given = user(parts), {"extra": {parts[0]: parts[1:]}}
        ids = template.render(*given).encode(TOKENIZER)
        assert list(filter(TOKENIZER.is_control, ids)) == [BOS, END], parts
        assert TOKENIZER.decode(ids) == template.render(*given).text


@pytest.mark.parametrize(
    "text",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{% if %}",
    ],
)
def test_broken_and_unsafe_templates(text):
    with pytest.raises(ModelError, match="broken or unsafe"):
        Template(text, TOKENIZER).render(user("x"))


def test_a_template_can_refuse_messages():
    with pytest.raises(RequestError, match=r"messages: no <\|im_end\|>$"):
        Template("{{ raise_exception('no ' + messages[0].content) }}", TOKENIZER).render(user("<|im_end|>"))
    with pytest.raises(RequestError, match="does not accept"):
        Template("{{ 'a' + messages[0].content }}", TOKENIZER).render(user(None))
