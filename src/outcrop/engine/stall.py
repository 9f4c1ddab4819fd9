"""Notices that a thread has hung, as it does in a read from a dead disk or a wait for a dead GPU."""

import math

from outcrop.errors import OutcropError

STALL_SECONDS = 300


class StalledError(OutcropError):
    """A thread is still inside a call, so the memory that it uses can be neither freed nor used again."""

    def __init__(self) -> None:
        super().__init__(
            "The engine has made no progress for minutes. Check the disk, the GPU and that RAM is not swapping, and "
            "restart Outcrop."
        )


class StallTimer:
    """One thread says when it begins a task, and another says how time passes.

    It reads no clock, so a process that was suspended does not seem to have hung.
    """

    def __init__(self) -> None:
        # Each task has a list of its own, so that a late `elapse` cannot take time from the next task.
        self._seconds_left = [math.inf]

    def begin(self, seconds: float = STALL_SECONDS) -> None:
        self._seconds_left = [seconds]

    def stop(self) -> None:
        self.begin(math.inf)

    def elapse(self, seconds: float) -> bool:
        """Returns whether the current task has overrun."""
        seconds_left = self._seconds_left
        seconds_left[0] -= seconds
        return seconds_left[0] < 0
