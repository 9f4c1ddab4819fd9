"""Compares the memory that the process holds with its plan."""

import logging

from outcrop import system
from outcrop.kernels.device import Device
from outcrop.memory.plan.needs import MIB
from outcrop.memory.plan.plan import Plan

log = logging.getLogger("outcrop")
# A difference is reported only if it exceeds both this share of the plan and the noise.
TOLERANCE = 0.02
VRAM_NOISE = 128 * MIB
RAM_NOISE = 512 * MIB


class Audit:
    """Warns of at most one difference in its life. It is made once all is allocated, and used by one thread."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan = plan
        self._device = device
        self._warned = False
        self.check_vram("After loading")
        self._check_ram("After loading")

    def _check_ram(self, when: str) -> None:
        held = system.resident_bytes()
        planned = self._plan.ram
        if held - planned > max(TOLERANCE * planned, RAM_NOISE):
            self._warn(when, "RAM", held, planned, "Lower --resident-budget-gib if RAM runs short.")

    def check_vram(self, when: str) -> None:
        if not self._plan.has_vram or self._warned:
            return
        held = self._device.first_free - self._device.memory().free + self._plan.hardware.driver
        planned = self._plan.vram
        if abs(held - planned) > max(TOLERANCE * planned, VRAM_NOISE):
            advice = "Another program may have taken or freed some; --vram-reserve-mib leaves room for that."
            self._warn(when, "VRAM", held, planned, advice)

    def _warn(self, when: str, memory: str, held: int, planned: int, advice: str) -> None:
        if not self._warned:
            message = "%s, %d MiB of %s are in use, and the plan has %d. %s"
            log.warning(message, when, held // MIB, memory, planned // MIB, advice)
        self._warned = True
