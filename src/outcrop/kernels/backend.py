"""How steps are recorded for a device. It needs no device, so a plan can be made for a card that is not there."""

from dataclasses import dataclass
from typing import ClassVar

from outcrop.kernels.capabilities import Capabilities
from outcrop.kernels.constants import Constants
from outcrop.kernels.emitter import Emitter
from outcrop.kernels.memory import Region


@dataclass(frozen=True)
class Backend:
    """Each kind of device has a subclass, which names the emitter that knows its kernels."""

    emitter_class: ClassVar[type[Emitter]]
    capabilities: Capabilities

    def emitter(self, rows: int, buffers: Region, constants: Constants, deterministic: bool) -> Emitter:
        """Starts the recording of a step of up to `rows` rows, which takes its scratch memory from `buffers`."""
        return self.emitter_class(self.capabilities, rows, buffers, constants, deterministic)
