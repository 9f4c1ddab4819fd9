"""Times a real model with drafts and without: repeating a file with a small edit, and writing something new.

python benchmarks/lookup.py MODEL [option=value ...]      options as for outcrop.Engine
"""

import sys
from pathlib import Path

import numpy as np
from common import parse, show

import outcrop

CODE = Path(outcrop.__file__).with_name("errors.py").read_text()
# A prompt, its answer's length, and how often. Many short pairs see a small difference through a machine's noise.
TASKS = {
    "edit": (
        f"```python\n{CODE}```\nRename ModelError to FileError. Reply with the whole file, and nothing else.",
        256,
        5,
    ),
    "story": ("Write a long story about a lighthouse keeper.", 32, 50),
}


def speed(engine, prompt, length):
    *_, last = engine.chat([{"role": "user", "content": prompt}], temperature=0, max_tokens=length)
    return 1e3 * (last.timings.predicted_n - 1) / last.timings.predicted_ms


def main(model, *options):
    with (
        outcrop.Engine(model, quiet=True, spec=0, **parse(options)) as plain,
        outcrop.Engine(model, quiet=True, **parse(options)) as drafting,
    ):
        for task, (prompt, length, rounds) in TASKS.items():
            pairs = np.array([[speed(engine, prompt, length) for engine in (plain, drafting)] for _ in range(rounds)])
            without, with_drafts = np.median(pairs, 0)
            ratio = np.median(pairs[:, 1] / pairs[:, 0])
            show({"task": task, "plain_tps": without, "drafts_tps": with_drafts, "median_ratio": ratio})


if __name__ == "__main__":
    main(*sys.argv[1:])
