"""Divides the device's memory, for one size of chunk."""

from collections.abc import Iterator
from itertools import product

from outcrop.config import Config
from outcrop.kernels.capabilities import Capabilities
from outcrop.kernels.emitter import SHORT_STEP_ROWS
from outcrop.kernels.memory import SLACK, round_up
from outcrop.memory.plan.needs import MAX_PREDICTED_ROWS, MIB, Hardware, Needs
from outcrop.memory.plan.plan import TYPICAL_PROMPT, Bucket, Plan, WindowPlan

# The VRAM for one node of a graph, for one branch, and for the kernels' code and the driver's rounding, as measured on
# an H200.
LAUNCH_BYTES = 8 << 10
BRANCH_BYTES = 128 << 10
CODE_BYTES = 96 * MIB
RESERVE_MIB = 512
DISPLAY_RESERVE_MIB = 1280  # A card with a watchdog drives a display, whose programs' needs come and go.
SHORT_BUCKETS = SHORT_STEP_ROWS.bit_length()
MAX_BUCKETS = 14  # These are the doublings up to the longest chunk that `auto` takes.


def doublings(first: int, last: int) -> list[int]:
    """`first`, twice that and so on while they are below `last`, and then `last`."""
    values = []
    while first < last:
        values.append(first)
        first *= 2
    return [*values, last]


def graph_bytes(needs: Needs, buckets: int) -> int:
    """Long steps, and those that predict, have a branch for each layer of experts, which pulls them early."""
    long_buckets = max(buckets - SHORT_BUCKETS, 0)
    predicting_buckets = min(buckets, len(doublings(1, MAX_PREDICTED_ROWS))) if needs.predicts else 0
    branches = needs.layers * (long_buckets + predicting_buckets)
    return CODE_BYTES + LAUNCH_BYTES * needs.launches * (buckets + 1) + BRANCH_BYTES * branches


def reserve_mib(device: Capabilities, config: Config) -> int:
    if config.vram_reserve_mib is not None:
        return config.vram_reserve_mib
    return DISPLAY_RESERVE_MIB if device.has_watchdog else RESERVE_MIB


def vram_budget(hardware: Hardware, config: Config) -> int:
    if not hardware.device.has_vram:
        return 0
    asked = hardware.asked_vram(config)
    if asked is None:
        return max(hardware.vram - reserve_mib(hardware.device, config) * MIB, 0)
    return asked if hardware.imagined else min(asked, hardware.vram)


def fit_vram(needs: Needs, hardware: Hardware, config: Config, chunk: int) -> list[Plan]:
    """Plans that say nothing yet of experts in RAM. The first has no window, and comes even if it is over budget."""
    arena = _Arena(needs, hardware, config, chunk)
    return [arena.plan(window) for window in (None, *arena.windows())]


class _Arena:
    """What all the plans for one size of chunk have in common. Nothing changes after it is made."""

    def __init__(self, needs: Needs, hardware: Hardware, config: Config, chunk: int) -> None:
        self.needs = needs
        self.hardware = hardware
        self.config = config
        self.chunk = chunk
        self.has_vram = hardware.device.has_vram
        self.budget = vram_budget(hardware, config)
        asked_tokens = TYPICAL_PROMPT if config.prefill_window is None else config.prefill_window
        self.longest_window = min(asked_tokens, needs.pool_tokens)

        # The lists have an entry for each bucket. All short steps get buffers of one size, so that they never borrow.
        self.rows = doublings(1, max(chunk, needs.sequences))
        short_buffers = max(needs.buffers(rows) for rows in self.rows if rows <= SHORT_STEP_ROWS)
        self.buffers = [max(short_buffers, needs.buffers(rows)) for rows in self.rows]

        if self.has_vram:
            self.graphs = graph_bytes(needs, len(self.rows))
            room = self.budget - hardware.driver - self.graphs - needs.weights - needs.kv - needs.state
            asked_frames = hardware.asked_frames(config)
            self.max_frames = needs.all_frames if asked_frames is None else min(needs.all_frames, asked_frames)
        else:
            self.graphs = 0
            room = hardware.ram
            self.max_frames = 0
        self.max_size = max(room // SLACK * SLACK, round_up(max(self.buffers), SLACK) + SLACK)

        size_without_loans = needs.frame_bytes(self.max_frames) + max(self.buffers) + SLACK
        self.holds_all_experts = self.max_frames == needs.all_frames and size_without_loans <= self.max_size

        self.stage_frames = []
        self.loans = []
        for rows, buffers in zip(self.rows, self.buffers, strict=True):
            stage_frames = 0
            if rows > SHORT_STEP_ROWS and not self.holds_all_experts:
                stage_frames = min(self._stage_frames(buffers, stages=1), rows * needs.top_k)
            self.stage_frames.append(stage_frames)
            self.loans.append(buffers + stage_frames * needs.largest_expert + SLACK)

    def _stage_frames(self, lent_bytes: int, stages: int) -> int:
        """Enough for what a layer lacks while `lent_bytes` and the stages are lent, as far as there is room."""
        needs = self.needs
        if not self.has_vram or not needs.layers:
            return 0
        room = self.max_size - lent_bytes - SLACK
        largest_stage = min(needs.experts, room // stages // (needs.largest_expert or 1))
        kept_frames = min(self.max_frames, needs.frames_within(room - stages * largest_stage * needs.largest_expert))
        return min(largest_stage, needs.experts - kept_frames // needs.layers)

    def windows(self) -> Iterator[WindowPlan]:
        """Every window that the options allow and that fits."""
        needs = self.needs
        asked_tokens = self.config.prefill_window
        if asked_tokens == 0 or not needs.layers or (self.holds_all_experts and asked_tokens is None):
            return
        # Other sequences decode while a window is paused, so it keeps clear of their loan.
        decode_loan = next(loan for rows, loan in zip(self.rows, self.loans, strict=True) if rows >= needs.sequences)
        base = max(self.buffers[-1], decode_loan)
        lengths = doublings(self.chunk, self.longest_window)
        places = (False, True) if self.has_vram else (False,)
        for tokens, stages, in_ram in product(lengths, (2, 1), places):
            lent_bytes = base if in_ram else base + tokens * needs.residual
            if lent_bytes + SLACK <= self.max_size:
                yield WindowPlan(
                    tokens, base, stages, self._stage_frames(lent_bytes, stages) * needs.largest_expert, in_ram
                )

    def plan(self, window: WindowPlan | None) -> Plan:
        needs = self.needs
        window_loan = window.loan(needs, window.tokens) if window else 0
        size = round_up(needs.frame_bytes(self.max_frames) + max(*self.loans, window_loan, needs.tower), SLACK)
        size = min(size, self.max_size)
        frames = [min(self.max_frames, needs.frames_within(size - loan)) for loan in self.loans]
        return Plan(
            needs=needs,
            hardware=self.hardware,
            vram_budget=self.budget,
            graphs=self.graphs,
            chunk=self.chunk,
            arena=size,
            buckets=tuple(map(Bucket, self.rows, self.buffers, self.stage_frames, frames)),
            window=window,
            guest_window=self.longest_window if needs.has_next_segment else 0,
            may_grow=self.has_vram and self.config.expert_cache is None,
            prompt_cache=int(self.config.cache_ram_bytes * self.hardware.ram_share),
        )
