"""Events on their way from the engine to the listeners of requests."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from outcrop.engine.request import Emit, Event, Failed, Finished
from outcrop.engine.sequence import Sequence
from outcrop.errors import OutcropError

log = logging.getLogger("outcrop")
LAST_EVENTS = (Finished, Failed)


class Outbox:
    """Holds events back until the device is busy with the next step, and owns the listeners.

    Each listener gets its events in order and with no gap, and then exactly one `Finished` or `Failed`. That holds
    whatever state the scheduler is in. `post` is for the engine's thread, and any thread may call the rest.
    """

    def __init__(self) -> None:
        self._listeners: dict[Sequence, Emit] = {}  # of the requests that have not had their last event
        self._broken: dict[Sequence, OutcropError] = {}  # those of them that have lost an event
        self._events: deque[tuple[Sequence, Event | Callable[[], Event]]] = deque()
        self._delivering = threading.Lock()

    def subscribe(self, sequence: Sequence, emit: Emit) -> None:
        self._listeners[sequence] = emit

    def post(self, sequence: Sequence, event: Event | Callable[[], Event]) -> None:
        """An event that takes some arithmetic can be given as a function, which is called at delivery."""
        self._events.append((sequence, event))

    def deliver(self) -> None:
        """It never raises."""
        with self._delivering:
            while self._events:
                self._send(*self._events.popleft())

    def fail_all(self, error: OutcropError) -> None:
        """Delivers what has been posted, and then ends every request that is still open."""
        self.deliver()
        with self._delivering:
            for sequence in list(self._listeners):
                self._send(sequence, Failed(error))

    def _send(self, sequence: Sequence, event: Event | Callable[[], Event]) -> None:
        emit = self._listeners.get(sequence)
        if emit is None:
            return
        if isinstance(event, LAST_EVENTS):
            del self._listeners[sequence]
            if sequence in self._broken:
                event = Failed(self._broken.pop(sequence))
        elif sequence in self._broken:
            return
        try:
            emit(event() if callable(event) else event)
        except Exception as error:
            log.warning("An answer could not be delivered, so its request ends.", exc_info=error)
            sequence.cancel()
            if sequence in self._listeners:
                self._broken[sequence] = OutcropError(f"The answer could not be delivered: {error!r}.")
