"""What a tool grammar adds to decoding, with a real vocabulary.

    python benchmarks/grammar.py VOCABULARY [MODEL [option=value ...]]      options as for outcrop.Engine

VOCABULARY is any GGUF file with a tokenizer, such as models/ggml-vocab-qwen35.gguf in llama.cpp's source. The grammar
follows an agent's calls in that vocabulary, one token for each that MODEL makes. So any model will do, and it makes the
same tokens with the grammar and without. With no MODEL, only the grammar's own time is measured.
"""

import inspect
import json
import sys
import textwrap
import time
from functools import cache
from pathlib import Path
from statistics import median

import numpy as np
from common import answer, engine, ids, parse, show

from outcrop.chat.answer.constraint import constrain
from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.answer.grammar import Grammars
from outcrop.chat.dialects.qwen import QWEN_JSON, QWEN_XML
from outcrop.chat.tokenizer import Tokenizer
from outcrop.chat.tools import Tool
from outcrop.files.gguf import ModelFile

ROUNDS = 3
STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def shape(required, **properties):
    return {"type": "object", "properties": properties, "required": required.split()}


TODO = shape("content status", content=STRING, status={"enum": ["pending", "in_progress", "completed"]})
SCHEMAS = {
    "read": shape("path", path=STRING, offset=INTEGER, limit=INTEGER),
    "shell": shape("command", command=STRING, timeout=INTEGER, description=STRING),
    "edit": shape("path old new", path=STRING, old=STRING, new=STRING, replace_all={"type": "boolean"}),
    "write": shape("path content", path=STRING, content=STRING),
    "plan": shape("todos", todos={"type": "array", "items": TODO}),
}
SCHEMAS |= {f"other{n}": shape("key0", **{f"key{i}": STRING for i in range(6)}) for n in range(15)}
TOOLS = tuple(Tool(name, "", schema) for name, schema in SCHEMAS.items())
CODE = inspect.getsource(textwrap.TextWrapper)
STEPS = ["Find where long words are broken", "Add a test for hyphens", "Fix the wrapping", "Run the whole suite"]
SHORT_CALLS = [
    ("plan", {"todos": [{"content": step, "status": "pending"} for step in STEPS]}),
    ("read", {"path": "src/textwrap.py", "offset": 120, "limit": 80}),
    ("shell", {"command": "pytest -q tests/test_wrap.py -k 'hyphen'", "description": "Run the wrapping tests"}),
    ("edit", {"path": "src/textwrap.py", "old": CODE[700:900], "new": CODE[700:1000], "replace_all": False}),
]
CASES = {"short calls": SHORT_CALLS, "a file": [("write", {"path": "src/wrap.py", "content": CODE[:1500]})]}


def written(dialect, calls):
    def as_xml(arguments):
        values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items()) + "</function>"

    spell = as_xml if dialect is QWEN_XML else json.dumps
    return dialect.calls.openers[0] + dialect.calls.write([(name, spell(arguments)) for name, arguments in calls])


class Shadow:
    """Has a real constraint follow `script`, whatever the model says. Where that gives a mask, so does this."""

    def __init__(self, constraint, script, vocabulary):
        self.masked = 0
        self._constraint = constraint
        self._script = script
        self._at = 0
        self._everything = np.full((vocabulary + 31) // 32, 2**32 - 1, np.uint32)

    def allowed(self, ahead=()):
        place = self._at + len(ahead)
        mask = self._constraint.allowed(self._script[self._at : place])
        if mask is None:
            return None
        word, bit = divmod(self._script[place], 32)
        assert mask[word] >> bit & 1, f"The grammar refuses token {place} of the calls."
        self.masked += 1
        return self._everything

    def accept(self, token):
        self._constraint.accept(self._script[self._at])
        self._at += 1
        return token


def alone(shadow, count):
    """Microseconds of CPU time per token."""
    began = time.thread_time()
    for _ in range(count):
        shadow.allowed()
        shadow.accept(0)
    return 1e6 * (time.thread_time() - began) / count


def decoding(loop, make_shadow, count):
    """Each answer without the grammar is paired with one that has it, and they take turns to go first."""
    prompt = ids(loop, 1000, 64)
    answer(loop, prompt, count)
    pairs = []
    for turn in range(ROUNDS):
        order = [False, True] if turn % 2 else [True, False]
        ms = {held: 1e3 / answer(loop, prompt, count, guide=make_shadow() if held else None).tps for held in order}
        pairs.append((ms[False], ms[True]))
    return {
        "free_ms": median(free for free, _ in pairs),
        "held_ms": median(held for _, held in pairs),
        "added_percent": median(100 * (held / free - 1) for free, held in pairs),
    }


def measure(tokenizer, loop):
    grammars = cache(lambda: Grammars(tokenizer))
    for dialect in (QWEN_XML, QWEN_JSON):
        for case, calls in CASES.items():
            script = tokenizer.encode(written(dialect, calls))
            answer_format = AnswerFormat(dialect=dialect, tools=TOOLS)

            def make_shadow(script=script, answer_format=answer_format):
                constraint = constrain(answer_format, grammars, tokenizer)
                return Shadow(constraint, script, loop.vocab_size if loop else len(tokenizer))

            shadows = [make_shadow() for _ in range(ROUNDS)]
            result = {"dialect": dialect.name, "case": case, "tokens": len(script)}
            result["grammar_us"] = median(alone(shadow, len(script)) for shadow in shadows)
            result["masked"] = shadows[0].masked
            show(result | (decoding(loop, make_shadow, len(script)) if loop else {}))


def main(vocabulary, model=None, *options):
    tokenizer = Tokenizer(ModelFile(Path(vocabulary)).metadata)
    if model is None:
        measure(tokenizer, None)
        return
    with engine(model, **{"quiet": True} | parse(options)) as loop:
        measure(tokenizer, loop)


if __name__ == "__main__":
    main(*sys.argv[1:])
