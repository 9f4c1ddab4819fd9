"""The one planner: a pure function from a model's needs, the hardware and the options to a plan.

It never refuses. What does not fit becomes a warning, with only such advice as it has tried and found to help.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from outcrop.config import Config
from outcrop.plan.arrange import arrange, wanted_chunk
from outcrop.plan.needs import GIB, Hardware, Needs
from outcrop.plan.plan import Caution, Plan

STEPS_PER_GIB = 100


def gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.2f} GiB"


def _chunk_shortfall(plan: Plan, config: Config) -> int:
    return wanted_chunk(plan.needs, plan.hardware, config) - plan.chunk if isinstance(config.prefill, int) else 0


def _window_shortfall(plan: Plan, config: Config) -> int:
    wanted = min(config.prefill_window or 0, plan.needs.context) * bool(plan.needs.layers)
    return wanted - (plan.window.tokens if plan.window else 0)


def _on_gpu(plan: Plan) -> bool:
    return plan.hardware.vram is not None


# How far a plan falls short, for each kind of warning. Zero or less is not at all.
SHORTFALLS: dict[str, Callable[[Plan, Config], int]] = {
    "vram": lambda plan, _: plan.vram - plan.vram_budget,
    "card": lambda plan, config: (int((config.vram_budget_gib or 0) * GIB) - plan.vram_budget) * _on_gpu(plan),
    "no slots": lambda plan, config: (
        _on_gpu(plan) and config.expert_cache != 0 and plan.needs.layers > 0 == plan.cache_slots
    ),
    "cache": lambda plan, config: (
        (min(config.expert_cache or 0, plan.needs.all_slots) - plan.cache_slots) * _on_gpu(plan)
    ),
    "chunk": _chunk_shortfall,
    "window": _window_shortfall,
    "ram": lambda plan, _: plan.ram - plan.hardware.process - plan.hardware.ram,
    "ram budget": lambda plan, config: (
        (config.resident_budget_gib is not None)
        * (plan.ram_experts + plan.transit_bytes - int((config.resident_budget_gib or 0) * GIB))
    ),
    "ssd": lambda plan, _: plan.ssd_slots,
    "lend": lambda plan, _: 0 if plan.ssd_slots else plan.lend_slots - plan.lend_slots_in_ram,
}


def make_plan(needs: Needs, hardware: Hardware, config: Config) -> Plan:
    plan = arrange(needs, hardware, config)
    kinds = [kind for kind, shortfall in SHORTFALLS.items() if shortfall(plan, config) > 0]
    warnings = (Caution(kind, _cause(kind, plan, config), tuple(_advice(kind, plan, config))) for kind in kinds)
    return replace(plan, warnings=tuple(warnings))


def _cause(kind: str, plan: Plan, config: Config) -> str:
    needs, asked_vram, asked_ram = plan.needs, config.vram_budget_gib, config.resident_budget_gib
    by_budget = asked_vram is not None and int(asked_vram * GIB) == plan.vram_budget
    vram = f"--vram-budget-gib {asked_vram:g}" if by_budget else f"the free VRAM ({gib(plan.vram_budget)})"
    ram = f"the free RAM, which leaves {gib(plan.ram_budget)} for experts,"
    if asked_ram is not None and int(asked_ram * GIB) == plan.ram_budget:
        ram = f"--resident-budget-gib {asked_ram:g}"
    limit = ram if not _on_gpu(plan) or plan.transit.slots else vram
    parts = f"dense weights {gib(needs.weights)}, KV cache {gib(needs.kv)}, recurrent state {gib(needs.state)}"
    reads = f"A {plan.prompt:,}-token prompt will read up to {gib(plan.disk_bytes_per_prompt)} from it."
    return {
        "vram": f"The model needs {gib(plan.vram)} of VRAM before any expert ({parts}), which is more than {vram}.",
        "card": f"Only {gib(plan.vram_budget)} of VRAM is free, so that is the budget.",
        "no slots": f"After {parts}, {vram} leaves no room for experts, so every one is a miss.",
        "cache": f"--expert-cache {config.expert_cache} is too large: {vram} has room for {plan.cache_slots:,}.",
        "chunk": f"Chunks have {plan.chunk:,} tokens, since {limit} has no room for --prefill {config.prefill}.",
        "window": f"Windows have {plan.window.tokens if plan.window else 0:,} tokens, since {limit} has no room for "
        f"--prefill-window {config.prefill_window}.",
        "ram": f"The model needs at least {gib(plan.ram - plan.hardware.process)} of RAM, and "
        f"{gib(plan.hardware.ram)} is free.",
        "ram budget": f"Experts need {gib(plan.transit_bytes)} of RAM just to pass through, which is more than "
        f"{ram.rstrip(',')}.",
        "ssd": f"{plan.ssd_slots:,} experts ({gib(needs.between(plan.cache_slots, plan.unbacked))}) stay on the disk, "
        f"since {ram} has no room for them. {reads}",
        "lend": f"Prompts borrow {plan.lend_slots:,} cache slots, and {ram} has room for {plan.lend_slots_in_ram:,} of "
        f"their experts. The rest come from the disk. {reads}",
    }[kind]


def _advice(kind: str, plan: Plan, config: Config) -> Iterator[Mapping[str, object]]:
    """Each option's value nearest to the present one that ends the shortfall, and leaves no worse one."""
    needs, hardware = plan.needs, plan.hardware
    worse = {"ssd": ["lend"], "lend": ["ssd"], "cache": ["vram"], "no slots": ["vram"]}.get(kind, [])

    def cures(**change: Any) -> bool:
        changed = replace(config, **change)
        resized = needs.resized(change.get("max_context", needs.context), change.get("parallel", needs.sequences))
        tried = arrange(resized, hardware, changed)
        return all(SHORTFALLS[each](tried, changed) <= 0 for each in (kind, *worse))

    def raised(option: str, now: int, most: int) -> Iterator[Mapping[str, object]]:
        steps = range(now * STEPS_PER_GIB // GIB + 1, math.ceil(most * STEPS_PER_GIB / GIB) + 1)
        if steps and cures(**{option: steps[-1] / STEPS_PER_GIB}):
            found = bisect_left(steps, True, key=lambda step: cures(**{option: step / STEPS_PER_GIB}))
            yield {option: steps[found] / STEPS_PER_GIB}

    def first(option: str, *values: object) -> Iterator[Mapping[str, object]]:
        cure = next((value for value in values if value != getattr(config, option) and cures(**{option: value})), None)
        yield from [] if cure is None else [{option: cure}]

    everything = needs.slot_bytes(needs.all_slots)
    if kind == "card":
        yield from first("vram_budget_gib", plan.vram_budget * STEPS_PER_GIB // GIB / STEPS_PER_GIB or 0.001)
        return
    if kind in ("cache", "chunk", "window"):
        option = {"cache": "expert_cache", "chunk": "prefill", "window": "prefill_window"}[kind]
        yield from first(
            option, {"cache": plan.cache_slots, "chunk": plan.chunk}.get(kind, plan.window.tokens if plan.window else 0)
        )
    if config.resident_budget_gib is not None and kind in ("ssd", "lend", "ram budget", "chunk", "window"):
        yield from raised("resident_budget_gib", plan.ram_budget, min(hardware.ram, 2 * everything))
    elif kind in ("ssd", "lend"):
        yield from first("resident_experts", True)
    if hardware.vram is not None and kind not in ("ram", "ram budget"):
        ample = plan.vram + everything + 2 * needs.buffers(wanted_chunk(needs, hardware, config))
        yield from raised(
            "vram_budget_gib",
            plan.vram_budget,
            ample if hardware.imagined else min(ample, hardware.vram - GIB // STEPS_PER_GIB),
        )
    yield from first("max_context", *(needs.context >> n for n in range(1, 7) if needs.context >> n >= 512))
    yield from first("parallel", *range(min(needs.sequences - 1, 3), 0, -1))
    if kind == "vram":
        yield {"device": "cpu"}
