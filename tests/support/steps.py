"""Drives the runner directly, to get the logits of every position."""

from contextlib import contextmanager

import numpy as np

from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.memory.pools import Pools
from outcrop.runner.runner import Runner
from outcrop.runner.step_buffers import BatchItem, SampleSpec
from outcrop.runner.window import Window


@contextmanager
def running(path, prefill=128, **options):
    options = {"device": "cpu", "threads": 2, "kv": "f32", "max_context": 512, "parallel": 2} | options
    with ModelFile(path) as file:
        runner = Runner(file, Config(prefill=prefill, **options), outputs=prefill)
        try:
            yield runner
        finally:
            runner.close()


def logits(runner, sequences, steps):
    """`steps` is repeated until all is read. Each is a number of tokens for every sequence, or one per sequence."""
    pools = Pools(runner.layout.page_count, runner.layout.state_slots)
    np.random.default_rng(0).shuffle(pools.free_pages)
    holdings, found = [pools.open(len(tokens)) for tokens in sequences], [[] for _ in sequences]
    while any(holding.length < len(tokens) for holding, tokens in zip(holdings, sequences, strict=True)):
        for step in steps:
            counts = np.broadcast_to(step, len(sequences)).tolist()
            counts = [min(n, len(t) - h.length) for n, t, h in zip(counts, sequences, holdings, strict=True)]
            parts = {i: BatchItem(sequences[i], holdings[i], n, [SampleSpec()] * n) for i, n in enumerate(counts) if n}
            if not parts:
                continue
            runner.start(list(parts.values()))
            drawn = enumerate(runner.finish())
            for i, part in parts.items():
                part.holding.commit(part.count)
                for output, token in (next(drawn) for _ in range(part.count)):
                    found[i].append(runner.logits(output))
                    assert token == found[i][-1].argmax()
    return [np.array(rows) for rows in found]


class Talk:
    """One sequence, read a part at a time. Each call returns the logits after its last token."""

    def __init__(self, runner, tokens, pools=None):
        self.runner, self.tokens = runner, tokens
        self.pools = pools or Pools(runner.layout.page_count, runner.layout.state_slots)
        self.holding = self.pools.open(len(tokens))

    def step(self, count, **how):
        self.runner.start([BatchItem(self.tokens, self.holding, count, [SampleSpec()])], **how)
        self.runner.finish()
        self.holding.commit(count)
        return self.runner.logits(0)

    def open(self, count):
        return Window(self.runner, BatchItem(self.tokens, self.holding, count, [SampleSpec()]))

    def window(self, count, between=lambda: None):
        window = self.open(count)
        while window.advance() is None:
            between()
        window.close()
        self.holding.commit(count)
        return self.runner.logits(0)
