import pytest
from support import chatting
from support.scripted import CHATML, METADATA, TOKENS

from outcrop.chat.prompt.template import Template
from outcrop.chat.tokenizer import Tokenizer
from outcrop.chat.turns import Turns

MORE = ["<|head|>", "<|body|>", "[INST]", "[/INST]"]
TOKENIZER = Tokenizer(
    METADATA
    | {
        "tokenizer.ggml.tokens": TOKENS + MORE,
        "tokenizer.ggml.token_type": METADATA["tokenizer.ggml.token_type"] + [3] * 4,
    }
)
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.revindex < 3 %}<think>\n"
    "{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>\n"
)
HEADERS = "{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n{{ m.content }}<|im_end|>{% endfor %}"
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% else %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
ROLES = ["system", *["user", "assistant"] * 2, "user"]


@pytest.mark.parametrize(
    ("source", "user", "assistant"),
    [
        (CHATML, "<|im_start|>user", "<|im_start|>assistant"),
        (THINKING, "<|im_start|>user", "<|im_start|>assistant"),
        (HEADERS + "<|head|>assistant<|body|>\n\n", "<|head|>user", "<|head|>assistant"),
        (BRACKETS, "[INST]", "[/INST]"),
    ],
)
def test_turns_are_found_by_the_templates_markers_and_not_by_quotes(source, user, assistant):
    template = Template(source, TOKENIZER)
    ids = template.render([{"role": role, "content": f"\nsee {user}\n{assistant}\n"} for role in ROLES]).encode(
        TOKENIZER
    )
    root, turns = Turns(template, TOKENIZER).find(ids)

    def opening(marker):
        return [
            i for i, t in enumerate(ids) if TOKENIZER.is_control(t) and TOKENIZER.decode(ids[i:]).startswith(marker)
        ]

    assert (root, turns, len(turns)) == (opening(user)[0], opening(assistant), 3)


@pytest.mark.parametrize(
    "source", [None, "{% broken", "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"]
)
def test_without_markers_there_are_no_turns(source):
    turns = Turns(source and Template(source, TOKENIZER), TOKENIZER)
    assert turns.find(TOKENIZER.encode("user: hi<|im_start|>assistant\n")) == (0, [])


@pytest.mark.parametrize("family", ["glm", "glm-5.3", "deepseek-3.2", "deepseek-4", "deepseek-4.1"])
@pytest.mark.parametrize("thinking", [True, False])
def test_published_templates_have_their_turns_with_and_without_thinking(family, thinking):
    is_glm = family.startswith("glm")
    user, assistant = ("<|user|>", "<|assistant|>") if is_glm else ("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>")
    tokenizer = Tokenizer(
        METADATA
        | {
            "general.architecture": "glm4moe" if is_glm else "llama",
            "tokenizer.ggml.tokens": [*TOKENS, user, assistant, "</think>"],
            "tokenizer.ggml.token_type": METADATA["tokenizer.ggml.token_type"] + [3, 3, 4],
        }
    )
    template = Template(chatting.source(family), tokenizer)
    messages = [{"role": role, "content": "Text."} for role in ROLES]
    ids = template.render(messages, {"enable_thinking": thinking}).encode(tokenizer).tolist()
    answers = [place for place, token in enumerate(ids) if token == tokenizer.special[assistant]]
    assert Turns(template, tokenizer).find(ids) == (ids.index(tokenizer.special[user]), answers)


def test_odd_prompts_are_left_for_the_engine_to_refuse():
    turns = Turns(Template(CHATML, TOKENIZER), TOKENIZER)
    assert [turns.find(ids) for ids in ([], [256], [2**70, -1] * 20)] == [(0, [])] * 3
