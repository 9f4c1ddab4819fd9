"""Times drafts from a head on a model from make_model.py, and checks the drift with drafts and with neighbours.

python benchmarks/drafts.py MODEL mtp=HEAD [spec=3] [option=value ...]      options as for outcrop.Engine

make_head.py makes the head. `step_ms` has the median time of a step for each number of rows.
"""

import sys
from collections import defaultdict
from statistics import median

from common import answer, drift, engine, ids, parse, show

from outcrop.runner.runner import Runner
from outcrop.runner.work import DraftStep, Step


class Timed(Runner):
    """Notes the milliseconds of the head's runs, and of steps by their rows."""

    def __init__(self, loaded):
        super().__init__(loaded)
        self.head_ms = []
        self.step_ms = defaultdict(list)

    def run(self, work, *rest):
        result = super().run(work, *rest)
        if isinstance(work, DraftStep):
            self.head_ms.append(result.cost.busy_ns / 1e6)
        elif isinstance(work, Step):
            self.step_ms[sum(item.count for item in work.items)].append(result.cost.busy_ns / 1e6)
        return result


def main(model, *options):
    with engine(model, make_runner=Timed, **parse(options)) as loop:
        _, *found = [answer(loop, ids(loop, first, 256), 256) for first in range(1000, 11000, 2560)]
        timed = loop.runner
        result = {
            "options": " ".join(options),
            "tps": median(each.tps for each in found),
            "drafted": sum(each.timings.draft_n for each in found),
            "right": sum(each.timings.draft_n_accepted for each in found),
            "head_ms": median(timed.head_ms) if timed.head_ms else None,
            "step_ms": {rows: round(median(ms), 2) for rows, ms in sorted(timed.step_ms.items())},
        }
        show(result | {"drift": drift(loop), "drift_with_neighbours": drift(loop, 2)})


if __name__ == "__main__":
    main(*sys.argv[1:])
