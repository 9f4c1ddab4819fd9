"""Keeps a window's stages filled with the experts of its next layers."""

import logging
import time
from collections import deque
from concurrent.futures import Executor, Future, wait

from outcrop.errors import OutcropError
from outcrop.experts.prefetch import Delivery, Order, Prefetcher
from outcrop.runner.segment import Segment

log = logging.getLogger("outcrop")
MAX_DELIVERY_SECONDS = 300  # If one layer's experts take longer than this, the disk or the GPU has hung.


class Deliveries:
    """Owns the deliveries that are under way. One thread at a time may call it, between its segment's steps.

    Each delivery occupies a stage from its order until its release. For so long, no expert of its layer may change its
    place. In the other layers the cache goes on serving the sequences that decode beside the window.
    """

    def __init__(self, segment: Segment, feeder: Executor) -> None:
        """The window's loan must have been made. A segment whose plan has no windows has nothing delivered."""
        self.seconds = 0.0  # The feeder's thread adds each delivery's time.
        self._segment = segment
        self._feeder = feeder
        self._frames_in_service = segment.loans.frames if segment.loans else 0
        self._layers = [layer.experts for layer in segment.layers if layer.experts]
        self._released = 0  # layers
        self._ordered: deque[Future[Delivery]] = deque()
        self._prefetch: Prefetcher | None = None  # It is None if experts may have moved since it was made.
        self._waited_seconds = 0.0  # The clock is not used, since it also runs while the process is suspended.

    @property
    def frozen(self) -> range:
        """The layers that occupy a stage, by their indices among those that have experts."""
        staged = self._layers[self._released : self._released + len(self._ordered)]
        return range(staged[0].index, staged[-1].index + 1) if staged else range(0)

    def make_way(self) -> range:
        """Is told that a step may move experts. Returns the layers in which it must not."""
        self._prefetch = None
        return self.frozen

    def start_again(self) -> None:
        """Goes back to the first layer, once all have been released."""
        self._released = 0

    def order(self, stages: int | None = None) -> None:
        """Starts deliveries until that many stages are occupied. The default is all of them."""
        segment = self._segment
        window = segment.plan.window
        if not window or not segment.experts:
            return
        first = self._released + len(self._ordered)
        for layer in self._layers[first : self._released + (stages or window.stages)]:
            if not self._prefetch:
                tiers = segment.experts.tiers
                places = tiers.lasting_places(self._frames_in_service)
                self._prefetch = Prefetcher(tiers, segment.disk, window, places, segment.trace)
            order = self._prefetch.order(layer)
            self._ordered.append(self._feeder.submit(self._deliver, self._prefetch, order))

    def _deliver(self, prefetch: Prefetcher, order: Order) -> Delivery:
        began = time.perf_counter()
        delivery = prefetch(order)
        self.seconds += time.perf_counter() - began
        return delivery

    def wait(self, seconds: float) -> bool:
        """Waits at most that long for the first delivery. Returns whether it has arrived."""
        seconds = min(seconds, MAX_DELIVERY_SECONDS)
        if wait([self._ordered[0]], seconds).done:
            return True
        self._waited_seconds += seconds
        if self._waited_seconds >= MAX_DELIVERY_SECONDS:
            raise OutcropError("A layer's experts did not arrive. Check the disk, and that RAM is not swapping.")
        return False

    def first(self) -> Delivery:
        return self._ordered[0].result()

    def release(self) -> None:
        """Frees the first delivery's stage.

        It is filled again at once only if no other delivery is under way. Otherwise that waits for the next `order`,
        so that the steps in between have PCIe to themselves.
        """
        self._ordered.popleft()
        self._released += 1
        self._waited_seconds = 0.0
        self.order(stages=1)

    def close(self) -> None:
        """Waits for the copies in flight, since they land in frames that are about to return to service."""
        under_way = [delivery for delivery in reversed(self._ordered) if not delivery.cancel()]
        for delivery in under_way:
            error = delivery.exception()
            if error:
                log.warning("Experts for a prompt that was given up could not be brought: %s", error)
        self._ordered.clear()
