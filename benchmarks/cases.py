"""A short form of the race, for comparing options and models.

python benchmarks/cases.py MODEL [sampled=1] [splits=auto,0,0.5] [option=value ...]      options as for outcrop.Engine

`sampled` runs it again at temperature 1, and `splits` again with each of those values of --pcie-frac.
"""

import sys
from functools import partial
from statistics import mean

from common import answer, drift, engine, ids, parse, show

from outcrop.runner.loaded import Program
from outcrop.sampling import Sampling

SAMPLED = Sampling(temperature=1, top_k=40, top_p=0.95, min_p=0)


def measure(scheduler, **fields):
    """The same topics every time, each of which pushes the one before out of the cache."""
    fields |= {"cache_prompt": False}
    shorts = [answer(scheduler, ids(scheduler, first, 400), 1, **fields) for first in (10000, 20000)]
    answers = [answer(scheduler, ids(scheduler, first, 256), 128, **fields) for first in (30000, 40000)]
    return {
        "decode_tps": mean(each.tps for each in answers),
        "hit_rate": mean(each.timings.expert_hit_rate or 0 for each in answers),
        "short_ms": mean(each.timings.prompt_ms for each in shorts),
    }


def set_split(loaded, share):
    """What --pcie-frac does, without loading the model again, between two steps. A negative share is `auto`."""
    recordings = [program.recording for program in loaded.steps]
    for launch in (launch for each in recordings for launch in each.launches if launch.kernel == "dispatch"):
        launch.args.pull_share = share
    loaded.steps[:] = map(Program, loaded.device.prepare([each.launches for each in recordings]), recordings)


def main(model, *options):
    given = {"max_context": 36864, "spec": 0, "quiet": True, "cache_spill_mib": 0} | parse(options)
    sampled, splits = given.pop("sampled", None), given.pop("splits", "")
    with engine(model, **given) as scheduler:
        answer(scheduler, ids(scheduler, 1000, 256), 64)  # warms the clocks, and times the lanes
        result = {"options": " ".join(options), "slots": scheduler.loaded.plan.cache_slots} | measure(scheduler)
        result["prefill_4k_tps"] = 4096e3 / answer(scheduler, ids(scheduler, 50000, 4096), 1).timings.prompt_ms
        show(result | {"drift": drift(scheduler)})
        if sampled:
            show({"sampled": True} | measure(scheduler, sampling=SAMPLED))
        for share in filter(None, splits.split(",")):
            scheduler._errand(partial(set_split, scheduler.loaded, -1 if share == "auto" else float(share)))
            show({"split": share} | measure(scheduler))


if __name__ == "__main__":
    main(*sys.argv[1:])
