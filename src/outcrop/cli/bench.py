"""Measures prefill and decode speed, and sets the bytes moved beside what this machine can move."""

import time
from dataclasses import dataclass
from queue import SimpleQueue
from statistics import harmonic_mean

from outcrop import system
from outcrop.engine.loop import EngineLoop
from outcrop.engine.request import Event, Failed, Finished, Request, Timings, Token
from outcrop.kernels import structs
from outcrop.kernels.device import Bytes, Device
from outcrop.kernels.table import PROBE, Launch
from outcrop.runner.loaded import LoadedModel
from outcrop.runner.segment import Segment
from outcrop.runner.work import Cost
from outcrop.sampling import Sampling

FIRST_TOKEN = 1000
PROBE_BYTES = 1 << 30  # This is far more than any cache holds.
PROBE_REPEATS = 4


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


def measure(loop: EngineLoop, prompt_tokens: int = 2048, answer_tokens: int = 128) -> Report:
    """Prompts are runs of token ids. One request warms the machine and the cache, and another on new ids is timed."""
    loaded = loop.loaded
    for first in (FIRST_TOKEN, FIRST_TOKEN + loop.vocab_size // 2):
        prompt = [(first + i) % loop.vocab_size for i in range(prompt_tokens)]
        timings, cost = _answer(loop, Request(prompt, answer_tokens, Sampling(temperature=0), cache_prompt=False))

    decoded = answer_tokens - 1  # The first token comes with the prompt.
    steps = decoded - timings.draft_n_accepted  # A draft shares its step's read of the dense weights.
    seconds = timings.predicted_ms / 1e3
    dense_bytes = steps * sum(tensor.nbytes for tensor, _ in loaded.layout.copied)
    if loop.on_gpu:
        moved = {
            "VRAM": dense_bytes + cost.hit_bytes + cost.pull_bytes,
            "PCIe": cost.pull_bytes,
            "RAM": cost.pull_bytes + cost.miss_bytes,
        }
    else:
        moved = {"RAM": dense_bytes + cost.miss_bytes}
    ceilings = loop.call(lambda: _ceilings(loaded))
    return Report(
        loaded.device_names,
        loaded.threads,
        prompt_tokens,
        answer_tokens,
        prefill_tps=1e3 * prompt_tokens / timings.prompt_ms,
        decode_tps=decoded / seconds,
        hit_rate=timings.expert_hit_rate,
        bandwidth=tuple(Bandwidth(name, nbytes / seconds / 1e9, ceilings[name]) for name, nbytes in moved.items()),
    )


def _answer(loop: EngineLoop, request: Request) -> tuple[Timings, Cost]:
    """Also returns the cost of the steps after the first token."""
    events: SimpleQueue[Event] = SimpleQueue()
    at_first_token: Cost | None = None

    def emit(event: Event) -> None:
        nonlocal at_first_token
        if at_first_token is None and isinstance(event, Token):
            at_first_token = loop.runner.total_cost
        events.put(event)

    loop.submit(request, emit)
    while True:
        event = system.take(events)
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Finished):
            assert at_first_token is not None
            return event.timings, loop.runner.total_cost.minus(at_first_token)


def _ceilings(loaded: LoadedModel) -> dict[str, float]:
    """Returns read speeds in GB/s: of RAM by the pool, and of VRAM and pinned RAM by the GPU.

    Several GPUs take turns at one sequence's step, so their speeds have a harmonic mean, weighted by their layers.
    """
    size = min(PROBE_BYTES, system.available_ram() // 4)
    ram = loaded.segments[0].device.allocate_shared(size)
    ram[:] = 7  # Untouched pages would all be the same page of zeros.
    ceilings = {"RAM": read_speed(loaded.pool, ram.ctypes.data, size, 16 * loaded.pool.threads)}
    if loaded.plan.has_vram:
        of_vram, of_pcie = zip(*(_gpu_ceilings(segment, ram) for segment in loaded.segments), strict=True)
        layers = [len(segment.layout.own_layers) for segment in loaded.segments]
        ceilings["VRAM"] = harmonic_mean(of_vram, layers)
        ceilings["PCIe"] = harmonic_mean(of_pcie, layers)
    return ceilings


def _gpu_ceilings(segment: Segment, shared_ram: Bytes) -> tuple[float, float]:
    device = segment.device
    teams = 8 * device.capabilities.processors
    weights = segment.layout.weights
    largest_size, address = max((weights.size, weights.base), (segment.plan.arena, segment.arena))
    of_vram = read_speed(device, address, min(largest_size, 4 * PROBE_BYTES), teams)
    return of_vram, read_speed(device, shared_ram.ctypes.data, len(shared_ram), teams)


def read_speed(device: Device, address: int, size: int, teams: int) -> float:
    """Returns the best of a few tries, in GB/s."""
    args = structs.Copy(source=address, target=device.allocate(1), bytes=size)
    (program,) = device.prepare([[Launch(PROBE, args, (teams,))]])
    times = []
    for _ in range(PROBE_REPEATS):
        start = time.perf_counter()
        device.start(program)
        device.wait()
        times.append(time.perf_counter() - start)
    return size / min(times) / 1e9
