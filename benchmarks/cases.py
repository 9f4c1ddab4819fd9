"""A short form of the race, for comparing options and models.

python benchmarks/cases.py MODEL [sampled=1] [option=value ...]      options as for outcrop.Engine

`sampled` runs it again at temperature 1.
"""

import sys
from statistics import mean

from common import answer, drift, engine, ids, parse, show

from outcrop.sampling import Sampling

SAMPLED = Sampling(temperature=1, top_k=40, top_p=0.95, min_p=0)


def measure(loop, **fields):
    """The same topics every time, each of which pushes the one before out of the cache."""
    fields |= {"cache_prompt": False}
    shorts = [answer(loop, ids(loop, first, 400), 1, **fields) for first in (10000, 20000)]
    answers = [answer(loop, ids(loop, first, 256), 128, **fields) for first in (30000, 40000)]
    return {
        "decode_tps": mean(each.tps for each in answers),
        "hit_rate": mean(each.timings.expert_hit_rate or 0 for each in answers),
        "short_ms": mean(each.timings.prompt_ms for each in shorts),
    }


def main(model, *options):
    given = {"max_context": 36864, "spec": 0, "quiet": True, "cache_spill_mib": 0} | parse(options)
    sampled = given.pop("sampled", None)
    with engine(model, **given) as loop:
        answer(loop, ids(loop, 1000, 256), 64)  # This warms the clocks, and times the lanes.
        result = {"options": " ".join(options), "slots": loop.loaded.plan.cache_frames} | measure(loop)
        result["prefill_4k_tps"] = 4096e3 / answer(loop, ids(loop, 50000, 4096), 1).timings.prompt_ms
        show(result | {"drift": drift(loop)})
        if sampled:
            show({"sampled": True} | measure(loop, sampling=SAMPLED))


if __name__ == "__main__":
    main(*sys.argv[1:])
