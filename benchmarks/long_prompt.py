"""Reads long prompts, and prints the time and bytes of each, and the memory used, beside the plan's.

python benchmarks/long_prompt.py MODEL TOKENS[,TOKENS...] [option=value ...]      options as for outcrop.Engine
"""

import resource
import sys
from dataclasses import asdict

from common import answer, drift, engine, ids, parse, show, vram_mib

MIB = 1 << 20


def main(model, lengths, *options):
    with engine(model, **parse(options)) as loop:
        answer(loop, ids(loop, 1000, 256), 32)  # warms the cache and the clocks
        plan = loop.loaded.plan
        first = 10000
        for length in map(int, lengths.split(",")):
            found = answer(loop, ids(loop, first, length), 128)
            speeds = {"prefill_tps": 1e3 * length / found.timings.prompt_ms, "decode_tps": found.tps}
            show(speeds | asdict(found.timings))
            first += length + 2048
        result = {
            "options": " ".join(options),
            "drift": drift(loop),
            "chunk": plan.chunk,
            "window": plan.window_tokens,
            "cache_slots": plan.cache_frames,
            "lend_slots": sum(each.lend_frames for each in plan.segments),
            "bytes_not_in_vram": sum(
                each.needs.bytes_between(each.kept_frames, each.needs.all_frames) for each in plan.segments
            ),
            "planned_disk_bytes": sum(each.disk_bytes_per_prompt for each in plan.segments),
            "planned_ram_mib": plan.ram // MIB,
            "peak_ram_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            "planned_vram_mib": plan.vram // MIB,
        }
        used = vram_mib()
        if used:
            result["vram_mib"] = used
        show(result)


if __name__ == "__main__":
    main(*sys.argv[1:])
