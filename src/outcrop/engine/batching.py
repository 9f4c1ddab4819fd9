"""How prompts share the device with each other and with decoding. These policies change no sequence."""

from operator import attrgetter

from outcrop.engine.sequence import Sequence
from outcrop.runner.work import Limits, WindowCosts

MAX_DECODE_STALL_SECONDS = 0.6  # One turn of a prompt may keep decoding sequences waiting for about this long.
FIRST_PREFILL_ROWS = 128  # A turn has this many rows until one has been timed.
MIN_PREFILL_ROWS = 16
LONE_PREFILL_ROWS = 4096  # If nothing is decoding, a step may take this many rows however slow it is.
WINDOW_ROWS_PER_EXPERT = 64  # With this many rows for each expert on average, nearly every expert is used.
DECODE_SHARE = 1.0  # Decoding gets this many seconds for each that prompts take, so they keep over half their speed.
MAX_UNSHARED_ROWS = 512  # So few rows of prompts are read at once, since their sequences then join the batch sooner.
MAX_DECODE_DEBT_SECONDS = 0.05  # What decoding takes beyond its share counts against it up to here.
# A window is cut short only if that saves so many seconds, and this share of the time to bring its experts.
MIN_SAVING_SECONDS = 0.05
MIN_SAVING_SHARE = 0.25
# A window stays whole if its rows come within this share of the time to bring its experts. Its first layers hide
# much of so short a wait.
MIN_WAIT_SHARE = 0.5


def wants_window(sequence: Sequence, limits: Limits) -> bool:
    """A prompt that fits one chunk gains from a window only if it will use nearly every expert anyway."""
    pending = sequence.pending
    if not limits.window_tokens or sequence.scoring or pending <= 1:
        return False
    uses = pending * limits.experts_per_token
    if uses < limits.experts:  # Even steps of one row would bring fewer experts than a window does.
        return False
    return pending > limits.chunk or uses >= WINDOW_ROWS_PER_EXPERT * limits.experts


def window_length(wanted: int, arrived: int, seconds_to_come: float, costs: WindowCosts) -> int:
    """Returns how many of the wanted tokens a window should take now, or 0 if it is better to ask again later.

    The tables' rows of `arrived` tokens are in RAM, and the others take `seconds_to_come`. A window of the first kind
    can run meanwhile, but then the experts must be brought twice.
    """
    if seconds_to_come <= max(MIN_SAVING_SECONDS, MIN_WAIT_SHARE * costs.transfer_seconds):
        return wanted
    in_one = seconds_to_come + costs.seconds(wanted)
    in_two = max(costs.seconds(arrived), seconds_to_come) + costs.seconds(wanted - arrived)
    min_saving = max(MIN_SAVING_SECONDS, MIN_SAVING_SHARE * costs.transfer_seconds)
    return arrived if in_one - in_two > min_saving else 0


class TimeShare:
    """Shares the device's time between prompts and the sequences that decode beside them."""

    def __init__(self) -> None:
        self._owed_seconds = 0.0  # to decoding

    @property
    def decoding_is_owed(self) -> bool:
        return self._owed_seconds > 0

    def prompts_took(self, seconds: float) -> None:
        self._owed_seconds += DECODE_SHARE * seconds

    def decoding_took(self, seconds: float) -> None:
        self._owed_seconds = max(self._owed_seconds - seconds, -MAX_DECODE_DEBT_SECONDS)

    def reset(self) -> None:
        """Nothing is owed for the time in which only one of the two had work."""
        self._owed_seconds = 0.0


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


def share_rows(sequences: list[Sequence], rows: int, spare_samples: int, limits: Limits) -> dict[Sequence, int]:
    """Deals a step's rows to the sequences in their order. Those that get none are left out.

    Each sequence may sample once. A prompt that is being scored samples at every row, and so needs `spare_samples`.
    An image that must be read whole may go beyond `rows`.
    """
    counts = {}
    dealt = 0
    for sequence in sequences:
        if dealt >= rows:
            break
        count = min(sequence.pending, limits.chunk, rows - dealt)
        if sequence.scoring:
            count = min(count, 1 + spare_samples)
            spare_samples -= count - 1
        count = sequence.images.whole_count(sequence.memory.length, count)
        if dealt + count <= limits.step_rows:
            counts[sequence] = count
            dealt += count
    return counts
