"""A plan in a few plain sentences: it fits, or what it lacks and which file to take instead."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from outcrop.config import Config
from outcrop.memory.plan.arrange import arrange
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.memory.plan.needs import GIB, MIB
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.shares import share_out
from outcrop.memory.plan.shortfalls import Shortfall, shortfalls

RAM_STEP = 16 * MIB  # The missing RAM is found to within this.


@dataclass(frozen=True)
class Verdict:
    text: str
    fits: bool = False  # It loads, and VRAM or RAM holds every expert.
    missing_ram: int = 0
    missing_vram: int = 0

    def as_json(self) -> dict[str, Any]:
        return {
            "fits": self.fits,
            "ram_missing_bytes": self.missing_ram,
            "vram_missing_bytes": self.missing_vram,
            "verdict": self.text,
        }


def judge(plan: ModelPlan, config: Config, savings: Mapping[str, int]) -> Verdict:
    """`savings` has the names of smaller files of the same model, with the bytes by which they are smaller."""
    found = _all_shortfalls(plan.segments, config)
    if Shortfall.VRAM in found:
        return Verdict(
            f"It does not fit: it wants {_gib(found[Shortfall.VRAM])} GiB more VRAM before any expert. "
            "Take a smaller file, or run it with --device cpu.",
            missing_vram=found[Shortfall.VRAM],
        )
    if _holds_everything(found):
        text = f"It fits, with a context of {plan.pool_tokens:,} tokens."
        if Shortfall.LEND in found:
            text += " Long prompts will read some experts from the disk."
        return Verdict(text, fits=True)

    missing = _missing_ram(plan, config)
    if Shortfall.RAM in found:
        text = "It does not fit, and would run out of RAM."
    else:
        text = f"It runs, but slowly: {_gib(plan.ssd_bytes)} GiB of experts stay on the disk."
    if missing:
        total = _gib(plan.segments[0].hardware.ram + missing)
        text += f" It wants {_gib(missing)} GiB more RAM ({total} GiB free in all). {_other_file(missing, savings)}"
    if config.resident_budget_gib is not None:
        text += " That is without --resident-budget-gib." if missing else " Without --resident-budget-gib it fits."
    return Verdict(text, missing_ram=missing)


def _all_shortfalls(plans: Iterable[Plan], config: Config) -> Counter[Shortfall]:
    return sum((Counter(shortfalls(plan, config)) for plan in plans), Counter())


def _holds_everything(found: Counter[Shortfall]) -> bool:
    return not found.keys() & {Shortfall.RAM, Shortfall.SSD}


def _missing_ram(plan: ModelPlan, config: Config) -> int:
    """The least further RAM with which no expert stays on the disk, if no budget holds them back."""
    config = replace(config, resident_budget_gib=None)
    needs = [each.needs for each in plan.segments]

    def suffices(steps: int) -> bool:
        larger = [replace(each.hardware, ram=each.hardware.ram + steps * RAM_STEP) for each in plan.segments]
        pairs = zip(needs, share_out(needs, larger, config), strict=True)
        return _holds_everything(_all_shortfalls([arrange(own, hardware, config) for own, hardware in pairs], config))

    everything = sum(each.ram_besides_experts + each.needs.frame_bytes(each.needs.all_frames) for each in plan.segments)
    plenty = 2 * (everything + GIB)
    return RAM_STEP * bisect_left(range(plenty // RAM_STEP), True, key=suffices)


def _other_file(missing: int, savings: Mapping[str, int]) -> str:
    """It goes by size, which is nearly all experts."""
    enough = [name for name, saving in savings.items() if saving >= missing]
    if enough:
        return f"Or take {min(enough, key=savings.__getitem__)}, the largest file there that should fit."
    if savings:
        return f"No file there is small enough; the nearest is {max(savings, key=savings.__getitem__)}."
    return f"Or take a file that is {math.ceil(missing / 1e8) / 10:,.1f} GB smaller."


def _gib(nbytes: int) -> str:
    """Rounded up, so that having that much is enough."""
    return f"{math.ceil(10 * nbytes / GIB) / 10:,.1f}"
