"""Times a conversation's return from RAM and from the disk, and what the cache costs a request that reuses nothing.

python benchmarks/prompt_cache.py MODEL TOKENS [option=value ...]      options as for outcrop.Engine

The store is a temporary folder inside `cache_dir`, or else inside the cache folder.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import answer, engine, ids, parse, show

from outcrop import system

SHORT = 400
REPEATS = 12
READERS = 16
PIECE = 8 << 20


def short_ms(loop):
    """Each one's time, and the part of that outside its step. What a request leaves to be done falls on the next."""
    found = [answer(loop, ids(loop, 100000 + 2560 * n, SHORT), 1) for n in range(REPEATS + 2)][2:]
    steps = [
        each.timings.prompt_transfer_ms + each.timings.prompt_gpu_ms + each.timings.prompt_cpu_ms for each in found
    ]
    return np.array([(each.ms, each.ms - step) for each, step in zip(found, steps, strict=True)])


def resume(loop, history, source):
    """The time includes the step that gives the first token."""
    found = answer(loop, history, 1)
    return {f"{source}_ms": found.ms, f"{source}_cache_n": found.timings.cache_n}


def uncache(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_speed(files):
    """Bytes a second, with nothing done but reading."""

    def read(pieces):
        buffer = system.allocate(PIECE)
        total = 0
        for path, offset in pieces:
            with system.File.open(path) as file, file.direct() or file.duplicate() as direct:
                total += os.preadv(direct.fileno(), [buffer], offset)
        return total

    pieces = [(path, offset) for path in files for offset in range(0, path.stat().st_size, PIECE)]
    uncache(files)
    began = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        return sum(pool.map(read, [pieces[i::READERS] for i in range(READERS)])) / (time.perf_counter() - began)


def main(model, length, *options):
    given = {"max_context": int(length) + 1024, "quiet": True, "spec": 0} | parse(options)
    parent = Path(given.pop("cache_dir", system.home()))
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        # One slot, so that another prompt displaces the conversation.
        with engine(model, **given | {"parallel": 1}, cache_dir=folder) as loop:
            history = ids(loop, 1000, int(length))
            cold = answer(loop, history, 8)
            history += [token.id for token in cold.tokens]
            time.sleep(3)
            answer(loop, ids(loop, 500, 8), 8)
            show({"options": " ".join(options), "cold_ms": cold.ms} | resume(loop, history, "ram"))
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        result = {"disk_ceiling_gbps": read_speed(files) / 1e9}
        with engine(model, **given, cache_dir=folder) as loop:
            answer(loop, ids(loop, 600, 8), 8)
            uncache(files)
            result |= resume(loop, [*history, 0], "disk")
            shape = loop.cache.shape
            result["disk_bytes"] = -(-result["disk_cache_n"] // 64) * shape.page_bytes + shape.state_bytes
            show(result | {"disk_gbps": result["disk_bytes"] / result["disk_ms"] / 1e6})
            on = short_ms(loop)
        with engine(model, **given, prompt_cache=0) as loop:
            off = short_ms(loop)
    extra, outside = np.median(on - off, 0)
    medians = np.median([on[:, 0], off[:, 0]], 1).round(1).tolist()
    show({"short_on_off_ms": medians, "short_extra_ms": extra, "of_that_outside_steps_ms": outside})


if __name__ == "__main__":
    main(*sys.argv[1:])
