"""Tries each way to read prompts within a budget of VRAM and of RAM, and keeps the one that should be fastest."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from outcrop.config import AutoChunk, Config
from outcrop.kernels.memory import SLACK, ceil_div, round_up
from outcrop.kernels.ops import THIN_ROWS
from outcrop.memory.plan.needs import GIB, MIB, Hardware, Needs
from outcrop.memory.plan.plan import TYPICAL_PROMPT, Bucket, Plan, Transit, Window

CPU_CHUNK, GPU_CHUNK = 512, 8192  # at most: by then each expert has rows enough to pay for unpacking it
LAUNCH_BYTES, CODE_BYTES = 8 << 10, 96 * MIB  # VRAM for a graph's node; for kernels and rounding (H200)
PROMPT_CACHE = 8 * GIB  # at most, unless an option says so

# A gaming PC, in bytes a second. Arithmetic is counted in the bytes of weights that a token meets.
PCIE, DISK, GPU_WEIGHTS, CORE_WEIGHTS = 25e9, 3e9, 15e12, 25e9
UNCOVERED = 2  # how much slower a plan may be that spares the disk
RESIDENT = 1.1  # and one that keeps every expert in VRAM, which spares RAM


def bucket_rows(chunk: int, sequences: int) -> list[int]:
    most = max(chunk, sequences)
    return [*(1 << bit for bit in range((most - 1).bit_length())), most]


def wanted_chunk(needs: Needs, hardware: Hardware, config: Config) -> int:
    best = CPU_CHUNK if hardware.vram is None else GPU_CHUNK
    given = config.prefill.max_tokens if isinstance(config.prefill, AutoChunk) else config.prefill
    window = config.prefill_window if needs.layers else None
    return min(given or best, needs.context, window or needs.context)


def vram_budget(hardware: Hardware, config: Config) -> int:
    if hardware.vram is None:
        return 0
    if config.vram_budget_gib is None:
        return max(hardware.vram - config.vram_reserve_mib * MIB, 0)
    asked = int(config.vram_budget_gib * GIB)
    return asked if hardware.imagined else min(asked, hardware.vram)


def arrange(needs: Needs, hardware: Hardware, config: Config) -> Plan:
    """Where nothing fits, this is a small plan without a window, over its budget."""
    fitting, small = list[Plan](), list[Plan]()
    for chunk in reversed(bucket_rows(wanted_chunk(needs, hardware, config), 1)):
        plans = [_fit_ram(plan, config) for plan in _fit_vram(needs, hardware, config, chunk)]
        fitting += [plan for plan in plans if plan.vram <= plan.vram_budget and not _ram_excess(plan)]
        if fitting and (isinstance(config.prefill, int) or chunk <= THIN_ROWS):  # smaller ones are a last resort
            break
        small += plans[:1] * (chunk <= THIN_ROWS)
    if not fitting:
        return min([plan for plan in small if plan.vram <= plan.vram_budget] or small, key=_ram_excess)
    if config.prefill_window:
        longest = max(plan.window_tokens for plan in fitting)
        fitting = [plan for plan in fitting if plan.window_tokens == longest]
    return min(fitting, key=_price)


def _price(plan: Plan) -> float:
    """A loan that RAM does not cover makes every prompt read from the disk, the short ones too."""
    resident = plan.kept_slots == plan.needs.all_slots
    return seconds(plan) * (UNCOVERED if plan.disk_bytes_per_prompt else 1) / (RESIDENT if resident else 1)


def _ram_excess(plan: Plan) -> int:
    return max(plan.ram_for_experts - plan.ram_budget, plan.ram_to_take - plan.hardware.ram, 0)


def _fit_vram(needs: Needs, hardware: Hardware, config: Config, chunk: int) -> Iterator[Plan]:
    """Long steps borrow the last slots for their buffers, and for a stage that takes a layer's missing experts.

    The first plan has no window, and comes even if it is over the budget.
    """
    sizes, gpu, budget = bucket_rows(chunk, needs.sequences), hardware.vram is not None, vram_budget(hardware, config)
    thin = max(needs.buffers(rows) for rows in sizes if rows <= THIN_ROWS)  # one size, so that they never borrow
    buffers = [thin if rows <= THIN_ROWS else max(thin, needs.buffers(rows)) for rows in sizes]
    graphs = (CODE_BYTES + LAUNCH_BYTES * needs.launches * (len(sizes) + 1)) * gpu
    room = budget - hardware.driver - graphs - needs.weights - needs.kv - needs.state if gpu else hardware.ram
    room = max(room // SLACK * SLACK, round_up(max(buffers), SLACK) + SLACK)  # the arena's limit
    most = min(needs.all_slots, needs.all_slots if config.expert_cache is None else config.expert_cache) * gpu
    resident = most == needs.all_slots and needs.slot_bytes(most) + max(buffers) + SLACK <= room

    def stage_slots(other: int, stages: int = 1) -> int:
        """Enough for what a layer lacks while `other` bytes and the stages are lent, if there is room."""
        full = min(needs.experts, (room - other - SLACK) // stages // (needs.largest or 1))
        kept = min(most, needs.slots_within(room - other - SLACK - stages * full * needs.largest))
        return min(full, needs.experts - kept // (needs.layers or 1)) * gpu

    stages = [
        0 if resident or rows <= THIN_ROWS else min(stage_slots(own), rows * needs.top_k)
        for rows, own in zip(sizes, buffers, strict=True)
    ]
    loans = [own + stage * needs.largest + SLACK for own, stage in zip(buffers, stages, strict=True)]

    def plan(window: Window | None) -> Plan:
        largest = max(*loans, window.loan(needs, window.tokens) if window else 0)
        arena = min(round_up(needs.slot_bytes(most) + largest, SLACK), room)
        slots = [min(most, needs.slots_within(arena - loan)) for loan in loans]
        buckets, asked = tuple(map(Bucket, sizes, buffers, stages, slots)), (config.cache_ram or 0) * MIB
        return Plan(
            needs,
            hardware,
            budget,
            graphs,
            chunk,
            arena,
            buckets,
            window,
            prompt_cache=asked * bool(config.prompt_cache),
        )

    yield plan(None)
    if config.prefill_window == 0 or not needs.layers or (resident and not config.prefill_window):
        return
    # Other sequences decode while a window is paused, so it keeps clear of their loan.
    base = max(buffers[-1], next(loan for rows, loan in zip(sizes, loans, strict=True) if rows >= needs.sequences))
    longest = min(config.prefill_window or TYPICAL_PROMPT, needs.context)
    lengths = {longest} | {chunk << bit for bit in range(20) if chunk << bit < longest}
    for tokens, count, in_ram in product(sorted(lengths), (2, 1), (False, True) if gpu else (False,)):
        other = base + (0 if in_ram else tokens * needs.residual)
        if other + SLACK <= room:
            yield plan(Window(tokens, base, count, stage_slots(other, count) * needs.largest, in_ram))


def _headroom(free: int, config: Config) -> int:
    """Less is left to other programs once an option says how much to take."""
    told = config.resident_experts or config.resident_budget_gib is not None
    return min(GIB // 2 if told else max(GIB, free // 10), free // 4)


def with_prompt_cache(plan: Plan, config: Config) -> Plan:
    """It takes what the experts leave. If that is nothing, prompts are at their slowest, so it takes some headroom."""
    if config.cache_ram is not None or not config.prompt_cache:
        return plan
    needs, left, headroom = plan.needs, plan.hardware.ram - plan.ram_to_take, _headroom(plan.hardware.ram, config)
    useful = min(max(32 * (needs.kv + needs.far_kv + needs.state), GIB // 4), PROMPT_CACHE)  # pinning takes time
    return replace(plan, prompt_cache=min(max(left - headroom, min(left, headroom) // 2, 0), useful) // MIB * MIB)


def _ram_budget(plan: Plan, config: Config) -> int:
    """For experts."""
    free, asked = plan.hardware.ram, config.resident_budget_gib
    room = max(free - plan.ram_besides_experts - _headroom(free, config), 0)
    return room if asked is None else min(room, int(asked * GIB))


def _fit_ram(plan: Plan, config: Config) -> Plan:
    """RAM takes what VRAM lacks, then copies of the slots that are lent, then copies of the others."""
    needs, hardware, kept, budget = plan.needs, plan.hardware, plan.kept_slots, _ram_budget(plan, config)
    everything = needs.slot_bytes(needs.all_slots)

    def transit(unbacked: int) -> Transit:
        absent = needs.share(unbacked, 0) - kept // needs.layers  # of one layer, at most
        drafts = min(absent, needs.sequences * needs.top_k) * ceil_div(needs.expert_sizes[-1], needs.largest)
        if not plan.window:
            return Transit(max(min(absent, plan.buckets[-1].rows * needs.top_k), drafts))
        areas = plan.window.stages if hardware.vram is None or plan.window.stage_bytes < absent * needs.largest else 1
        paused = min(absent, needs.sequences * needs.top_k)
        return Transit(max(paused + areas * absent, drafts), paused, areas)

    def fits(unbacked: int) -> bool:
        return everything - needs.slot_bytes(unbacked) + transit(unbacked).slots * needs.largest <= budget

    if kept == needs.all_slots and not config.resident_experts:  # VRAM has them all, for good
        return replace(plan, ram_budget=budget, unbacked=kept)
    unbacked = min(needs.slots_within(everything - budget - 1) + 1, needs.all_slots) if everything > budget else 0
    if unbacked <= kept:
        return replace(plan, ram_budget=budget, unbacked=unbacked)
    unbacked = bisect_left(range(needs.all_slots), True, unbacked, key=fits)
    return replace(plan, ram_budget=budget, unbacked=unbacked, transit=transit(unbacked))


def seconds(plan: Plan) -> float:
    """A rough price for reading the typical prompt and answering it. Only the order of prices matters."""
    needs, window, gpu, prompt = plan.needs, plan.window, plan.hardware.vram is not None, plan.prompt
    chunks, missing = -(-prompt // plan.chunk), needs.between(plan.kept_slots, needs.all_slots) * gpu
    active = needs.slot_bytes(needs.layers) * needs.top_k
    # Unpacking an expert costs about as much as 16 of its rows.
    met = prompt * (needs.weights + active) + 16 * chunks * (needs.weights + needs.slot_bytes(needs.all_slots))
    compute = met / (GPU_WEIGHTS if gpu else CORE_WEIGHTS * plan.hardware.threads)
    stage = window.stage_bytes if window else plan.buckets[-1].stage_slots * needs.largest
    staged = min(missing, stage // (needs.largest or 1) * needs.slot_bytes(needs.layers))
    link = plan.passes * staged + 3 * chunks * (missing - staged)  # the rest is read in place, and badly
    arrival = link / PCIE + plan.disk_bytes_per_prompt / DISK
    hidden = 0.8 * min(compute, arrival) if window and window.stages == 2 else 0
    parking = 2 * prompt * needs.residual * needs.layers / PCIE if window and window.in_ram else 0
    refill = needs.between(plan.kept_slots, plan.cache_slots) / PCIE
    # Of 500 tokens, each reads about a quarter of its share of the experts that are left on the disk.
    answer = 500 / 4 * needs.top_k / (needs.experts or 1) * needs.between(plan.cache_slots, plan.unbacked) / DISK
    return compute + arrival - hidden + parking + refill + answer
