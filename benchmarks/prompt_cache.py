"""Times a conversation's return from RAM and from the disk, and what the cache costs a request that reuses nothing.

python benchmarks/prompt_cache.py MODEL TOKENS [option=value ...]      options as for outcrop.Engine

The store is a temporary folder inside `cache_dir`, or else inside the cache folder.
"""

import json
import mmap
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue
from statistics import median

import numpy as np

from outcrop import system
from outcrop.config import Config
from outcrop.engine.request import Failed, Finished, Request, Sampling, Token
from outcrop.engine.scheduler import Scheduler
from outcrop.files.gguf import ModelFile

SHORT, REPEATS, READERS, PIECE = 400, 20, 16, 8 << 20


def text(scheduler, seed, length):
    return np.random.default_rng(seed).integers(0, scheduler.vocab_size, length).tolist()


def answer(scheduler, prompt, tokens=1):
    """The history, the timings, and milliseconds from submission to the end."""
    events, history, began = SimpleQueue(), list(prompt), time.perf_counter()
    scheduler.submit(Request(prompt, tokens, Sampling(temperature=0)), events.put)
    while not isinstance(event := events.get(), Finished):
        if isinstance(event, Failed):
            raise event.error
        history += [event.id] if isinstance(event, Token) else []
    return history, event.timings, 1e3 * (time.perf_counter() - began)


def short_ms(scheduler):
    """One after another, so that whatever a request leaves to be done falls on the next."""
    return np.array([answer(scheduler, text(scheduler, seed, SHORT))[2] for seed in range(1, REPEATS + 5)][4:])


def resume(scheduler, history, source):
    """The time includes the step that gives the first token."""
    _, timings, ms = answer(scheduler, history)
    return {f"{source}_ms": ms, f"{source}_cache_n": timings.cache_n}


def uncache(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_speed(files):
    """Bytes a second, with nothing done but reading."""

    def read(pieces):
        buffer, total = mmap.mmap(-1, PIECE), 0
        for path, offset in pieces:
            with path.open("rb") as file:
                direct = system.open_direct(file.fileno())
                total += os.preadv(direct if direct >= 0 else file.fileno(), [buffer], offset)
                if direct >= 0:
                    os.close(direct)
        return total

    pieces = [(path, offset) for path in files for offset in range(0, path.stat().st_size, PIECE)]
    uncache(files)
    began = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        return sum(pool.map(read, [pieces[i::READERS] for i in range(READERS)])) / (time.perf_counter() - began)


def main(model, length, *options):
    given, file = dict(option.split("=") for option in options), ModelFile(Path(model))
    (parent := Path(given.pop("cache_dir", system.home()))).mkdir(parents=True, exist_ok=True)
    result = {"options": " ".join(options)}
    with tempfile.TemporaryDirectory(dir=parent) as folder:

        def engine(**changes):
            defaults = {"max_context": int(length) + 1024, "quiet": True, "cache_dir": folder}
            return closing(Scheduler(file, Config(**defaults | given | changes)))

        with engine(parallel=1) as scheduler:  # one slot, so that another prompt displaces the conversation
            history, _, result["cold_ms"] = answer(scheduler, text(scheduler, 0, int(length)), 8)
            time.sleep(4)
            answer(scheduler, text(scheduler, 1000, 8), 8)
            result |= resume(scheduler, history, "ram")
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        result["disk_ceiling_gbps"] = read_speed(files) / 1e9
        with engine(parallel=1) as scheduler:
            answer(scheduler, text(scheduler, 1001, 8), 8)
            uncache(files)
            result |= resume(scheduler, [*history, 0], "disk")
            shape = scheduler._slots.keeper.shape
        result["disk_bytes"] = -(-result["disk_cache_n"] // 64) * shape.page_bytes + shape.state_bytes
        result["disk_gbps"] = result["disk_bytes"] / result["disk_ms"] / 1e6
        with engine() as scheduler:
            on = short_ms(scheduler)
        with engine(prompt_cache=0) as scheduler:
            off = short_ms(scheduler)
        result |= {"short_on_ms": median(on), "short_off_ms": median(off), "short_extra_ms": median(on - off)}
    print(json.dumps({key: round(value, 3) if isinstance(value, float) else value for key, value in result.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
