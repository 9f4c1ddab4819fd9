"""A scheduler to talk to, with a cold twin that checks every answer."""

import threading
from dataclasses import replace
from queue import SimpleQueue

import numpy as np

from outcrop.cache.query import Query
from outcrop.config import Config
from outcrop.engine.loop import EngineLoop
from outcrop.engine.request import Failed, Finished, Request, Token
from outcrop.files.gguf import ModelFile
from outcrop.models.companions import attach_companions
from outcrop.sampling import Sampling
from support import assistant, mtp
from support.converted import tiny_file
from support.scripted import PATIENCE

HYBRID, ATTENTION = "qwen4exp-odd", "qwen3moe"
OPTIONS = {"device": "cpu", "threads": 1, "deterministic": True, "prefill": 32, "max_context": 512, "quiet": True}


def text(seed, length):
    return np.random.default_rng(seed).integers(0, 300, length).tolist()


def path_of(name):
    if name == "gemma4+head":  # Its head lies beside it.
        return assistant.folder() / assistant.MODEL
    return mtp.head_file(name.removesuffix("+head")) if name.endswith("+head") else tiny_file(name)


class Reply:
    """Is cancelled, on the engine's thread, at the first event for which `until` is true."""

    def __init__(self, scheduler, request, until=lambda event: False):
        self.request, self.events, self._queue, submitted = request, [], SimpleQueue(), threading.Event()

        def emit(event):
            if until(event) and submitted.wait(PATIENCE):
                cancel()
            self._queue.put(event)

        cancel = scheduler.submit(request, emit)
        submitted.set()

    def wait(self):
        while not isinstance(event := self._queue.get(timeout=4 * PATIENCE), Finished):
            assert not isinstance(event, Failed), event
            self.events.append(event)
        self.reason, self.timings, self.cached = event.reason, event.timings, event.timings.cache_n
        self.tokens = [event for event in self.events if isinstance(event, Token)]
        self.history = [*self.request.prompt, *(token.id for token in self.tokens)]
        return self


class Talker:
    def __init__(self, model, **options):
        """`model` is a tiny model's name, or a path."""
        self._file = ModelFile(path_of(model) if isinstance(model, str) else model)
        self.options = OPTIONS | {"cache_spill_mib": 0} | options
        self._cold = None
        attach_companions(self._file, Config(**self.options))
        self.scheduler = EngineLoop.open(self._file, Config(**self.options))

    def restart(self, **options):
        self.scheduler.close()
        assert self.scheduler.failure is None
        self.scheduler = EngineLoop.open(self._file, Config(**self.options | options))

    def send(self, prompt, count=4, until=lambda event: False, among=(), **fields):
        sampling = Sampling(temperature=0, logit_bias=dict.fromkeys(among, 100))
        return Reply(self.scheduler, Request(prompt, count, sampling, n_probs=3, **fields), until)

    def check(self, reply):
        """Its tokens and probabilities must be those of an engine without a cache or drafts, bit for bit."""
        count = len(reply.wait().tokens)
        if count:
            cold_options = self.options | {"prompt_cache": 0, "parallel": 1, "spec": 0}
            self._cold = self._cold or EngineLoop.open(self._file, Config(**cold_options))
            cold = Reply(self._cold, replace(reply.request, max_tokens=count, slot=None)).wait()
            wrong = [
                (i, *pair) for i, pair in enumerate(zip(reply.tokens, cold.tokens, strict=True)) if len({*pair}) > 1
            ]
            assert not wrong, (wrong[0], reply.timings, reply.request)
        return reply

    def ask(self, *args, **fields):
        return self.check(self.send(*args, **fields))

    def inside(self, work):
        """Runs `work(cache)` on the engine's thread, once every conversation that has ended is in RAM."""
        cache = self.scheduler.cache

        def tidy_and_work():
            cache.work_while_idle()
            return work(cache)

        return self.scheduler.call(tidy_and_work)

    def flush(self):
        """Returns when the disk has all that is due."""
        self.scheduler.call(self.scheduler.cache.flush)

    def reusable(self, prompt, scope=""):
        """How many of a prompt's tokens could be reused, without running it."""
        return self.inside(lambda cache: cache.match(Query(prompt, len(prompt), scope)).reuse)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in filter(None, (self.scheduler, self._cold, self._file)):
            each.close()
        assert self.scheduler.failure is None
