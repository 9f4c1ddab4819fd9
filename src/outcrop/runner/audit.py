"""Compares the memory that the process holds with its plan."""

import logging
from collections.abc import Sequence

from outcrop import system
from outcrop.memory.plan.needs import MIB
from outcrop.runner.segment import Segment

log = logging.getLogger("outcrop")
# A difference is reported only if it exceeds both this share of the plan and the noise.
TOLERANCE = 0.02
VRAM_NOISE = 128 * MIB
RAM_NOISE = 512 * MIB


class Audit:
    """Warns of at most one difference in its life. It is made once all is allocated, and used by one thread."""

    def __init__(self, planned_ram: int, segments: Sequence[Segment]) -> None:
        self._by_card: dict[int, list[Segment]] = {}
        for segment in segments:
            if segment.plan.has_vram:
                self._by_card.setdefault(segment.plan.hardware.card, []).append(segment)
        self._warned = False
        self.check_vram("After loading")
        self._check_ram("After loading", planned_ram)

    def _check_ram(self, when: str, planned: int) -> None:
        held = system.resident_bytes()
        if held - planned > max(TOLERANCE * planned, RAM_NOISE):
            self._warn(when, "RAM", held, planned, "Lower --resident-budget-gib if RAM runs short.")

    def check_vram(self, when: str) -> None:
        if self._warned:
            return
        for card, segments in self._by_card.items():
            first = segments[0]
            held = first.device.first_free - first.device.memory().free + first.plan.hardware.driver
            planned = sum(segment.plan.vram for segment in segments)
            if abs(held - planned) > max(TOLERANCE * planned, len(segments) * VRAM_NOISE):
                memory = f"VRAM on cuda:{card}" if len(self._by_card) > 1 else "VRAM"
                advice = "Another program may have taken or freed some; --vram-reserve-mib leaves room for that."
                self._warn(when, memory, held, planned, advice)

    def _warn(self, when: str, memory: str, held: int, planned: int, advice: str) -> None:
        if not self._warned:
            message = "%s, %d MiB of %s are in use, and the plan has %d. %s"
            log.warning(message, when, held // MIB, memory, planned // MIB, advice)
        self._warned = True
