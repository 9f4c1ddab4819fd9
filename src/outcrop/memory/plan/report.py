"""A plan for people, and for programs."""

from typing import Any

from outcrop.memory.plan.needs import MIB
from outcrop.memory.plan.plan import Plan


def as_json(plan: Plan) -> dict[str, Any]:
    needs, hardware, window = plan.needs, plan.hardware, plan.window
    cache = needs.slot_bytes(plan.cache_slots)
    return {
        "device": "cpu" if hardware.vram is None else "cuda",
        "imagined_card": hardware.imagined,
        "vram_free_bytes": hardware.vram or 0,
        "vram_reserve_bytes": (hardware.vram or 0) - plan.vram_budget,
        "vram_budget_bytes": plan.vram_budget,
        "vram_bytes": plan.vram,
        "driver_bytes": hardware.driver,
        "graphs_bytes": plan.graphs,
        "dense_bytes": needs.weights - needs.head,
        "context": needs.context,
        "kv_bytes": needs.kv,
        "kv_ram_bytes": needs.far_kv,
        "recurrent_bytes": needs.state,
        "draft_bytes": needs.head,
        "buffers_bytes": plan.arena - cache,
        "experts": needs.all_slots,
        "cache_slots": plan.cache_slots,
        "cache_bytes": cache,
        "prefill_chunk": plan.chunk,
        "prefill_mode": "loan" if plan.lend_slots else "owned",
        "prefill_window": plan.window_tokens,
        "prefill_residuals": window and ("ram" if window.in_ram or hardware.vram is None else "vram"),
        "lend_slots": plan.lend_slots,
        "lend_slots_in_ram": plan.lend_slots_in_ram,
        "ram_free_bytes": hardware.ram,
        "ram_budget_bytes": plan.ram_budget,
        "ram_bytes": plan.ram,
        "process_bytes": hardware.process + plan.host_buffers,
        "ram_slots": needs.all_slots - plan.unbacked,
        "ram_expert_bytes": plan.ram_experts,
        "transit_bytes": plan.transit_bytes,
        "prompt_cache_bytes": plan.prompt_cache,
        "ssd_slots": plan.ssd_slots,
        "ssd_bytes": needs.between(plan.cache_slots, plan.unbacked),
        "prompt_tokens": plan.prompt,
        "disk_bytes_per_prompt": plan.disk_bytes_per_prompt,
        "warnings": [str(warning) for warning in plan.warnings],
    }


def as_table(plan: Plan) -> str:
    """Without the warnings."""
    j, lines = as_json(plan), []

    def row(label: str, key: str, note: str = "") -> None:
        lines.append(f"{label:<22}{j[key] / MIB:>10,.0f} MiB  {note}".rstrip())

    def model() -> None:
        row("  Dense weights", "dense_bytes")
        row("  KV cache", "kv_bytes", f"{j['context']:,} tokens")
        row("  Recurrent state", "recurrent_bytes")
        row("  Draft head", "draft_bytes")
        row("  Step buffers", "buffers_bytes")

    if j["device"] == "cuda":
        row("VRAM free", "vram_free_bytes", "an imagined card" * j["imagined_card"])
        row("  Reserve", "vram_reserve_bytes", "left to other programs")
        row("  Driver", "driver_bytes")
        row("  Graphs and kernels", "graphs_bytes")
        model()
        row("  Expert cache", "cache_bytes", f"{j['cache_slots']:,} slots, for {j['experts']:,} experts")
        row("  Planned", "vram_bytes")
    row("RAM free", "ram_free_bytes")
    row("  Process", "process_bytes")
    if j["device"] == "cpu":
        model()
    if j["kv_ram_bytes"]:
        row("  Sparse KV cache", "kv_ram_bytes", "beyond --kv-resident")
    row("  Experts", "ram_expert_bytes", f"{j['ram_slots']:,} of {j['experts']:,}")
    row("  Experts in transit", "transit_bytes")
    row("  Prompt cache", "prompt_cache_bytes")
    row("  Planned", "ram_bytes")
    row("SSD remainder", "ssd_bytes", f"{j['ssd_slots']:,} experts")
    row("Disk reads per prompt", "disk_bytes_per_prompt", f"at most, for {j['prompt_tokens']:,} tokens")
    window = (
        f"windows of {j['prefill_window']:,} in {str(j['prefill_residuals']).upper()}" if plan.window else "no window"
    )
    lines.append(f"{'Prefill':<22}chunks of {j['prefill_chunk']:,}, {window}, buffers: {j['prefill_mode']}")
    lines.append(
        f"{'Lend coverage':<22}{j['lend_slots_in_ram']:,} of {j['lend_slots']:,} lent slots have a copy in RAM"
    )
    return "\n".join(lines)
