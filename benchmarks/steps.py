"""Times single steps of several sizes. On a card with PyTorch's profiler, it also lists their costliest kernels.

python benchmarks/steps.py MODEL [depth=N] [option=value ...]      options as for outcrop.Engine

With `depth`, the first sequence has so many tokens before the timing starts.
"""

import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import common
import numpy as np

from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.kernels.cuda.compiler import EntryPoint
from outcrop.kernels.table import Branch, Requires
from outcrop.runner.load import load
from outcrop.runner.runner import Runner
from outcrop.runner.work import BatchItem, Refill, SampleSpec, Step

# Each case has the rows of each sequence, and the number of steps to time.
CASES = {
    "1 row": ([1], 100),
    "4 rows": ([4], 30),
    "4 sequences": ([1] * 4, 60),
    "400": ([400], 3),
    "1500": ([1500], 2),
    "4096": ([4096], 1),
}
PROFILED_STEPS = 3
LISTED_KERNELS = 30
ROOM_TOKENS = 32000  # The cases add fewer than this to the first sequence.


def is_in_chain(launch):
    """Kernels on a branch run beside the others, and so are charged no time."""
    return launch.kernel.requires is not Requires.HOST and launch.kernel.branch is not Branch.BESIDE


def kernels(launches, step):
    """Kernels overlap, so each is charged the time from the end of the one before to its own, in its quickest step."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(1 + PROFILED_STEPS):  # The profiler may miss the start of the first.
            step()
    events = profiler.profiler.kineto_results.events()
    symbols = {EntryPoint.of(launch).symbol for launch in launches}
    spans = sorted((each.start_ns(), each.duration_ns()) for each in events if each.name() in symbols)
    spent = Counter()
    counts = Counter()
    by_step = np.reshape(spans[-PROFILED_STEPS * len(launches) :], (PROFILED_STEPS, len(launches), 2))
    starts = by_step[..., 0]
    durations = by_step[..., 1]
    ends = np.maximum.accumulate(starts + durations, axis=1)
    charges = np.diff(ends, axis=1, prepend=starts[:, :1]).min(axis=0)
    for charge, launch in zip(charges.tolist(), launches, strict=True):
        name = f"{launch.kernel.function} {launch.grid} x {launch.threads}"
        spent[name] += charge
        counts[name] += 1
    print(f"  {spent.total() / 1e6:8.3f} ms in {len(launches)} kernels")
    for name, nanoseconds in spent.most_common(LISTED_KERNELS):
        print(f"  {nanoseconds / 1e6:8.3f} ms = {counts[name]:3} x {nanoseconds / counts[name] / 1e3:7.1f} us  {name}")


def main(model, *options):
    given = common.parse(options)
    depth = int(given.pop("depth", 0))
    length = depth + ROOM_TOKENS
    config = Config(**{"max_context": length + 4096, "quiet": True, "spec": 0} | given)
    loaded = load(ModelFile(Path(model)), config)
    runner = Runner(loaded)
    limits = runner.limits
    memories = common.memories(runner, loaded.layout.capacity, [length, 1000, 1000, 1000])
    texts = [[(1000 + 40000 * n + i) % limits.vocabulary for i in range(length)] for n in range(4)]

    def step(counts):
        began = time.perf_counter()
        items = [BatchItem(*each, [SampleSpec()]) for each in zip(texts, memories, counts, strict=False)]
        runner.run(Step(items))
        for item in items:
            item.memory.commit(item.count)
        return 1e3 * (time.perf_counter() - began)

    step([min(64, limits.chunk // 4)] * 4)
    while memories[0].length < depth:
        step([min(limits.chunk, depth - memories[0].length)])
    for name, (counts, repeats) in CASES.items():
        if sum(counts) > limits.chunk:
            continue
        while runner.can_refill:
            runner.run(Refill())
        before = runner.total_cost
        ms = median(step(counts) for _ in range(repeats))
        cost = runner.total_cost.minus(before)
        lanes = {lane: round(getattr(cost, lane) / repeats) for lane in ("hits", "pulls", "misses")}
        print(f"{name}: {ms:.2f} ms, {lanes}")
        if limits.on_gpu and find_spec("torch"):
            launches = []
            for segment in loaded.segments:
                size = next(i for i, bucket in enumerate(segment.plan.buckets) if bucket.rows >= sum(counts))
                launches += segment.steps[size].recording.launches
            launches = [launch for launch in launches if is_in_chain(launch)]
            kernels(launches, lambda counts=counts: step(counts))
    runner.close()
    loaded.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
