"""Which kernels a card runs, and what they are compiled for."""

import re
from dataclasses import replace
from typing import NamedTuple, Self

from outcrop.kernels.capabilities import TURING, Capabilities

OLDEST_ARCHITECTURE = 60  # This is the P100.
PASCAL = 61
PASCAL_SHARED_BYTES = 48 << 10

# These have Turing's architecture, but their chips (TU116 and TU117) have no tensor cores. The driver does not say so.
_WITHOUT_TENSOR_CORES = re.compile(r"\b(GTX 16\d0|MX ?[45]50|CMP 30HX|T(400|500|550|600|1000|1200|2000))\b")


class Target(NamedTuple):
    architecture: int
    as_ptx: bool = False  # The card is newer than `architecture`, so its driver translates the kernels.

    @classmethod
    def of_card(cls, architecture: int, gpu_kernels: str) -> Self:
        """`gpu_kernels` is the option of that name."""
        if gpu_kernels == "pascal" and architecture > PASCAL:
            return cls(PASCAL, as_ptx=True)
        return cls(architecture)

    def limit(self, capabilities: Capabilities, card_name: str) -> Capabilities:
        """Takes from the capabilities of this architecture what its kernels cannot use on that card."""
        if self.as_ptx:
            return replace(capabilities, shared_bytes=PASCAL_SHARED_BYTES)
        if self.architecture == TURING and _WITHOUT_TENSOR_CORES.search(card_name):
            return replace(capabilities, matrix_cores=False)
        return capabilities
