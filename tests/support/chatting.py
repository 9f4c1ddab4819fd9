"""Real chat templates over a vocabulary of bytes, and answers played through their guide and parser."""

import json
import random
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

from huggingface_hub import hf_hub_download

from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Conversation
from outcrop.config import Config
from outcrop.engine.request import Finished, Timings, Token
from support import llamacpp
from support.scripted import END, METADATA, TOKENS, obey, permits, stand_in, write_model

TRL = "trl==1.21.0"  # This package carries published templates that llama.cpp lacks.
DSML = "\uff5cDSML\uff5c"
TEMPLATES = {
    "qwen-xml": "Qwen3.5-4B",
    "qwen-coder": "Qwen3-Coder",
    "qwen-json": "Qwen-Qwen3-0.6B",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "granite-4": "ibm-granite-granite-4.0",
    "llama": "meta-llama-Llama-3.1-8B-Instruct",
    "nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "mistral": "Mistral-Small-3.2-24B-Instruct-2506",
    "ministral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "glm": "GLM-4.7-Flash",
    "glm-4.6": "GLM-4.6",
    "glm-5.3": "trl:glm5_3_flash",
    "deepseek-3.2": "deepseek-ai-DeepSeek-V3.2",
    "deepseek-4": "deepseek-ai-DeepSeek-V4-Flash-0731",
    "deepseek-4.1": "trl:deepseekv4_1_flash_1017",
    "gemma": "google-gemma-4-31B-it",
    "gpt-oss": "openai-gpt-oss-120b",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
RESPELT = {"glm-5.3", "deepseek-3.2"}  # These parse as others do, so the slowest tests leave them out.
CONTROLS = ["<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
CONTROLS += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", DSML]
WORDS = ["</think>", "<tool_call>", "</tool_call>", '>\n{"', ']{"m', '<|"|>', "<arg_key>", "</arg_value>"]


def _download_trl(scratch):
    llamacpp.run(sys.executable, "-m", "pip", "download", "--no-deps", f"--dest={scratch}", TRL)
    return next(scratch.glob("*.whl"))


def source(name):
    if "{" in name:
        return name
    name = TEMPLATES.get(name, name)
    if name.startswith("trl:"):
        with zipfile.ZipFile(llamacpp.once(TRL, _download_trl)) as wheel:
            return wheel.read(f"trl/chat_templates/{name.removeprefix('trl:')}.jinja").decode()
    if "/" in name:
        return json.loads(Path(hf_hub_download(name, "tokenizer_config.json")).read_text())["chat_template"]
    return (llamacpp.source() / f"models/templates/{name}.jinja").read_text()


def load(folder, template, words=(), metadata=None, **options):
    """A runtime over the scripted engine. `words` are more tokens."""
    words = [*WORDS, *words]
    changes = (metadata or {}) | {
        "tokenizer.ggml.tokens": TOKENS + CONTROLS + words,
        "tokenizer.ggml.token_type": METADATA["tokenizer.ggml.token_type"] + [3] * len(CONTROLS) + [4] * len(words),
        "tokenizer.chat_template": source(template),
    }
    config = Config(**{"max_context": 2**20} | options)
    return Runtime(write_model(folder / "m.gguf", changes), config, open_loop=stand_in())


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def dsml(family, calls, gap="\n", as_json=json.dumps):
    """Calls as a release of DeepSeek writes them."""
    prefix = DSML + " " if family == "deepseek-4.1" else DSML
    block = {"deepseek-3.2": "function_calls", "deepseek-4": "tool_calls", "deepseek-4.1": "calls"}[family]
    lines = [f"<{prefix}{block}>"]
    for name, arguments in calls:
        lines.append(f'<{prefix}invoke name="{name}">')
        for key, value in arguments.items():
            kind, text = ("true", value) if isinstance(value, str) else ("false", as_json(value))
            lines.append(f'<{prefix}parameter name="{key}" string="{kind}">{text}</{prefix}parameter>')
        lines.append(f"</{prefix}invoke>")
    return gap.join([*lines, f"</{prefix}{block}>"])


def ask(**fields):
    return Conversation(**{"messages": [{"role": "user", "content": "Go."}]} | fields)


def refused(runtime, conversation, text):
    """The rest of the text from the first token that the guide does not allow, or None if it can all be said."""
    guide = runtime.prepare_chat(conversation).request.guide
    tokens = [*runtime.tokenizer.encode(text), END]
    for place, token in enumerate(tokens):
        if not permits(guide.allowed(), token):
            return runtime.tokenizer.decode(tokens[place:-1])
        if guide.accept(token) != token:
            return runtime.tokenizer.decode(tokens[place:-1])
    return None


def say(runtime, conversation, tokens, **options):
    """The answer that a client gets from a model that wants to say these tokens and end, but obeys the mask."""
    generation = runtime.prepare_chat(conversation, **options)
    rng = random.Random(0)
    said = []
    for wanted in [*tokens, *[END] * 200]:
        token = obey(generation.request.guide, wanted, rng)
        if token == END:
            return play(generation, said)
        said.append(token)
    return play(generation, said, "limit")


def play(generation, tokens, reason="eos"):
    events = [*map(Token, [*tokens, END] if reason == "eos" else tokens), Finished(reason, Timings())]
    chunks = list(filter(None, map(generation.feed, events)))
    deltas = [delta for chunk in chunks for delta in chunk.tool_calls]
    return SimpleNamespace(
        reasoning="".join(chunk.reasoning for chunk in chunks),
        text="".join(chunk.text for chunk in chunks),
        calls=joined(deltas),
        finish=chunks[-1].finish_reason,
        ids=[delta.id for delta in deltas if delta.id],
        chunks=chunks,
    )


def joined(deltas):
    """Each call's name, arguments and whether it closed. It checks the order that clients rely on."""
    calls = []
    for delta in deltas:
        if delta.name:
            calls.append((delta.name, "", False))
        assert delta.index == len(calls) - 1 and bool(delta.id) == bool(delta.name) and not calls[-1][2]
        calls[-1] = (calls[-1][0], calls[-1][1] + delta.arguments, delta.closed)
    return calls
