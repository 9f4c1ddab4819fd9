"""A plan for people, and for programs. Both know a frame as an expert "slot"."""

from typing import Any

from outcrop.memory.plan.needs import MIB
from outcrop.memory.plan.plan import Plan


def as_json(plan: Plan) -> dict[str, Any]:
    needs = plan.needs
    hardware = plan.hardware
    cache = needs.frame_bytes(plan.cache_frames)
    return {
        "device": hardware.device.kind,
        "imagined_card": hardware.imagined,
        "vram_free_bytes": hardware.vram,
        "vram_reserve_bytes": hardware.vram - plan.vram_budget,
        "vram_budget_bytes": plan.vram_budget,
        "vram_bytes": plan.vram,
        "driver_bytes": hardware.driver,
        "graphs_bytes": plan.graphs,
        "dense_bytes": needs.weights - needs.mtp_weights - needs.adapter_weights,
        "adapter_bytes": needs.adapter_weights,
        "tower_bytes": needs.tower,
        "context": needs.pool_tokens,
        "parallel": needs.sequences,
        "kv_bytes": needs.kv,
        "kv_ram_bytes": needs.host_kv,
        "sliding_kv_bytes": needs.sliding_kv,
        "recurrent_bytes": needs.state - needs.sliding_kv,
        "draft_bytes": needs.mtp_weights,
        "buffers_bytes": plan.arena - cache,
        "experts": needs.all_frames,
        "cache_slots": plan.cache_frames,
        "cache_bytes": cache,
        "prefill_chunk": plan.chunk,
        "prefill_mode": "loan" if plan.lend_frames else "owned",
        "prefill_window": plan.window_tokens,
        "prefill_residuals": _place_of_residuals(plan),
        "lend_slots": plan.lend_frames,
        "lend_slots_in_ram": plan.lend_frames_in_ram,
        "ram_free_bytes": hardware.ram,
        "ram_budget_bytes": plan.ram_budget,
        "ram_bytes": plan.ram,
        "process_bytes": hardware.process + plan.host_buffers,
        "ram_slots": needs.all_frames - plan.unbacked,
        "ram_expert_bytes": plan.ram_experts,
        "transit_bytes": plan.transit_bytes,
        "prompt_cache_bytes": plan.prompt_cache,
        "ssd_slots": plan.ssd_frames,
        "ssd_bytes": plan.ssd_bytes,
        "prompt_tokens": plan.prompt,
        "disk_bytes_per_prompt": plan.disk_bytes_per_prompt,
        "warnings": [str(warning) for warning in plan.warnings],
    }


def _place_of_residuals(plan: Plan) -> str | None:
    if not plan.window:
        return None
    return "vram" if plan.has_vram and not plan.window.in_ram else "ram"


def as_table(plan: Plan) -> str:
    """The table leaves out the warnings."""
    facts = as_json(plan)
    lines = []

    def line(label: str, text: str) -> None:
        lines.append(f"{label:<22}{text}".rstrip())

    def size(label: str, key: str, note: str = "") -> None:
        line(label, f"{facts[key] / MIB:>10,.0f} MiB  {note}")

    def sizes_on_device() -> None:
        size("  Dense weights", "dense_bytes")
        if facts["adapter_bytes"]:
            size("  LoRA adapters", "adapter_bytes")
        size("  KV cache", "kv_bytes", f"{facts['context']:,} tokens, --parallel {facts['parallel']}")
        if facts["sliding_kv_bytes"]:
            size("  Sliding-window KV", "sliding_kv_bytes", "the same for any context")
        size("  Recurrent state", "recurrent_bytes")
        size("  Draft head", "draft_bytes")
        size("  Step buffers", "buffers_bytes")

    if plan.has_vram:
        size("VRAM free", "vram_free_bytes", "an imagined card" if facts["imagined_card"] else "")
        size("  Reserve", "vram_reserve_bytes", "left to other programs")
        size("  Driver", "driver_bytes")
        size("  Graphs and kernels", "graphs_bytes")
        sizes_on_device()
        size("  Expert cache", "cache_bytes", f"{facts['cache_slots']:,} slots, for {facts['experts']:,} experts")
        size("  Planned", "vram_bytes")
    size("RAM free", "ram_free_bytes", "an imagined PC" if plan.hardware.imagined_ram else "")
    size("  Process", "process_bytes")
    if not plan.has_vram:
        sizes_on_device()
    if facts["kv_ram_bytes"]:
        size("  Sparse KV cache", "kv_ram_bytes", "beyond --kv-resident")
    size("  Experts", "ram_expert_bytes", f"{facts['ram_slots']:,} of {facts['experts']:,}")
    size("  Experts in transit", "transit_bytes")
    size("  Prompt cache", "prompt_cache_bytes")
    size("  Planned", "ram_bytes")
    size("SSD remainder", "ssd_bytes", f"{facts['ssd_slots']:,} experts")
    size("Disk reads per prompt", "disk_bytes_per_prompt", f"at most, for {facts['prompt_tokens']:,} tokens")
    if facts["tower_bytes"]:
        place = "in RAM for large images" if plan.tower_in_ram else "borrowed while it reads an image"
        size("Vision tower", "tower_bytes", place)
    windows = "no window"
    if plan.window:
        windows = f"windows of {facts['prefill_window']:,} in {facts['prefill_residuals'].upper()}"
    line("Prefill", f"chunks of {facts['prefill_chunk']:,}, {windows}, buffers: {facts['prefill_mode']}")
    line("Lend coverage", f"{facts['lend_slots_in_ram']:,} of {facts['lend_slots']:,} lent slots have a copy in RAM")
    return "\n".join(lines)
