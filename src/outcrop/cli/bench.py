"""Measures prefill and decode speed, and sets the bytes moved beside what this machine can move."""

import time
from dataclasses import dataclass
from queue import SimpleQueue

from outcrop import system
from outcrop.engine.request import Event, Failed, Finished, Request, Timings, Token
from outcrop.engine.scheduler import Scheduler
from outcrop.kernels.args import struct
from outcrop.kernels.device import Device, Launch
from outcrop.runner.loaded import LoadedModel
from outcrop.runner.work import Cost
from outcrop.sampling import Sampling

PROBE_BYTES = 1 << 30  # far beyond any cache


@dataclass(frozen=True)
class Bandwidth:
    name: str
    achieved_gbps: float
    ceiling_gbps: float


@dataclass(frozen=True)
class Report:
    device: str
    threads: int
    prompt_tokens: int
    answer_tokens: int
    prefill_tps: float
    decode_tps: float
    hit_rate: float | None
    bandwidth: tuple[Bandwidth, ...]


def measure(scheduler: Scheduler, prompt_tokens: int = 2048, answer_tokens: int = 128) -> Report:
    """Prompts are runs of token ids. One request warms the machine and the cache, and another on new ids is timed."""
    loaded = scheduler.loaded
    for first in (1000, 1000 + scheduler.vocab_size // 2):
        prompt = [(first + i) % scheduler.vocab_size for i in range(prompt_tokens)]
        timings, before, after = _answer(
            scheduler, Request(prompt, answer_tokens, Sampling(temperature=0), cache_prompt=False)
        )
    steps, seconds = answer_tokens - 1, timings.predicted_ms / 1e3
    dense = steps * sum(tensor.nbytes for tensor, _ in loaded.layout.copied)
    cost = after.minus(before)
    hits, pulls, misses = cost.hit_bytes, cost.pull_bytes, cost.miss_bytes
    moved = {"VRAM": dense + hits + pulls, "PCIe": pulls, "RAM": pulls + misses}
    if not loaded.gpu:
        moved = {"RAM": dense + misses}
    ceilings = _ceilings(loaded)
    return Report(
        loaded.device.name,
        scheduler.threads,
        prompt_tokens,
        answer_tokens,
        prefill_tps=1e3 * prompt_tokens / timings.prompt_ms,
        decode_tps=steps / seconds,
        hit_rate=timings.expert_hit_rate,
        bandwidth=tuple(Bandwidth(name, nbytes / seconds / 1e9, ceilings[name]) for name, nbytes in moved.items()),
    )


def _answer(scheduler: Scheduler, request: Request) -> tuple[Timings, Cost, Cost]:
    """Also returns the lanes' totals at the first token and at the end."""
    events, marks = SimpleQueue[Event](), list[Cost]()

    def emit(event: Event) -> None:
        if isinstance(event, Token) and not marks:
            marks.append(scheduler.runner.total_cost)
        events.put(event)

    scheduler.submit(request, emit)
    while not isinstance(event := events.get(), Finished):
        if isinstance(event, Failed):
            raise event.error
    return event.timings, marks[0], scheduler.runner.total_cost


def _ceilings(loaded: LoadedModel) -> dict[str, float]:
    """Read speeds in GB/s: of RAM by the pool, and of VRAM and pinned RAM by the GPU."""
    size = min(PROBE_BYTES, system.available_ram() // 4)
    ram = loaded.gpu.allocate_shared(size) if loaded.gpu else loaded.pool.allocate_shared(size)
    ram[:] = 7
    found = {"RAM": read_speed(loaded.pool, ram.ctypes.data, size, 16 * loaded.pool.threads)}
    if loaded.gpu:
        teams, weights = 8 * loaded.gpu.processors, loaded.layout.weights
        size_there, address = max((weights.size, weights.base), (loaded.plan.arena, loaded.arena))
        found["VRAM"] = read_speed(loaded.gpu, address, min(size_there, 4 * PROBE_BYTES), teams)
        found["PCIe"] = read_speed(loaded.gpu, ram.ctypes.data, size, teams)
    return found


def read_speed(device: Device, address: int, size: int, teams: int) -> float:
    args = struct("Copy", source=address, target=device.allocate(1), bytes=size)
    (program,), times = device.prepare([[Launch("probe", args, (teams,))]]), []
    for _ in range(4):
        start = time.perf_counter()
        device.start(program)
        device.wait()
        times.append(time.perf_counter() - start)
    return size / min(times) / 1e9
