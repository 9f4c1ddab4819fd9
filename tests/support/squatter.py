"""A tenant that needs no GPU, and ruins all the memory that it is left."""

import numpy as np

from outcrop.cache import retirement
from outcrop.engine.loop import EngineLoop
from outcrop.memory.vacancies import Unit
from outcrop.runner.runner import Runner


def spans_of(layout, unit, number):
    """The addresses of a page or a state buffer on the device."""
    if unit is Unit.STATE_BUFFER:
        return [range(layout.state_address(number), layout.state_address(number + 1))]
    on_device = [(cache.address, size) for cache, size in layout.paged if cache.region is layout.kv]
    return [range(start + number * size, start + (number + 1) * size) for start, size in on_device]


class Squatter(Runner):
    """Fills what is unused with NaNs before its next work, and checks that nobody else writes there."""

    wants_room = True

    def __init__(self, loaded):
        super().__init__(loaded)
        self._segments = loaded.segments
        self._unused = set()
        self._ruined = set()

    def _spans(self, place):
        return [(each.device, span) for each in self._segments for span in spans_of(each.layout, *place)]

    def mark_unused(self, unit, numbers):
        places = {(unit, number) for number in numbers}
        assert not places & self._unused
        self._unused |= places

    def mark_used(self, unit, numbers):
        places = {(unit, number) for number in numbers}
        assert places <= self._unused
        self._unused -= places
        for place in places & self._ruined:
            for device, span in self._spans(place):
                found = np.empty(len(span), np.uint8)
                device.read(span.start, found)
                assert (found == 0xFF).all(), f"{place} was written while it was unused."
                device.zero([span])
        self._ruined -= places

    def run(self, work, *rest):
        for place in self._unused - self._ruined:
            for device, span in self._spans(place):
                device.write(span.start, np.full(len(span), 0xFF, np.uint8))
        self._ruined = self._unused.copy()
        return super().run(work, *rest)


def retire_soon(monkeypatch, steps):
    monkeypatch.setattr(retirement, "MIN_STEPS", steps)
    monkeypatch.setattr(retirement, "CHECK_STEPS", 1)


def move_in(monkeypatch):
    """Every engine that has a prompt cache gets a squatter."""
    open_loop = EngineLoop.open

    def open_with_squatter(file, config):
        return open_loop(file, config, make_runner=Squatter if config.prompt_cache else Runner)

    monkeypatch.setattr(EngineLoop, "open", open_with_squatter)
    retire_soon(monkeypatch, steps=8)
