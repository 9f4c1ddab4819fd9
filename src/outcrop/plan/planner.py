"""Where every byte goes: pure arithmetic from a model's needs, the hardware and the options."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.kernels.memory import SLACK, round_up
from outcrop.kernels.ops import THIN_ROWS

MIB, GIB = 1 << 20, 1 << 30
CPU_CHUNK, GPU_CHUNK = 512, 4096
LAUNCH_BYTES, DRIVER_BYTES = 8 << 10, 48 * MIB  # a graph's node; code and rounding. Measured on an H100, driver 580


@dataclass(frozen=True)
class Needs:
    weights: int
    kv: int
    state: int
    context: int
    expert_sizes: tuple[int, ...]  # one per layer that has experts
    experts: int  # per layer
    top_k: int
    launches: int  # per step
    buffers: Callable[[int], int]  # for a step of that many rows

    def slot_bytes(self, slots: int) -> int:
        """Slots are dealt to the layers in turn, so that the last ones of all layers are adjacent."""
        ranks, rest = divmod(slots, len(self.expert_sizes) or 1)
        return ranks * sum(self.expert_sizes) + sum(self.expert_sizes[:rest])

    def slots_within(self, nbytes: int) -> int:
        ranks, rest = divmod(max(nbytes, 0), sum(self.expert_sizes) or 1)
        return ranks * len(self.expert_sizes) + sum(end <= rest for end in accumulate(self.expert_sizes))

    @property
    def all_slots(self) -> int:
        return self.experts * len(self.expert_sizes)


@dataclass(frozen=True)
class Hardware:
    ram: int  # that this process can still take
    vram: int | None = None  # free; None for the CPU alone
    context: int = 0  # VRAM that the driver already holds for this process


@dataclass(frozen=True)
class Bucket:
    """Steps of up to `rows`. The arena holds their slots from its start, and their stage and buffers at its end."""

    rows: int
    buffers: int
    stage_slots: int = 0
    slots: int = 0


@dataclass(frozen=True)
class Plan:
    chunk: int
    arena: int
    buckets: tuple[Bucket, ...]
    warnings: tuple[str, ...] = ()

    @property
    def cache_slots(self) -> int:
        return self.buckets[0].slots


def _sizes(chunk: int, parallel: int) -> list[int]:
    most = max(chunk, parallel)
    return [*(1 << bit for bit in range((most - 1).bit_length())), most]


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:.2f} GiB"


def make_plan(needs: Needs, hardware: Hardware, config: Config) -> Plan:
    fixed = needs.weights + needs.kv + needs.state
    ram = needs.slot_bytes(needs.all_slots) + (needs.weights if hardware.vram is None else 0)
    if ram > hardware.ram:
        raise OutcropError(
            f"This model's weights need {_gib(ram)} of RAM, and {_gib(hardware.ram)} is free. "
            "Close other programs, raise the container's memory limit, or choose a smaller quantisation."
        )
    wanted = min(config.prefill or (CPU_CHUNK if hardware.vram is None else GPU_CHUNK), needs.context)
    if hardware.vram is None:
        buckets = tuple(Bucket(rows, needs.buffers(rows)) for rows in _sizes(wanted, config.parallel))
        return Plan(wanted, max(bucket.buffers for bucket in buckets), buckets)

    warnings, reachable = [], hardware.vram + hardware.context
    budget = reachable - config.vram_reserve_mib * MIB
    if config.vram_budget_gib is not None:
        budget = min(int(config.vram_budget_gib * GIB), reachable)
        if budget < int(config.vram_budget_gib * GIB):
            warnings.append(f"Only {_gib(reachable)} of VRAM is free, so that is the budget.")
    fixed += hardware.context + DRIVER_BYTES + LAUNCH_BYTES * needs.launches * len(_sizes(wanted, config.parallel))
    for chunk in reversed(_sizes(wanted, 1)):
        if fitted := _fit(needs, _sizes(chunk, config.parallel), budget - fixed, config.expert_cache):
            break
    else:
        raise OutcropError(
            f"This model needs {_gib(fixed + needs.buffers(config.parallel))} of VRAM before any expert (dense weights "
            f"{_gib(needs.weights)}, KV cache {_gib(needs.kv)}, recurrent state {_gib(needs.state)}), and the budget is "
            f"{_gib(budget)}. Raise --vram-budget-gib, lower --max-context or --parallel, or use --device cpu."
        )
    arena, buckets = fitted
    if config.prefill and chunk < wanted:
        warnings.append(f"The VRAM budget has no room for --prefill {wanted}, so chunks have {chunk} tokens.")
    if buckets[0].slots < min(config.expert_cache or 0, needs.all_slots):
        warnings.append(f"The VRAM budget holds {buckets[0].slots} experts, not --expert-cache {config.expert_cache}.")
    return Plan(chunk, arena, buckets, tuple(warnings))


def _fit(needs: Needs, sizes: list[int], room: int, most: int | None) -> tuple[int, tuple[Bucket, ...]] | None:
    """Long steps borrow the last slots for their buffers, and for a stage that takes one layer's missing experts."""
    most = needs.all_slots if most is None else min(most, needs.all_slots)
    thin = max(needs.buffers(rows) for rows in sizes if rows <= THIN_ROWS)  # one size, so that they never borrow
    buffers = [thin if rows <= THIN_ROWS else max(thin, needs.buffers(rows)) for rows in sizes]
    resident = most == needs.all_slots and needs.slot_bytes(most) + max(buffers) + SLACK <= room
    stages = [0 if resident or rows <= THIN_ROWS else min(needs.experts, rows * needs.top_k) for rows in sizes]
    loans = [
        own + stage * max(needs.expert_sizes, default=0) + SLACK for own, stage in zip(buffers, stages, strict=True)
    ]
    if max(loans) > room:
        return None
    arena = min(round_up(needs.slot_bytes(most) + max(loans), SLACK), room // SLACK * SLACK)
    slots = [min(most, needs.slots_within(arena - loan)) for loan in loans]
    return arena, tuple(map(Bucket, sizes, buffers, stages, slots))
