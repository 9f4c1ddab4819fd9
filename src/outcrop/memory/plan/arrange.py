"""Tries each way to read prompts within a budget of VRAM and of RAM, and keeps the one that should be fastest."""

from dataclasses import replace

from outcrop.config import AutoChunk, Config
from outcrop.kernels.emitter import SHORT_STEP_ROWS
from outcrop.memory.plan.cost import gpu_flops, price
from outcrop.memory.plan.needs import Hardware, Needs
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.ram import fit_ram
from outcrop.memory.plan.vram import doublings, fit_vram

# At these sizes each expert has rows enough to pay for unpacking it, so a longer chunk gains nothing.
MAX_CPU_CHUNK = 512
MAX_GPU_CHUNK = 8192
MAX_CPU_CHUNK_AS_WINDOW = 4096  # Where RAM has no room for a window's experts, each chunk reads them all.

MAX_WATCHED_KERNEL_SECONDS = 1.5  # A display's watchdog resets the GPU after 2 s in one kernel.


def wanted_chunk(needs: Needs, hardware: Hardware, config: Config) -> int:
    """The chunk that the plan would have if memory were no limit."""
    chunk = config.prefill.max_tokens if isinstance(config.prefill, AutoChunk) else config.prefill
    if chunk is None:
        chunk = MAX_GPU_CHUNK if hardware.device.has_vram else MAX_CPU_CHUNK
    if hardware.device.has_watchdog and needs.attention_flops and not isinstance(config.prefill, int):
        chunk = min(chunk, _longest_watched_chunk(needs, hardware))
    if needs.layers and config.prefill_window:
        chunk = min(chunk, config.prefill_window)
    return min(chunk, needs.pool_tokens)


def _longest_watched_chunk(needs: Needs, hardware: Hardware) -> int:
    """The longest kernel is a chunk's attention at the end of the context."""
    rows = int(MAX_WATCHED_KERNEL_SECONDS * gpu_flops(hardware.device) / (needs.attention_flops * needs.pool_tokens))
    power_of_two = 1 << max(rows.bit_length() - 1, 0)
    return max(power_of_two, SHORT_STEP_ROWS)


def arrange(needs: Needs, hardware: Hardware, config: Config) -> Plan:
    """Where nothing fits, this is a plan with short chunks and no window, which is over its budget."""
    plan = _fastest(needs, hardware, config)
    if plan.transit.in_parts and not plan.window and config.prefill is None:
        return _fastest(needs, hardware, replace(config, prefill=AutoChunk(MAX_CPU_CHUNK_AS_WINDOW)))
    return plan


def _fastest(needs: Needs, hardware: Hardware, config: Config) -> Plan:
    fitting: list[Plan] = []
    fallbacks: list[Plan] = []
    for chunk in reversed(doublings(1, wanted_chunk(needs, hardware, config))):
        plans = [fit_ram(plan, config) for plan in fit_vram(needs, hardware, config, chunk)]
        fitting += [plan for plan in plans if _within_vram(plan) and not _ram_excess(plan)]
        # A chunk below the one that was asked for, or below a short step, is only a last resort.
        if fitting and (isinstance(config.prefill, int) or chunk <= SHORT_STEP_ROWS):
            break
        if chunk <= SHORT_STEP_ROWS:
            fallbacks.append(plans[0])
    if not fitting:
        return min([plan for plan in fallbacks if _within_vram(plan)] or fallbacks, key=_ram_excess)
    if config.prefill_window:
        longest = max(plan.window_tokens for plan in fitting)
        fitting = [plan for plan in fitting if plan.window_tokens == longest]
    return min(fitting, key=price)


def _within_vram(plan: Plan) -> bool:
    return plan.vram <= plan.vram_budget


def _ram_excess(plan: Plan) -> int:
    return max(plan.ram_for_experts - plan.ram_budget, plan.ram_to_take - plan.hardware.own_ram, 0)
