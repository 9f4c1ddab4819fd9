"""Reads texts one token at a time on a GPU, with the prediction of routes and without. It needs real weights.

python benchmarks/prediction.py MODEL TEXT_FILE ... [option=value ...]      options as for outcrop.Engine
"""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

import common
import numpy as np

from outcrop.chat.tokenizer import Tokenizer
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.kernels import structs, table
from outcrop.runner.load import load
from outcrop.runner.runner import Runner
from outcrop.runner.work import BatchItem, SampleSpec, Step

LENGTH = 512
PAIRS = 3


def without_branches(program, device):
    launches = [launch for launch in program.recording.launches if launch.kernel.branch is table.Branch.NONE]
    (prepared,) = device.prepare([launches])
    return replace(program, prepared=prepared)


def precisions(tiers):
    """For each layer but the first, the share of its latest predicted misses that came true."""
    costs = np.empty(len(tiers.layers), structs.Cost.dtype)
    tiers.device.read(tiers.cost(tiers.layers[0], rows=1).address, costs)
    return costs["precision"][1:]


def read(runner, capacity, texts):
    """Returns the figures of an average step."""
    before = runner.total_cost
    for tokens in texts:
        (memory,) = common.memories(runner, capacity, [len(tokens)])
        for _ in tokens:
            runner.run(Step([BatchItem(tokens, memory, 1, [SampleSpec()])]))
            memory.commit(1)
    cost = runner.total_cost.minus(before)
    totals = {
        "ms": cost.busy_ns / 1e6,
        "hits": cost.hits,
        "pulls": cost.pulls,
        "on_cpu": cost.misses,
        "pcie_mb": cost.pull_bytes / 1e6,
    }
    return {name: total / sum(map(len, texts)) for name, total in totals.items()}


def main(model, *arguments):
    options = common.parse(each for each in arguments if "=" in each)
    config = Config(**{"device": "cuda", "max_context": LENGTH, "quiet": True, "spec": 0} | options)
    with ModelFile(Path(model)) as file, closing(load(file, config)) as loaded, closing(Runner(loaded)) as runner:
        tokenizer = Tokenizer(file.metadata)
        texts = [tokenizer.encode(Path(each).read_text())[:LENGTH] for each in arguments if "=" not in each]
        (segment,) = loaded.segments
        programs = {"without": without_branches(segment.steps[0], segment.device), "with": segment.steps[0]}
        found = {name: [] for name in programs}
        for _ in range(PAIRS):
            for name, program in programs.items():
                segment.steps[0] = program
                found[name].append(read(runner, loaded.layout.capacity, texts))
        for name, runs in found.items():
            common.show({"prediction": name} | {key: median(run[key] for run in runs) for key in runs[0]})
        shares = precisions(segment.experts.tiers).tolist()
        common.show({"lowest_precision": min(shares), "median_precision": median(shares)})


if __name__ == "__main__":
    main(*sys.argv[1:])
