"""Divides RAM between experts and the prompt cache, for a plan whose VRAM is already divided."""

from bisect import bisect_left
from dataclasses import replace

from outcrop.config import Config
from outcrop.kernels.memory import ceil_div
from outcrop.memory.plan.needs import GIB, MIB, Hardware
from outcrop.memory.plan.plan import Plan, Transit

# Pinning RAM takes time, so unless an option says otherwise, the prompt cache holds only so many full KV pools.
PROMPT_CACHE_POOLS = 32
MIN_PROMPT_CACHE = GIB // 4
MAX_PROMPT_CACHE = 8 * GIB
MAX_PARTS = 64  # A layer's experts are divided no further than this.


def fit_ram(plan: Plan, config: Config) -> Plan:
    """RAM takes the experts that VRAM lacks, then copies of the frames that are lent, then copies of the others."""
    needs = plan.needs
    budget = _expert_budget(plan, config)
    if plan.kept_frames == needs.all_frames and not config.resident_experts:  # No expert will ever leave VRAM.
        return replace(plan, ram_budget=budget, unbacked=needs.all_frames)

    all_bytes = needs.frame_bytes(needs.all_frames)
    unbacked = 0
    if all_bytes > budget:
        unbacked = min(needs.frames_within(all_bytes - budget - 1) + 1, needs.all_frames)
    if unbacked <= plan.kept_frames:
        return replace(plan, ram_budget=budget, unbacked=unbacked)

    # Some experts will come from the disk, so the budget must also cover their transit.
    def fits(count: int) -> bool:
        return all_bytes - needs.frame_bytes(count) + _transit(plan, count).frames * needs.largest_expert <= budget

    unbacked = bisect_left(range(needs.all_frames), True, lo=unbacked, key=fits)
    transit = _transit(plan, unbacked)
    if not fits(unbacked):
        transit = _transit_in_parts(plan, budget // needs.largest_expert) or transit
    return replace(plan, ram_budget=budget, unbacked=unbacked, transit=transit)


def with_prompt_cache(plan: Plan, config: Config) -> Plan:
    """It takes what the experts leave. If that is nothing, prompts are at their slowest, so it takes some headroom."""
    if config.cache_ram is not None or not config.prompt_cache:
        return plan
    needs = plan.needs
    left = plan.hardware.own_ram - plan.ram_to_take
    spared = _own_headroom(plan.hardware, config)
    available = max(left - spared, min(left, spared) // 2, 0)
    useful = max(PROMPT_CACHE_POOLS * (needs.kv + needs.host_kv + needs.state), MIN_PROMPT_CACHE)
    most = int(MAX_PROMPT_CACHE * plan.hardware.ram_share)
    return replace(plan, prompt_cache=min(available, useful, most) // MIB * MIB)


def headroom(free: int, config: Config) -> int:
    """The RAM that is left to other programs. It is less once an option says how much to take."""
    told = config.resident_experts or config.resident_budget_gib is not None
    wanted = GIB // 2 if told else max(GIB, free // 10)
    return min(wanted, free // 4)


def _own_headroom(hardware: Hardware, config: Config) -> int:
    return int(headroom(hardware.ram, config) * hardware.ram_share)


def _expert_budget(plan: Plan, config: Config) -> int:
    hardware = plan.hardware
    room = max(hardware.own_ram - plan.ram_besides_experts - _own_headroom(hardware, config), 0)
    asked = hardware.asked_ram(config)
    return room if asked is None else min(room, asked)


def _transit_in_parts(plan: Plan, frames: int) -> Transit | None:
    """A way to read each expert once through so few frames, if this plan has one. RAM holds no other experts then."""
    needs = plan.needs
    for_decoding = needs.sequences * needs.top_k
    for_drafts = for_decoding * ceil_div(needs.expert_sizes[-1], needs.largest_expert)
    if frames < max(for_decoding + ceil_div(needs.experts, MAX_PARTS), for_drafts):
        return None
    if not plan.has_vram:
        return None if plan.window else Transit(frames, in_parts=True)
    absent = needs.experts - plan.kept_frames // needs.layers
    if plan.window and plan.window.stage_bytes >= absent * needs.largest_expert:
        return Transit(frames, for_decoding, areas=1, in_parts=True)
    return None


def _transit(plan: Plan, unbacked: int) -> Transit:
    needs = plan.needs
    # This is the most experts of one layer that can be in neither VRAM nor RAM.
    absent = needs.frames_of_layer(unbacked, 0) - plan.kept_frames // needs.layers
    for_decoding = min(absent, needs.sequences * needs.top_k)
    # The MTP head's experts may each need several frames.
    for_drafts = for_decoding * ceil_div(needs.expert_sizes[-1], needs.largest_expert)
    if not plan.window:
        for_chunk = min(absent, plan.buckets[-1].rows * needs.top_k)
        return Transit(max(for_chunk, for_drafts))
    # An area is free again once a stage in VRAM has taken all of it. Otherwise each stage needs its own.
    stage_takes_all = plan.has_vram and plan.window.stage_bytes >= absent * needs.largest_expert
    areas = 1 if stage_takes_all else plan.window.stages
    return Transit(max(for_decoding + areas * absent, for_drafts), for_decoding, areas)
