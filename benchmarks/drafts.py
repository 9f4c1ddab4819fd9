"""Times drafts from a head on a model from make_model.py, and checks the drift with drafts and with neighbours.

python benchmarks/drafts.py MODEL mtp=HEAD [option=value ...]      options as for outcrop.Engine; see make_head.py
"""

import sys
from dataclasses import replace
from statistics import median

from common import answer, drift, engine, ids, parse, show


def main(model, *options):
    with engine(model, **parse(options)) as scheduler:
        drafter, steps, topics = scheduler._drafter, [], iter(range(1000, 200000, 2560))
        time_step, result = drafter.pace.time_step, {"options": " ".join(options)}
        drafter.pace.time_step = lambda *step: (steps.append(step), time_step(*step))
        answer(scheduler, ids(scheduler, next(topics), 256), 256)
        for name, depth in (("auto", None), ("three", 3)):  # one load serves both
            drafter._config, steps[:] = replace(scheduler.loaded.config, spec=depth), []
            found = [answer(scheduler, ids(scheduler, next(topics), 256), 256) for _ in range(3)]
            result[f"{name}_tps"] = median(each.tps for each in found)
            result[f"{name}_right"] = [
                sum(getattr(each.timings, f"draft_n{s}") for each in found) for s in ("_accepted", "")
            ]
        result["verify_4_ms"] = 1e3 * median(seconds for rows, _, seconds in steps if rows == 4)
        result |= {"row_cost": drafter.pace.row, "head_cost": drafter.pace.head}
        show(result | {"drift": drift(scheduler), "drift_with_neighbours": drift(scheduler, 2)})


if __name__ == "__main__":
    main(*sys.argv[1:])
