"""Reads one long prompt, and prints its time and bytes, and the memory used, beside the plan's.

python benchmarks/long_prompt.py MODEL TOKENS [option=value ...]      options as for outcrop.Engine
"""

import json
import resource
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue

from outcrop.config import Config
from outcrop.engine.request import Failed, Finished, Request, Sampling
from outcrop.engine.scheduler import Scheduler
from outcrop.files.gguf import ModelFile

MIB = 1 << 20


def answer(scheduler, first, length, tokens):
    events = SimpleQueue()
    prompt = [(first + i) % scheduler.vocab_size for i in range(length)]
    scheduler.submit(Request(prompt, tokens, Sampling(temperature=0)), events.put)
    while not isinstance(event := events.get(), Finished):
        if isinstance(event, Failed):
            raise event.error
    return event.timings


def main(model, length, *options):
    scheduler = Scheduler(ModelFile(Path(model)), Config(**dict(option.split("=") for option in options)))
    answer(scheduler, 1000, 256, 32)  # warms the cache and the clocks
    timings, plan = answer(scheduler, 10000, int(length), 64), scheduler.runner.plan
    result = {"options": " ".join(options), "prefill_tps": 1e3 * timings.prompt_n / timings.prompt_ms}
    result |= asdict(timings) | {
        "chunk": plan.chunk,
        "window": plan.window.tokens if plan.window else 0,
        "cache_slots": plan.cache_slots,
        "lend_slots": plan.lend_slots,
        "bytes_not_in_vram": plan.needs.between(plan.kept_slots, plan.needs.all_slots),
        "planned_disk_bytes": plan.disk_bytes_per_prompt,
        "planned_ram_mib": plan.ram // MIB,
        "peak_ram_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "planned_vram_mib": plan.vram // MIB,
    }
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "-i", "0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        result["vram_mib"] = int(subprocess.check_output(query))
    print(json.dumps({key: round(value, 3) if isinstance(value, float) else value for key, value in result.items()}))
    scheduler.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
