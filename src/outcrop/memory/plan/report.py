"""A plan for people, and for programs. Both know a frame as an expert "slot"."""

from collections.abc import Iterator
from typing import Any

from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.memory.plan.needs import MIB
from outcrop.memory.plan.plan import Plan

Facts = dict[str, Any]


def as_json(plan: ModelPlan) -> Facts:
    """The amounts are those of all GPUs together, and `cards` has each one's own."""
    first = plan.segments[0]
    amounts = [_amounts(segment) for segment in plan.segments]
    totals = {name: sum(each[name] for each in amounts) for name in amounts[0]}
    return {
        "device": first.hardware.device.kind,
        **_settings(first),
        **totals,
        "prefill_chunk": plan.chunk,
        "prefill_mode": "loan" if totals["lend_slots"] else "owned",
        "prefill_window": plan.window_tokens,
        "prefill_residuals": _place_of_residuals(plan),
        "ram_free_bytes": first.hardware.ram,
        "ram_bytes": plan.ram,
        "process_bytes": first.hardware.process + sum(segment.host_buffers for segment in plan.segments),
        "prompt_cache_bytes": plan.prompt_cache,
        "prompt_tokens": first.prompt,
        "cards": [_card(segment) for segment in plan.segments if segment.has_vram],
        "warnings": [str(warning) for warning in plan.warnings],
    }


def _card(plan: Plan) -> Facts:
    return {
        "card": plan.hardware.card,
        "name": plan.hardware.name,
        "first_layer": plan.needs.own_layers.start,
        "layers": len(plan.needs.own_layers),
        **_settings(plan),
        **_amounts(plan),
    }


def _settings(plan: Plan) -> Facts:
    return {
        "imagined_card": plan.hardware.imagined,
        "context": plan.needs.pool_tokens,
        "parallel": plan.needs.sequences,
    }


def _amounts(plan: Plan) -> dict[str, int]:
    needs = plan.needs
    hardware = plan.hardware
    cache = needs.frame_bytes(plan.cache_frames)
    return {
        "vram_free_bytes": hardware.vram,
        "vram_reserve_bytes": hardware.vram - plan.vram_budget,
        "vram_budget_bytes": plan.vram_budget,
        "vram_bytes": plan.vram,
        "driver_bytes": hardware.driver,
        "graphs_bytes": plan.graphs,
        "dense_bytes": needs.weights - needs.mtp_weights - needs.adapter_weights,
        "adapter_bytes": needs.adapter_weights,
        "tower_bytes": needs.tower,
        "kv_bytes": needs.kv,
        "kv_ram_bytes": needs.host_kv,
        "sliding_kv_bytes": needs.sliding_kv,
        "recurrent_bytes": needs.state - needs.sliding_kv,
        "draft_bytes": needs.mtp_weights,
        "buffers_bytes": plan.arena - cache,
        "experts": needs.all_frames,
        "cache_slots": plan.cache_frames,
        "cache_bytes": cache,
        "extra_slots": plan.extra_frames,
        "lend_slots": plan.lend_frames,
        "lend_slots_in_ram": plan.lend_frames_in_ram,
        "ram_budget_bytes": plan.ram_budget,
        "ram_slots": needs.all_frames - plan.unbacked,
        "ram_expert_bytes": plan.ram_experts,
        "transit_bytes": plan.transit_bytes,
        "ssd_slots": plan.ssd_frames,
        "ssd_bytes": plan.ssd_bytes,
        "disk_bytes_per_prompt": plan.disk_bytes_per_prompt,
    }


def _place_of_residuals(plan: ModelPlan) -> str | None:
    windows = [segment.window for segment in plan.segments if segment.window]
    if not windows:
        return None
    return "vram" if plan.has_vram and not any(window.in_ram for window in windows) else "ram"


