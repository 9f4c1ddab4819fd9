"""Compares what the process holds with its plan. A difference is one warning."""

import logging

from outcrop import system
from outcrop.kernels.device import Gpu
from outcrop.memory.plan.needs import MIB
from outcrop.memory.plan.plan import Plan

log = logging.getLogger("outcrop")
TOLERANCE, NOISE = 0.02, 128 * MIB


class Audit:
    def __init__(self, plan: Plan, gpu: Gpu | None) -> None:
        """Made once everything is allocated and the caches are filled."""
        self._plan, self._gpu, self._warned = plan, gpu, False
        self.check_vram("After loading")
        if (held := system.resident_bytes()) > plan.ram + max(TOLERANCE * plan.ram, 4 * NOISE):
            self._warn("After loading", "RAM", held, plan.ram, "Lower --resident-budget-gib if RAM runs short.")

    def check_vram(self, when: str) -> None:
        if self._gpu and not self._warned:
            held, planned = self._gpu.first_free - self._gpu.memory()[0] + self._plan.hardware.driver, self._plan.vram
            if abs(held - planned) > max(TOLERANCE * planned, NOISE):
                advice = "Another program may have taken or freed some; --vram-reserve-mib leaves room for that."
                self._warn(when, "VRAM", held, planned, advice)

    def _warn(self, when: str, memory: str, held: int, planned: int, advice: str) -> None:
        if not self._warned:
            log.warning(
                "%s, %d MiB of %s are in use, and the plan has %d. %s",
                when,
                held // MIB,
                memory,
                planned // MIB,
                advice,
            )
        self._warned = True
