"""Times all that happens to the next turn of a long agent's conversation before the engine sees it.

That is the template, the tokenizer, respelling against the cached turns, finding the turns, and the tools' guide. No
weights are loaded, so MODEL may hold only a vocabulary.
"""

import argparse
import inspect
import json
import statistics
import textwrap
import time
from types import SimpleNamespace

import numpy as np

from outcrop.api.runtime import Runtime
from outcrop.cache.snapshot import Outline
from outcrop.chat.conversation import Conversation
from outcrop.config import Config

TEXT = "".join(map(inspect.getsource, (argparse, inspect, statistics, textwrap))) * 8


def tool(number: int) -> dict:
    """About the size of Claude Code's."""
    properties = {f"key{i}": {"type": "string", "description": TEXT[i * 150 :][:150]} for i in range(6)}
    schema = {"type": "object", "properties": properties, "required": ["key0"]}
    described = TEXT[number * 1500 :][:1500]
    return {"type": "function", "function": {"name": f"tool{number}", "description": described, "parameters": schema}}


def a_round(number: int, size: int) -> list[dict]:
    text = f"{number}: {TEXT[number * size % (len(TEXT) - size) :][:size]}"
    function = {"name": "tool0", "arguments": json.dumps({"key0": text[: size // 10], "key1": "src/a.py"})}
    said = {"content": "Next.", "reasoning_content": text[size // 10 : size // 4]}
    return [
        {"role": "assistant", **said, "tool_calls": [{"id": f"c{number}", "function": function}]},
        {"role": "tool", "tool_call_id": f"c{number}", "content": text[size // 4 :]},
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--chat-template-file")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--round", type=int, default=3000, help="characters in a tool round")
    args = parser.parse_args()
    known = []
    engine = SimpleNamespace(context=2**30, vocab_size=2**30, on_gpu=False, summary="", tower=None, slot_count=1)
    vars(engine).update(failure=None, watch=lambda seconds: None, lasting_options=dict)
    engine.nearest = lambda *_, **__: known[-1:]
    runtime = Runtime(args.model, Config(chat_template_file=args.chat_template_file), open_loop=lambda *_: engine)
    messages = [{"role": "system", "content": TEXT[:7000]}, {"role": "user", "content": "Tidy this up."}]
    tools = [tool(number) for number in range(12)]
    times = []
    while runtime.count(Conversation(messages=messages, tools=tools)) < args.tokens:
        messages += a_round(len(messages) // 2, args.round)
    size = len(messages)
    for turn in range(41):
        # Through JSON, as from a client: no string is one that Python has seen or hashed.
        fields = json.loads(json.dumps({"messages": messages + a_round(size + turn, args.round), "tools": tools}))
        start = time.process_time()
        prompt = runtime.prepare_chat(Conversation(**fields)).request.prompt
        times.append(1e3 * (time.process_time() - start))
        tokens = np.array(prompt, np.int32)
        known.append(SimpleNamespace(tokens=tokens, all_tokens=tokens, outline=Outline()))
    print(f"{len(prompt):,} tokens in {size + 2} messages. The first turn, with the grammar: {times.pop(0):.0f} ms")
    print(f"Next turn, CPU ms: least {min(times):.1f}, median {statistics.median(times):.1f}, most {max(times):.1f}")


if __name__ == "__main__":
    main()