def as_table(plan: ModelPlan) -> str:
    """The table leaves out the warnings."""
    facts = as_json(plan)
    lines = []
    if plan.has_vram:
        for segment, own_facts in zip(plan.segments, facts["cards"], strict=True):
            if len(plan.segments) > 1:
                lines.append(f"{segment.title} {segment.hardware.name}".rstrip())
            lines += _vram_lines(own_facts)
    lines += _ram_lines(facts, plan.segments[0].hardware.imagined_ram)
    if facts["tower_bytes"]:
        place = "in RAM for large images" if plan.segments[-1].tower_in_ram else "borrowed while it reads an image"
        lines.append(_size("Vision tower", facts["tower_bytes"], place))
    windows = "no window"
    if plan.window_tokens:
        windows = f"windows of {facts['prefill_window']:,} in {facts['prefill_residuals'].upper()}"
    lines.append(_line("Prefill", f"chunks of {facts['prefill_chunk']:,}, {windows}, buffers: {facts['prefill_mode']}"))
    covered = f"{facts['lend_slots_in_ram']:,} of {facts['lend_slots']:,} lent slots have a copy in RAM"
    return "\n".join([*lines, _line("Lend coverage", covered)])


def _vram_lines(facts: Facts) -> Iterator[str]:
    yield _size("VRAM free", facts["vram_free_bytes"], "an imagined card" if facts["imagined_card"] else "")
    yield _size("  Reserve", facts["vram_reserve_bytes"], "left to other programs")
    yield _size("  Driver", facts["driver_bytes"])
    yield _size("  Graphs and kernels", facts["graphs_bytes"])
    yield from _device_lines(facts)
    slots = f"{facts['cache_slots']:,} slots, for {facts['experts']:,} experts"
    yield _size("  Expert cache", facts["cache_bytes"], slots)
    yield _size("  Planned", facts["vram_bytes"])
    if facts["extra_slots"]:
        yield _line("Extra expert slots", f"up to {facts['extra_slots']:,}, in the KV cache and state that are unused")


def _device_lines(facts: Facts) -> Iterator[str]:
    yield _size("  Dense weights", facts["dense_bytes"])
    if facts["adapter_bytes"]:
        yield _size("  LoRA adapters", facts["adapter_bytes"])
    yield _size("  KV cache", facts["kv_bytes"], f"{facts['context']:,} tokens, --parallel {facts['parallel']}")
    if facts["sliding_kv_bytes"]:
        yield _size("  Sliding-window KV", facts["sliding_kv_bytes"], "the same for any context")
    yield _size("  Recurrent state", facts["recurrent_bytes"])
    yield _size("  Draft head", facts["draft_bytes"])
    yield _size("  Step buffers", facts["buffers_bytes"])


def _ram_lines(facts: Facts, imagined: bool) -> Iterator[str]:
    yield _size("RAM free", facts["ram_free_bytes"], "an imagined PC" if imagined else "")
    yield _size("  Process", facts["process_bytes"])
    if not facts["cards"]:
        yield from _device_lines(facts)
    if facts["kv_ram_bytes"]:
        yield _size("  Sparse KV cache", facts["kv_ram_bytes"], "beyond --kv-resident")
    yield _size("  Experts", facts["ram_expert_bytes"], f"{facts['ram_slots']:,} of {facts['experts']:,}")
    yield _size("  Experts in transit", facts["transit_bytes"])
    yield _size("  Prompt cache", facts["prompt_cache_bytes"])
    yield _size("  Planned", facts["ram_bytes"])
    yield _size("SSD remainder", facts["ssd_bytes"], f"{facts['ssd_slots']:,} experts")
    prompt = f"at most, for {facts['prompt_tokens']:,} tokens"
    yield _size("Disk reads per prompt", facts["disk_bytes_per_prompt"], prompt)


def _size(label: str, nbytes: int, note: str = "") -> str:
    return _line(label, f"{nbytes / MIB:>10,.0f} MiB  {note}")


def _line(label: str, text: str) -> str:
    return f"{label:<22}{text}".rstrip()
