"""The ways in which a plan can fall short of the options or the machine, and the limit that is to blame."""

from dataclasses import replace
from enum import StrEnum

from outcrop.config import Config
from outcrop.memory.plan.arrange import arrange, wanted_chunk
from outcrop.memory.plan.needs import ENDLESS_RAM, GIB, MIB
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.vram import reserve_mib


class Shortfall(StrEnum):
    """The gravest comes first."""

    VRAM = "vram"
    RAM = "ram"
    RAM_BUDGET = "ram budget"
    CARD = "card"
    NO_FRAMES = "no slots"
    CACHE = "cache"
    CHUNK = "chunk"
    WINDOW = "window"
    SSD = "ssd"
    LEND = "lend"


class Limit(StrEnum):
    FREE_RAM = "free RAM"
    RAM_BUDGET = "RAM budget"
    VRAM = "VRAM"


def shortfalls(plan: Plan, config: Config) -> dict[Shortfall, int]:
    """Those that the plan has, the gravest first, each with how far it falls short in bytes, frames or tokens."""
    needs = plan.needs
    hardware = plan.hardware
    amounts = {
        Shortfall.VRAM: plan.vram - plan.vram_budget,
        Shortfall.RAM: plan.ram_to_take - hardware.own_ram,
        Shortfall.SSD: plan.ssd_frames,
    }
    asked_ram = hardware.asked_ram(config)
    if asked_ram is not None:
        amounts[Shortfall.RAM_BUDGET] = plan.ram_for_experts - asked_ram
    if plan.has_vram:
        amounts[Shortfall.CARD] = (hardware.asked_vram(config) or 0) - plan.vram_budget
        amounts[Shortfall.CACHE] = min(hardware.asked_frames(config) or 0, needs.all_frames) - plan.cache_frames
        wants_frames = needs.layers > 0 and hardware.asked_frames(config) != 0
        if wants_frames and not plan.cache_frames and plan.vram <= plan.vram_budget:
            amounts[Shortfall.NO_FRAMES] = 1
    if isinstance(config.prefill, int):
        amounts[Shortfall.CHUNK] = wanted_chunk(needs, plan.hardware, config) - plan.chunk
    if needs.layers:
        amounts[Shortfall.WINDOW] = min(config.prefill_window or 0, needs.pool_tokens) - plan.window_tokens
    if not plan.ssd_frames:
        amounts[Shortfall.LEND] = plan.lend_frames - plan.lend_frames_in_ram
    return {kind: amounts[kind] for kind in Shortfall if amounts.get(kind, 0) > 0}


def limit_of(kind: Shortfall, plan: Plan, config: Config) -> Limit:
    """What stands in the way."""
    budget_gib = config.resident_budget_gib
    match kind:
        case Shortfall.RAM:
            return Limit.FREE_RAM
        case Shortfall.RAM_BUDGET:
            return Limit.RAM_BUDGET
        case Shortfall.SSD | Shortfall.LEND:
            budget_binds = plan.hardware.asked_ram(config) == plan.ram_budget
            return Limit.RAM_BUDGET if budget_binds else Limit.FREE_RAM
        case Shortfall.CHUNK | Shortfall.WINDOW:  # Either memory can be the limit, so try with more RAM.
            if budget_gib is not None and _eased_by_ram(kind, plan, config, plan.hardware.ram):
                return Limit.RAM_BUDGET
            if not plan.has_vram or _eased_by_ram(kind, plan, config, ENDLESS_RAM):
                return Limit.FREE_RAM
    return Limit.VRAM


def _eased_by_ram(kind: Shortfall, plan: Plan, config: Config, ram: int) -> bool:
    """Whether the shortfall is smaller on a machine with that much free RAM, all of which experts may take."""
    lifted = replace(config, resident_budget_gib=ram / GIB)
    tried = arrange(plan.needs, replace(plan.hardware, ram=ram), lifted)
    return shortfalls(tried, lifted).get(kind, 0) < shortfalls(plan, config)[kind]


def describe(kind: Shortfall, limit: Limit, plan: Plan, config: Config) -> str:
    needs = plan.needs
    named = _name_limit(limit, plan, config)
    kv = _size(needs.kv + needs.sliding_kv)
    state = _size(needs.state - needs.sliding_kv)
    parts = f"dense weights {_size(needs.weights)}, KV cache {kv}, recurrent state {state}"
    reads = ""
    if plan.vram <= plan.vram_budget:  # Otherwise the chunk is only a stand-in, and so would this figure be.
        reads = f" A {plan.prompt:,}-token prompt will read up to {_size(plan.disk_bytes_per_prompt)} from it."
    match kind:
        case Shortfall.VRAM:
            return (
                f"The model needs {_size(plan.vram)} of VRAM before any expert ({parts}), which is more than {named}."
            )
        case Shortfall.RAM:
            return f"The model needs at least {_size(plan.ram_to_take)} of RAM, which is more than {named}."
        case Shortfall.RAM_BUDGET:
            return f"Experts need {_size(plan.ram_for_experts)} of RAM just to pass through, more than {named}."
        case Shortfall.CARD:
            return f"--vram-budget-gib is more than {named}, so that is the budget."
        case Shortfall.NO_FRAMES:
            if plan.extra_frames_per_layer:
                return f"After {parts}, {named} leaves experts only the KV cache and state that are unused."
            return f"After {parts}, {named} leaves no room for experts, so every one is a miss."
        case Shortfall.CACHE:
            return f"--expert-cache {config.expert_cache} is too large: {named} has room for {plan.cache_frames:,}."
        case Shortfall.CHUNK:
            return f"Chunks have {plan.chunk:,} tokens, since {named} has no room for --prefill {config.prefill}."
        case Shortfall.WINDOW:
            windows = f"Windows have {plan.window_tokens:,} tokens" if plan.window else "Prompts have no window"
            return f"{windows}, since {named} has no room for --prefill-window {config.prefill_window}."
        case Shortfall.SSD:
            return (
                f"{plan.ssd_frames:,} experts ({_size(plan.ssd_bytes)}) stay on the disk, since {named} has no room "
                f"for them.{reads}"
            )
        case Shortfall.LEND:
            return (
                f"Prompts borrow {plan.lend_frames:,} cache slots, and {named} has room for "
                f"{plan.lend_frames_in_ram:,} of their experts. The rest come from the disk.{reads}"
            )


def _name_limit(limit: Limit, plan: Plan, config: Config) -> str:
    hardware = plan.hardware
    share = "" if hardware.is_only_segment else "its share of "
    if limit is Limit.RAM_BUDGET:
        return f"{share}--resident-budget-gib {config.resident_budget_gib:g}"
    if limit is Limit.FREE_RAM:
        return f"{share}the free RAM ({_size(hardware.ram)})"
    if config.vram_budget_gib is None:
        return f"the free VRAM ({_size(hardware.vram)}) less --vram-reserve-mib {reserve_mib(hardware.device, config)}"
    if hardware.asked_vram(config) == plan.vram_budget:
        return f"--vram-budget-gib {config.vram_budget_of(hardware.place):g}"
    return f"the free VRAM ({_size(plan.vram_budget)})"


def _size(nbytes: int) -> str:
    return f"{nbytes / GIB:,.2f} GiB" if nbytes >= GIB // 10 else f"{nbytes / MIB:.1f} MiB"
