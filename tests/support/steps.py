"""Drives the runner directly, to get the logits of every position."""

from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from outcrop.config import Config
from outcrop.engine.loop import EngineLoop
from outcrop.files.gguf import ModelFile
from outcrop.memory.pools import PagePool, SequenceMemory
from outcrop.models.companions import attach_companions
from outcrop.runner.load import load
from outcrop.runner.runner import Runner
from outcrop.runner.work import BatchItem, SampleSpec, Step, WindowTurn


class Rig(Runner):
    """A runner that shows its model with the first segment, and calls `before` with each piece of work."""

    def __init__(self, loaded):
        super().__init__(loaded)
        self.loaded = loaded
        self.segment = loaded.segments[0]
        self.plan = self.segment.plan
        self.layout = loaded.layout
        self.before = lambda work: None

    def run(self, work, *rest):
        self.before(work)
        return super().run(work, *rest)


open_rigged = partial(EngineLoop.open, make_runner=Rig)


class NoTenant:
    wants_room = False

    def mark_unused(self, unit, numbers):
        pass

    def mark_used(self, unit, numbers):
        pass


class Pools:
    """Hands out memory to sequences that no prompt cache looks after."""

    def __init__(self, runner, tenant=None):
        self._capacity = runner.layout.capacity
        self._opened = 0
        self.pages = PagePool(self._capacity.pages, tenant or NoTenant())

    def open(self, length):
        first_state = 2 * self._opened
        self._opened += 1
        assert first_state + 2 <= self._capacity.running_states
        memory = SequenceMemory([first_state, first_state + 1], in_place_tokens=self._capacity.in_place_tokens)
        grown = self.pages.grow(memory, length)
        assert grown
        return memory


@contextmanager
def running(path, prefill=128, runner_class=Rig, samples_every_row=True, **options):
    """Without `samples_every_row`, a step has room for only as many samples as in an engine."""
    options = {"device": "cpu", "threads": 2, "kv": "f32", "max_context": 512, "parallel": 2} | options
    config = Config(prefill=prefill, **options)
    samples = prefill if samples_every_row else None
    with ModelFile(path) as file:
        attach_companions(file, config)
        with closing(load(file, config, step_samples=samples)) as loaded, closing(runner_class(loaded)) as runner:
            yield runner


def logits(runner, sequences, steps, **item_fields):
    """`steps` is repeated until all is read. Each is a number of tokens for every sequence, or one per sequence."""
    pools = Pools(runner)
    np.random.default_rng(0).shuffle(pools.pages.free)
    memories = [pools.open(len(tokens)) for tokens in sequences]
    found = [[] for _ in sequences]
    while any(memory.length < len(tokens) for memory, tokens in zip(memories, sequences, strict=True)):
        for step in steps:
            items = {}
            for i, wanted in enumerate(np.broadcast_to(step, len(sequences)).tolist()):
                count = min(wanted, len(sequences[i]) - memories[i].length)
                if count:
                    items[i] = BatchItem(sequences[i], memories[i], count, [SampleSpec()] * count, **item_fields)
            if not items:
                continue
            sampled = enumerate(runner.run(Step(list(items.values()))).tokens)
            for i, item in items.items():
                item.memory.commit(item.count)
                for sample, token in (next(sampled) for _ in range(item.count)):
                    found[i].append(runner.logits(sample))
                    assert token == found[i][-1].argmax()
    return [np.array(rows) for rows in found]


class Talk:
    """One sequence, read a part at a time. Each call returns the logits after its last token."""

    def __init__(self, runner, tokens, pools=None, **item_fields):
        self.item_fields = item_fields
        self.runner = runner
        self.tokens = tokens
        self.pools = pools or Pools(runner)
        self.memory = self.pools.open(len(tokens))

    def item(self, count):
        return BatchItem(self.tokens, self.memory, count, [SampleSpec()], **self.item_fields)

    def step(self, count, may_refill=False):
        self.runner.run(Step([self.item(count)], may_refill))
        self.memory.commit(count)
        return self.runner.logits(0)

    def window(self, count, between=lambda: None):
        while self.runner.run(WindowTurn(self.item(count))).window_progress is not None:
            between()
        self.memory.commit(count)
        return self.runner.logits(0)
