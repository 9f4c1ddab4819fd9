"""The one planner: a pure function from a model's needs, the hardware and the options to a plan.

It never refuses. What does not fit becomes a warning, with only such advice as it has tried and found to help.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from outcrop.config import Config
from outcrop.kernels.ops import THIN_ROWS
from outcrop.memory.plan.arrange import arrange, wanted_chunk, with_prompt_cache
from outcrop.memory.plan.needs import GIB, MIB, Hardware, Needs
from outcrop.memory.plan.plan import Caution, Plan

# The values that advice takes, in GiB, to two digits.
BUDGETS = [*(n / 10**places for places in (4, 3, 2, 1) for n in range(10, 100)), *range(10, 100), *range(100, 4000, 10)]
WORTH_SAYING = 0.9  # advice that is no cure leaves at most this share of a shortfall
SACRIFICES = (
    "max_context",
    "parallel",
    "kv",
    "kv_resident",
    "spec",
)  # they shrink the needs, at a cost to the user

MORE_VRAM = "Freeing VRAM, a larger card or a smaller quant would help."
MORE_RAM = "Freeing RAM, or a smaller quant, would help."


def make_plan(needs: Needs, hardware: Hardware, config: Config) -> Plan:
    plan = arrange(needs, hardware, config)
    warnings = tuple(_warning(kind, plan, config) for kind in _shortfalls(plan, config))
    return replace(with_prompt_cache(plan, config), warnings=warnings)


def _shortfalls(plan: Plan, config: Config) -> dict[str, int]:
    """How far the plan falls short, for each kind of warning that it earns."""
    return {kind: amount for kind, amount in _amounts(plan, config).items() if amount > 0}


def _amounts(plan: Plan, config: Config) -> dict[str, int]:
    """The gravest first."""
    needs, gpu, asked_ram = plan.needs, plan.hardware.vram is not None, config.resident_budget_gib
    wants_slots = gpu and needs.layers > 0 and config.expert_cache != 0 and plan.vram <= plan.vram_budget
    return {
        "vram": plan.vram - plan.vram_budget,
        "ram": plan.ram_to_take - plan.hardware.ram,
        "ram budget": 0 if asked_ram is None else plan.ram_for_experts - int(asked_ram * GIB),
        "card": gpu * (int((config.vram_budget_gib or 0) * GIB) - plan.vram_budget),
        "no slots": wants_slots and not plan.cache_slots,
        "cache": gpu * (min(config.expert_cache or 0, needs.all_slots) - plan.cache_slots),
        "chunk": isinstance(config.prefill, int) * (wanted_chunk(needs, plan.hardware, config) - plan.chunk),
        "window": bool(needs.layers) * (min(config.prefill_window or 0, needs.context) - plan.window_tokens),
        "ssd": plan.ssd_slots,
        "lend": 0 if plan.ssd_slots else plan.lend_slots - plan.lend_slots_in_ram,
    }


def _size(nbytes: int) -> str:
    return f"{nbytes / GIB:,.2f} GiB" if nbytes >= GIB // 10 else f"{nbytes / MIB:.1f} MiB"


def _limit(kind: str, plan: Plan, config: Config) -> tuple[str, str]:
    """What stands in the way, and the remedy to give if no option helps."""
    needs, hardware, asked_vram, asked_ram = (
        plan.needs,
        plan.hardware,
        config.vram_budget_gib,
        config.resident_budget_gib,
    )
    in_ram = kind in ("ram", "ram budget", "ssd", "lend")
    by_budget = kind == "ram budget" or (asked_ram is not None and int(asked_ram * GIB) == plan.ram_budget)
    if kind in ("chunk", "window"):  # either memory can be the limit, so lift those on RAM and see

        def eased(ram: int) -> bool:
            lifted = replace(config, resident_budget_gib=ram / GIB)
            tried = arrange(needs, replace(hardware, ram=ram), lifted)
            return _amounts(tried, lifted)[kind] < _amounts(plan, config)[kind]

        by_budget = asked_ram is not None and eased(hardware.ram)
        in_ram = by_budget or hardware.vram is None or eased(1 << 50)
    if in_ram and by_budget and kind != "ram":
        return f"--resident-budget-gib {asked_ram:g}", MORE_RAM
    if in_ram:
        return f"the free RAM ({_size(hardware.ram)})", MORE_RAM
    if asked_vram is None:
        return (
            f"the free VRAM ({_size(hardware.vram or 0)}) less --vram-reserve-mib {config.vram_reserve_mib}",
            MORE_VRAM,
        )
    if int(asked_vram * GIB) == plan.vram_budget:
        return f"--vram-budget-gib {asked_vram:g}", MORE_VRAM
    return f"the free VRAM ({_size(plan.vram_budget)})", MORE_VRAM


def _warning(kind: str, plan: Plan, config: Config) -> Caution:
    needs, (limit, remedy) = plan.needs, _limit(kind, plan, config)
    parts = f"dense weights {_size(needs.weights)}, KV cache {_size(needs.kv)}, recurrent state {_size(needs.state)}"
    reads = f"A {plan.prompt:,}-token prompt will read up to {_size(plan.disk_bytes_per_prompt)} from it."
    windows = f"Windows have {plan.window_tokens:,} tokens" if plan.window else "Prompts have no window"
    cause = {
        "vram": f"The model needs {_size(plan.vram)} of VRAM before any expert ({parts}), which is more than {limit}.",
        "ram": f"The model needs at least {_size(plan.ram_to_take)} of RAM, which is more than {limit}.",
        "ram budget": f"Experts need {_size(plan.ram_for_experts)} of RAM just to pass through, more than {limit}.",
        "card": f"--vram-budget-gib is more than {limit}, so that is the budget.",
        "no slots": f"After {parts}, {limit} leaves no room for experts, so every one is a miss.",
        "cache": f"--expert-cache {config.expert_cache} is too large: {limit} has room for {plan.cache_slots:,}.",
        "chunk": f"Chunks have {plan.chunk:,} tokens, since {limit} has no room for --prefill {config.prefill}.",
        "window": f"{windows}, since {limit} has no room for --prefill-window {config.prefill_window}.",
        "ssd": f"{plan.ssd_slots:,} experts ({_size(needs.between(plan.cache_slots, plan.unbacked))}) stay on the "
        f"disk, since {limit} has no room for them. {reads}",
        "lend": f"Prompts borrow {plan.lend_slots:,} cache slots, and {limit} has room for {plan.lend_slots_in_ram:,} "
        f"of their experts. The rest come from the disk. {reads}",
    }[kind]
    advice = tuple(change for each in _choices(kind, plan, config) if (change := _nearest(kind, plan, config, *each)))
    return Caution(kind, cause, advice, "" if advice and not limit.startswith("the free RAM") else remedy)


def _choices(kind: str, plan: Plan, config: Config) -> Iterator[tuple[str, Sequence[object]]]:
    """The options that may help, each with its values from the nearest to the furthest."""
    needs, hardware = plan.needs, plan.hardware
    everything = needs.slot_bytes(needs.all_slots)

    def halves(value: int, least: int) -> list[int]:
        return [value >> n for n in range(1, 8) if value >> n >= least]

    def budgets(now: int, most: int) -> list[float]:
        return [gib for gib in BUDGETS if now < int(gib * GIB) <= most]

    if kind == "card":
        yield "vram_budget_gib", [plan.vram_budget * 100 // GIB / 100] * (plan.vram_budget > GIB // 100)
        return
    what_fits = {
        "cache": ("expert_cache", [plan.cache_slots]),
        "chunk": ("prefill", [plan.chunk]),
        "window": ("prefill_window", [plan.window_tokens]),
    }
    if kind in what_fits:
        yield what_fits[kind]
    if kind in ("ram budget", "chunk", "window", "ssd", "lend"):
        if config.resident_budget_gib is None:
            yield "resident_experts", [True] * (not config.resident_experts)
        else:
            yield "resident_budget_gib", budgets(int(config.resident_budget_gib * GIB), hardware.ram)
    if kind in ("ram", "ssd", "lend") and config.cache_ram:
        yield "cache_ram", halves(config.cache_ram, 1)
    if kind == "lend":
        yield "prefill", halves(plan.chunk, THIN_ROWS)
        yield "prefill_window", halves(plan.window_tokens, plan.chunk)
    if kind in ("ssd", "lend") and config.expert_cache is not None:
        yield "expert_cache", ["auto"]
    if hardware.vram is not None and kind not in ("ram", "ram budget"):
        buffers = needs.buffers(wanted_chunk(needs, hardware, config)) + needs.context * needs.residual
        ample = 2 * (plan.vram + everything + buffers)
        yield "vram_budget_gib", budgets(plan.vram_budget, ample if hardware.imagined else hardware.vram)
    asked = {"chunk": config.prefill, "window": config.prefill_window}.get(kind)  # a shorter context would cut it too
    yield "max_context", halves(needs.context, max(512, int(asked or 0)))
    yield "parallel", halves(needs.sequences, 1)
    yield "kv", ["int8"] * (config.kv != "int8")
    if hardware.vram is not None:
        yield "kv_resident", halves(min(config.kv_resident, needs.context), 1024)
    yield "spec", [0] * (config.spec != 0)
    if kind == "vram":
        yield "device", ["cpu"]


def _nearest(kind: str, plan: Plan, config: Config, option: str, values: Sequence[object]) -> Mapping[str, object]:
    """The first of the values that helps as much as the last does, if that is enough to mention."""
    before = _amounts(plan, config)
    graver = [*before][: [*before].index(kind)]

    def left(value: Any) -> float:
        """The share of the shortfall that remains: all of it, if a graver one appears."""
        changed = replace(config, **{option: value})
        needs, hardware = plan.needs.under(changed) if option in SACRIFICES else plan.needs, plan.hardware
        tried = arrange(needs, replace(hardware, vram=None) if option == "device" else hardware, changed)
        after = _shortfalls(tried, changed)
        if any(before[each] <= 0 for each in graver if each in after) or (option == "device" and "ram" in after):
            return 1
        if kind == "ssd" and "lend" in after:  # nearly a cure, but advice covers the loan too if it can
            return 0.001
        return after.get(kind, 0) / before[kind]

    enough = 0 if option in SACRIFICES else WORTH_SAYING
    if not values or (best := left(values[-1])) > enough:
        return {}
    return {option: values[bisect_left(values, True, hi=len(values) - 1, key=lambda value: left(value) <= best)]}
