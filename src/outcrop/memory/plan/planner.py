"""The one planner: a pure function from a model's needs, the hardware and the options to a plan.

It never refuses. What does not fit becomes a warning, with only such advice as it has tried and found to help.
"""

from dataclasses import replace

from outcrop.config import Config
from outcrop.memory.plan.advice import advise
from outcrop.memory.plan.arrange import arrange
from outcrop.memory.plan.needs import Hardware, Needs
from outcrop.memory.plan.plan import Plan, PlanWarning
from outcrop.memory.plan.ram import with_prompt_cache
from outcrop.memory.plan.shortfalls import Limit, Shortfall, describe, limit_of, shortfalls

MORE_VRAM = "Freeing VRAM, a larger card or a smaller quant would help."
MORE_RAM = "Freeing RAM, or a smaller quant, would help."


def make_plan(needs: Needs, hardware: Hardware, config: Config) -> Plan:
    plan = arrange(needs, hardware, config)
    warnings = tuple(_warning(kind, plan, config) for kind in shortfalls(plan, config))
    return replace(with_prompt_cache(plan, config), warnings=warnings)


def _warning(kind: Shortfall, plan: Plan, config: Config) -> PlanWarning:
    limit = limit_of(kind, plan, config)
    advice = advise(kind, plan, config)
    remedy = ""
    if not advice or limit is Limit.FREE_RAM:
        remedy = MORE_VRAM if limit is Limit.VRAM else MORE_RAM
    return PlanWarning(kind, describe(kind, limit, plan, config), advice, remedy)
