"""A scripted stand-in for the engine's loop, and model files that hold only a vocabulary.

`python -m support.scripted ARGS` is the `outcrop` command on top of the stand-in.
"""

import itertools
import math
import random
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np

from outcrop.api import supervisor
from outcrop.cache.snapshot import Outline, Snapshot
from outcrop.chat.bpe import BYTE_OF
from outcrop.engine.loop import MAX_PROBS
from outcrop.engine.request import Failed, Finished, Progress, Scored, SlotInfo, Timings, Token
from outcrop.errors import ContextOverflowError, OutcropError, RequestError

# Token i below 256 is byte i, so a script can be written as bytes.
START, END, BOS, THINK, HI = range(256, 261)
TOKENS = [*sorted(BYTE_OF, key=BYTE_OF.get), "<|im_start|>", "<|im_end|>", "<|begin|>", "<think>", "hi"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if thinking %}<think>{% endif %}"
)
METADATA = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 3, 4, 1],
    "tokenizer.ggml.merges": ["h i"],
    "tokenizer.ggml.bos_token_id": BOS,
    "tokenizer.ggml.eos_token_id": END,
    "tokenizer.chat_template": CHATML,
}
WAIT = "wait"  # in a script: stall here until cancelled
MAX_OVERRULED_ENDS = 500  # times that a model tries to end, before its answer counts as cut by the limit
PATIENCE = 30  # seconds before a test gives up on something that should happen at once


def write_model(path, changes=None):
    """A change to None leaves the key out."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in (METADATA | (changes or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def conversation(prompt, answer):
    """As the prompt cache describes it."""
    tokens = np.array([*prompt, *answer], np.int32)
    return Snapshot(tokens, (), {}, outline=Outline(answers=((len(prompt), len(tokens)),)))


class Run:
    def __init__(self, request):
        self.request = replace(request, prompt=list(request.prompt))
        self.cancelled = threading.Event()
        self.overruled = []  # the script's tokens that the mask did not allow


def permits(mask, token):
    return mask is None or (token // 32 < len(mask) and bool(mask[token // 32] >> token % 32 & 1))


def obey(guide, wanted, rng):
    """The token that a model says which wants `wanted`: that one if the mask allows it, else any that it allows."""
    if not guide:
        return wanted
    mask = guide.allowed()
    if not permits(mask, wanted):
        wanted = int(rng.choice(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))))
    return guide.accept(wanted)


class ScriptedLoop:
    """Answers with `script`: token ids, WAIT, an Event to wait for, or an error to fail with.

    It obeys the request's mask, as a real model must, and wants to end once the script has run out. Without a script
    it counts on from the prompt.
    """

    script = None
    latest = None
    summary = "scripted"
    on_gpu = False
    tower = None
    plan = SimpleNamespace(ram=1000, vram=0)
    cached = ()  # the prompt and the answer of each conversation that it claims to know
    reused = 0  # what it claims of every prompt

    def __init__(self, file, config, progress=None):
        type(self).latest = self
        self.config = config
        self.context = config.max_context or 512
        self.slot_count = config.parallel or 4
        self.vocab_size = len(file.metadata["tokenizer.ggml.tokens"])
        self.runs = []
        self.failure = None
        self.closed = False
        self.submitted = threading.Semaphore(0)
        for done in (0, 100) if progress else ():
            progress("Loading [bold]weights", done, 100)

    def check(self, request):
        if not request.prompt:
            raise RequestError("The prompt is empty.")
        if not all(0 <= token < self.vocab_size for token in [*request.prompt, *request.sampling.logit_bias]):
            raise RequestError("A token is outside the vocabulary.")
        if request.n_probs > MAX_PROBS:
            raise RequestError("n_probs is too large.")
        if len(request.prompt) >= self.context:
            raise ContextOverflowError(len(request.prompt), self.context)

    def submit(self, request, emit):
        self.check(request)
        if self.closed:
            raise OutcropError("The engine is closed.")
        run = Run(request)
        self.runs.append(run)
        threading.Thread(target=lambda: emit(self._play(run, emit)), daemon=True).start()
        self.submitted.release()
        return run.cancelled.set

    def _play(self, run, emit):
        request = run.request
        size = len(request.prompt)
        count = 0

        def finished(reason):
            return Finished(reason, Timings(size - self.reused, 10.0, count, 20.0 * max(count - 1, 0), self.reused))

        emit(Progress(size // 2, size, self.reused))
        emit(Progress(size, size, self.reused))
        if request.score_prompt:
            emit(Scored(tuple(Token(token, -1.5, ((0, -0.5),)) for token in request.prompt[1:])))
        counting = (token % self.vocab_size for token in itertools.count(request.prompt[-1] + 1))
        rng = random.Random(0)
        for step in counting if self.script is None else [*self.script, *[END] * MAX_OVERRULED_ENDS]:
            if count == request.max_tokens:
                return finished("limit")
            if size + count == self.context:
                return finished("context")
            if isinstance(step, OutcropError):
                return Failed(step)
            if isinstance(step, threading.Event):
                step.wait()
                continue
            if step == WAIT:
                run.cancelled.wait()
                return finished("cancelled")
            if request.sampling.logit_bias.get(step) != -math.inf:
                try:
                    said = obey(request.guide, step, rng)
                except OutcropError as error:
                    return Failed(error)
                if said != step:
                    run.overruled.append(step)
                step = said
                top = tuple((step + rank, -0.5 - rank) for rank in range(request.n_probs))
                emit(Token(step, -0.5 if top else None, top))
                count += 1
                if step in request.end_tokens:
                    return finished("eos")
        return finished("limit")

    def overflow(self, prompt_tokens):
        return ContextOverflowError(prompt_tokens, self.context)

    def watch(self, seconds):
        pass

    def lasting_options(self):
        return {"device": "cuda"} if self.on_gpu else {}

    def inherit(self, earlier):
        pass

    def nearest(self, tokens, scope="", adapters=""):
        return [conversation(prompt, answer) for prompt, answer in self.cached]

    def slots(self):
        """One, which is busy from the first request until that is cancelled."""
        return [SlotInfo(0, self.reused, bool(self.runs) and not self.runs[0].cancelled.is_set())]

    def close(self):
        self.closed = True
        for run in self.runs:
            run.cancelled.set()


def stand_in(**attributes):
    """A fresh class, to be given to `Runtime` as `open_loop`."""
    return type("ScriptedLoop", (ScriptedLoop,), attributes)


def install(monkeypatch=None):
    """Makes a fresh stand-in the default `open_loop`, and returns it."""
    loop = stand_in()
    replace = monkeypatch.setattr if monkeypatch else setattr
    replace(supervisor, "open_engine_loop", loop)
    return loop


if __name__ == "__main__":
    from outcrop.cli import main

    installed = install()
    if sys.argv[1] == "--stall":
        installed.script = [*b"so far\n", WAIT]
        del sys.argv[1]
    sys.exit(main())
