"""Chooses the context where the options leave it open: the longest that costs little."""

from collections.abc import Iterator
from dataclasses import replace

from outcrop.config import Config
from outcrop.memory.plan.arrange import arrange
from outcrop.memory.plan.cost import price
from outcrop.memory.plan.needs import Hardware, Needs
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.shortfalls import shortfalls
from outcrop.memory.plan.vram import doublings

# What a longer context may cost, against the plan for the shortest default.
MAX_LOST_FRAMES = 0.05  # This is a share of the experts in VRAM.
MAX_SLOWDOWN = 1.05  # This is in the planner's price for a typical prompt and its answer.
MAX_RAM_SHARE = 1 / 8  # The KV cache may grow by this share of the free RAM.


def longer_contexts(base: Plan, config: Config, longest: int) -> Iterator[Config]:
    """The options with each longer context, the longest first.

    Sparse attention reads little of its KV. So if more of that would not be cheap in VRAM, VRAM keeps as much of it as
    it does in `base`, and RAM the rest.
    """
    for tokens in reversed(doublings(base.needs.pool_tokens, longest)[1:]):
        yield replace(config, max_context=tokens)
        if base.has_vram and config.kv_resident is None:
            yield replace(config, max_context=tokens, kv_resident=base.needs.pool_tokens)


def costs_little(base: Plan, needs: Needs, hardware: Hardware, config: Config) -> bool:
    """Whether a model with those needs would run about as it does under `base`."""
    if _kv_in_ram(needs, hardware) - _kv_in_ram(base.needs, hardware) > MAX_RAM_SHARE * hardware.own_ram:
        return False
    plan = arrange(needs, hardware, config)
    if plan.vram > plan.vram_budget or plan.ram_to_take > hardware.own_ram:
        return False
    if not shortfalls(plan, config).keys() <= shortfalls(base, config).keys():
        return False
    # A model that VRAM holds whole must stay so, since the first miss is the dearest.
    fewest_frames = base.cache_frames * (1 if base.cache_frames == needs.all_frames else 1 - MAX_LOST_FRAMES)
    return plan.cache_frames >= fewest_frames and price(plan) <= MAX_SLOWDOWN * price(base)


def _kv_in_ram(needs: Needs, hardware: Hardware) -> int:
    return needs.host_kv + (0 if hardware.device.has_vram else needs.kv)
