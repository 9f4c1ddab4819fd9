"""Times single steps of several sizes. On a card with PyTorch's profiler, it also lists their costliest kernels.

python benchmarks/steps.py MODEL [option=value ...]      options as for outcrop.Engine
"""

import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from common import parse

from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.memory.pools import Pools
from outcrop.runner.load import load
from outcrop.runner.runner import Runner
from outcrop.runner.work import BatchItem, Refill, SampleSpec, Step

CASES = {"1 row": ([1], 100), "4 rows": ([4], 30), "4 sequences": ([1] * 4, 60), "400": ([400], 3), "4096": ([4096], 2)}


def kernels(launches, step):
    """Kernels overlap, so each is charged the time from the end of the one before to its own."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()  # Only the second run is counted.
        step()
    events = profiler.profiler.kineto_results.events()
    spans = sorted((each.start_ns(), each.duration_ns()) for each in events if each.name().startswith("run_"))
    spent = Counter()
    counts = Counter()
    end = spans[-len(launches)][0]
    for (start, duration), launch in zip(spans[-len(launches) :], launches, strict=True):
        name = f"{launch.kernel} {launch.grid} x {launch.threads}"
        spent[name] += max(start + duration - end, 0)
        counts[name] += 1
        end = max(end, start + duration)
    for name, nanoseconds in spent.most_common(20):
        print(f"  {nanoseconds / 1e6:8.3f} ms = {counts[name]:3} x {nanoseconds / counts[name] / 1e3:7.1f} us  {name}")


def main(model, *options):
    config = Config(**{"max_context": 36864, "quiet": True, "spec": 0} | parse(options))
    loaded = load(ModelFile(Path(model)), config)
    runner = Runner(loaded)
    limits = runner.limits
    pools = Pools(loaded.layout.capacity.pages, loaded.layout.capacity.running_states)
    memories = [pools.open(length) for length in (22000, 1000, 1000, 1000)]
    texts = [[(1000 + 40000 * n + i) % limits.vocabulary for i in range(22000)] for n in range(4)]

    def step(counts):
        began = time.perf_counter()
        items = [BatchItem(*each, [SampleSpec()]) for each in zip(texts, memories, counts, strict=False)]
        runner.run(Step(items))
        for item in items:
            item.memory.commit(item.count)
        return 1e3 * (time.perf_counter() - began)

    step([min(64, limits.chunk // 4)] * 4)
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
            kernels(launches, lambda counts=counts: step(counts))
    runner.close()
    loaded.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
