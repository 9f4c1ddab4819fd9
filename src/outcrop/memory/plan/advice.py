"""Finds the changes of options that lessen a shortfall, by planning again with each."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from outcrop.config import Config
from outcrop.kernels.capabilities import cpu_capabilities
from outcrop.kernels.emitter import SHORT_STEP_ROWS
from outcrop.memory.capacity import kv_resident
from outcrop.memory.plan.arrange import arrange
from outcrop.memory.plan.needs import GIB
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.shortfalls import Shortfall, shortfalls

# The budgets that are advised, in GiB, have two significant digits.
BUDGETS = [*(n / 10**places for places in (4, 3, 2, 1) for n in range(10, 100)), *range(10, 100), *range(100, 4000, 10)]
MIN_ADVISED_CONTEXT = 512
MIN_ADVISED_KV_RESIDENT = 1024

# These options shrink the needs at a cost to the user, so they are advised only if they cure the shortfall.
SACRIFICES = ("max_context", "parallel", "kv", "kv_resident", "spec")
# Any other option is advised if it leaves at most this share of the shortfall.
WORTH_SAYING = 0.9
# Taking every expert off the disk, but not covering the loan, counts as leaving this share.
NEARLY_CURED = 0.001

Candidates = tuple[str, Sequence[object]]
"""An option, and the values to try, from the nearest to the furthest."""


def advise(kind: Shortfall, plan: Plan, config: Config) -> tuple[Mapping[str, object], ...]:
    advice = []
    for option, values in _candidates(kind, plan, config):
        value = _nearest_help(kind, plan, config, option, values)
        if value is not None:
            advice.append({option: value})
    return tuple(advice)


def _nearest_help(kind: Shortfall, plan: Plan, config: Config, option: str, values: Sequence[object]) -> object:
    """The first value that helps as much as the last does, or None if even that is not worth saying."""
    if not values:
        return None
    share_left = partial(_share_left, kind, plan, config, option)
    least = share_left(values[-1])
    if least > (0 if option in SACRIFICES else WORTH_SAYING):
        return None
    return values[bisect_left(values, True, hi=len(values) - 1, key=lambda value: share_left(value) <= least)]


def _share_left(kind: Shortfall, plan: Plan, config: Config, option: str, value: Any) -> float:
    """The share of the shortfall that remains with that value. It is all of it, if a graver shortfall appears."""
    changed = replace(config, **{option: value})
    needs = plan.needs.under(changed) if option in SACRIFICES else plan.needs
    hardware = plan.hardware
    if option == "device":
        hardware = replace(hardware, device=cpu_capabilities(hardware.threads), vram=0)
    before = shortfalls(plan, config)
    after = shortfalls(arrange(needs, hardware, changed), changed)
    graver = takewhile(lambda other: other is not kind, Shortfall)
    if any(other in after and other not in before for other in graver):
        return 1
    if option == "device" and Shortfall.RAM in after:
        return 1
    if kind is Shortfall.SSD and Shortfall.LEND in after:
        return NEARLY_CURED
    return after.get(kind, 0) / before[kind]


def _candidates(kind: Shortfall, plan: Plan, config: Config) -> Iterator[Candidates]:
    if kind is Shortfall.CARD:
        if plan.vram_budget > GIB // 100:
            yield "vram_budget_gib", _among_budgets([plan.vram_budget * 100 // GIB / 100], plan, config)
        return
    yield from _asking_for_what_fits(kind, plan)
    yield from _giving_experts_more_ram(kind, plan, config)
    # The budget of an imagined card is all that the card has.
    if plan.has_vram and not plan.hardware.imagined and kind not in (Shortfall.RAM, Shortfall.RAM_BUDGET):
        yield "vram_budget_gib", _among_budgets(_budgets(plan.vram_budget, plan.hardware.vram), plan, config)
    yield from _sacrifices(kind, plan, config)
    if kind is Shortfall.VRAM and plan.hardware.is_only_segment:  # Only then does this plan cover the whole model.
        yield "device", ["cpu"]


def _among_budgets(values: Sequence[float], plan: Plan, config: Config) -> Sequence[object]:
    """The option's values that give this segment those budgets of VRAM, and leave the other GPUs in use."""
    budgets = config.vram_budgets
    place = plan.hardware.place
    if len(budgets) > 1:
        return [(*budgets[:place], value, *budgets[place + 1 :]) for value in values]
    # Without named cards, one budget means the first GPU alone, so it is advice only for a model that is there.
    is_on_first_alone = plan.hardware.is_only_segment and plan.hardware.card == 0
    return values if is_on_first_alone or config.cards else []


def _asking_for_what_fits(kind: Shortfall, plan: Plan) -> Iterator[Candidates]:
    if kind is Shortfall.CACHE:
        yield "expert_cache", [int(plan.cache_frames / plan.hardware.expert_share)]
    elif kind is Shortfall.CHUNK:
        yield "prefill", [plan.chunk]
    elif kind is Shortfall.WINDOW:
        yield "prefill_window", [plan.window_tokens]


def _giving_experts_more_ram(kind: Shortfall, plan: Plan, config: Config) -> Iterator[Candidates]:
    """These also include the options that make experts need less of it."""
    reads_the_disk = kind in (Shortfall.SSD, Shortfall.LEND)
    if reads_the_disk or kind in (Shortfall.RAM_BUDGET, Shortfall.CHUNK, Shortfall.WINDOW):
        if config.resident_budget_gib is not None:
            yield "resident_budget_gib", _budgets(int(config.resident_budget_gib * GIB), plan.hardware.ram)
        elif not config.resident_experts:
            yield "resident_experts", [True]
    if config.cache_ram and (reads_the_disk or kind is Shortfall.RAM):
        yield "cache_ram", _halves(config.cache_ram, 1)
    if kind is Shortfall.LEND:
        yield "prefill", _halves(plan.chunk, SHORT_STEP_ROWS)
        yield "prefill_window", _halves(plan.window_tokens, plan.chunk)
    if reads_the_disk and config.expert_cache is not None:
        yield "expert_cache", ["auto"]


def _sacrifices(kind: Shortfall, plan: Plan, config: Config) -> Iterator[Candidates]:
    needs = plan.needs
    # A context below the chunk or window that was asked for would only hide the shortfall.
    least_context = MIN_ADVISED_CONTEXT
    if kind is Shortfall.CHUNK and isinstance(config.prefill, int):
        least_context = max(least_context, config.prefill)
    elif kind is Shortfall.WINDOW:
        least_context = max(least_context, config.prefill_window or 0)
    yield "max_context", _halves(needs.pool_tokens, least_context)
    yield "parallel", _halves(needs.sequences, 1)
    if config.kv != "int8":
        yield "kv", ["int8"]
    if plan.has_vram:
        yield "kv_resident", _halves(min(kv_resident(config), needs.pool_tokens), MIN_ADVISED_KV_RESIDENT)
    if config.spec != 0:
        yield "spec", [0]


def _halves(value: int, least: int) -> list[int]:
    """A half, a quarter and so on, down to a 128th."""
    return [value >> n for n in range(1, 8) if value >> n >= least]


def _budgets(above: int, most: int) -> list[float]:
    return [gib for gib in BUDGETS if above < int(gib * GIB) <= most]
