"""How prompts share the device with each other and with decoding. These policies change no sequence."""

from operator import attrgetter

from outcrop.engine.sequence import Sequence
from outcrop.runner.work import Limits

MAX_DECODE_STALL_SECONDS = 0.6  # One turn of a prompt may keep decoding sequences waiting for about this long.
FIRST_PREFILL_ROWS = 128  # A turn has this many rows until one has been timed.
MIN_PREFILL_ROWS = 16
LONE_PREFILL_ROWS = 4096  # If nothing is decoding, a step may take this many rows however slow it is.
WINDOW_ROWS_PER_EXPERT = 64  # With this many rows for each expert on average, nearly every expert is used.


def wants_window(sequence: Sequence, limits: Limits) -> bool:
    """A prompt that fits one chunk gains from a window only if it will use nearly every expert anyway."""
    pending = sequence.pending
    if not limits.window_tokens or sequence.scoring or pending <= 1:
        return False
    return pending > limits.chunk or pending * limits.experts_per_token >= WINDOW_ROWS_PER_EXPERT * limits.experts


class PromptOrder:
    """Puts the oldest prompt and the shortest first by turns, so that neither kind can hold up the other."""

    def __init__(self) -> None:
        self._shortest_first = True

    def next(self, prompts: list[Sequence]) -> list[Sequence]:
        """`prompts` has the oldest first."""
        if prompts:
            self._shortest_first = not self._shortest_first
        return sorted(prompts, key=attrgetter("pending")) if self._shortest_first else prompts


class PrefillBudget:
    """Learns how many rows of prompts a step can take within `MAX_DECODE_STALL_SECONDS`."""

    def __init__(self) -> None:
        self._rows = FIRST_PREFILL_ROWS

    def step_rows(self, sequences: int, decoding: bool) -> int:
        """Returns the most rows for a step while so many sequences run, with or without any that are decoding."""
        if decoding:
            return sequences + self._rows
        return max(2 * self._rows, LONE_PREFILL_ROWS)

    def time_step(self, rows: int, seconds: float, prefilling: bool) -> None:
        """A step that was both small and quick says little, since it is mostly fixed costs."""
        overran = prefilling and seconds > MAX_DECODE_STALL_SECONDS
        if rows >= self._rows or overran:
            self._rows = max(int(rows * MAX_DECODE_STALL_SECONDS / seconds), MIN_PREFILL_ROWS)


def share_rows(sequences: list[Sequence], rows: int, spare_samples: int, chunk: int) -> dict[Sequence, int]:
    """Deals a step's rows to the sequences in their order. Those that get none are left out.

    Each sequence may sample once. A prompt that is being scored samples at every row, and so needs `spare_samples`.
    """
    counts = {}
    for sequence in sequences:
        count = min(sequence.pending, chunk, rows)
        if not count:
            break
        if sequence.scoring:
            count = min(count, 1 + spare_samples)
            spare_samples -= count - 1
        counts[sequence] = count
        rows -= count
    return counts
