"""Copies KV pages and recurrent state within the devices, and between them and the prompt cache's RAM.

Each segment has its own layers' part of a page or a state. In RAM the parts are adjacent, in the order of the layers,
so what is stored does not depend on how the layers were dealt.
"""

import logging
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.runner.device_copier import DeviceCopier
from outcrop.runner.loaded import LoadedModel
from outcrop.runner.segment import Segment
from outcrop.runner.work import StatePlace

STATE_PIECE_BYTES = 256 << 10  # A state is copied in pieces, so that many teams can share the work.

log = logging.getLogger("outcrop")

Addresses = NDArray[np.int64]
"""[page, layer]: where each layer's part of each page is."""


class StateCopier:
    """Owns the prompt cache's RAM, and a copier for each segment.

    Every copy but `fetch_state`'s is complete when its call returns. Only the engine's thread may call it, between
    steps.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self.layout = loaded.layout
        self.device_name = _what_computes(loaded.segments)
        self.on_gpu = loaded.plan.has_vram
        self.state_buffers = loaded.limits.state_buffers
        self._segments = loaded.segments
        try:
            self.ram = system.allocate(loaded.plan.prompt_cache)
        except (OSError, OverflowError):
            log.warning("The system refused the prompt cache's RAM, so only slots are reused. Lower --cache-ram.")
            self.ram = system.allocate(0)

        layouts = [segment.layout for segment in self._segments]
        paged = [part for layout in layouts for part in layout.paged]
        self._cache_addresses = np.array([cache.address for cache, _ in paged], np.int64)
        self._part_sizes = np.array([nbytes for _, nbytes in paged], np.int64)
        self._part_offsets = np.cumsum(self._part_sizes) - self._part_sizes
        self._first_parts = list(accumulate(len(layout.paged) for layout in layouts[:-1]))  # of the later segments
        *self._state_offsets, state_bytes = accumulate((layout.state_bytes for layout in layouts), initial=0)
        assert state_bytes == self.layout.state_bytes and len(paged) == len(self.layout.paged)

        largest_copy = int(self._part_sizes.max(initial=STATE_PIECE_BYTES))
        self._copiers = [DeviceCopier(segment.device, self.ram, largest_copy) for segment in self._segments]
        self.reaches_ram = all(copier.reaches_ram for copier in self._copiers)  # See `state_for_kernels`.

    # Pages

    def on_device(self, pages: Sequence[int]) -> Addresses:
        return self._cache_addresses + np.array(pages, np.int64)[:, None] * self._part_sizes

    def in_ram(self, blob_addresses: Sequence[int]) -> Addresses:
        return np.array(blob_addresses, np.int64)[:, None] + self._part_offsets

    def copy_pages(self, sources: Addresses, targets: Addresses) -> None:
        copies = np.stack(np.broadcast_arrays(sources, targets, self._part_sizes), -1)
        for copier, own in zip(self._copiers, np.split(copies, self._first_parts, axis=1), strict=True):
            copier.run(own.reshape(-1, 3))

    def load_pages(self, sources: Addresses, pages: Sequence[int]) -> None:
        """Overwrites these pages on the devices. A GPU's mirror of the KV is emptied, since it may hold their past."""
        if not pages:
            return
        self.copy_pages(sources, self.on_device(pages))
        for segment in self._segments:
            tags = segment.layout.mirror_tags
            if tags.base:
                segment.device.write(tags.base, np.zeros(tags.size, np.uint8))

    # Recurrent state

    def state_in_ram(self, blob_address: int) -> StatePlace:
        return tuple(blob_address + offset for offset in self._state_offsets)

    def state_for_kernels(self, blob_address: int) -> StatePlace:
        """Where a step can write a state straight to its blob, if `reaches_ram`."""
        return tuple(map(DeviceCopier.kernel_address, self._copiers, self.state_in_ram(blob_address)))

    def allocate_pinned_state(self) -> StatePlace:
        """Returns room for one state that kernels can write, outside VRAM."""
        return tuple(each.device.allocate_shared(each.layout.state_bytes).ctypes.data for each in self._segments)

    def copy_state(self, source: StatePlace, target: StatePlace) -> None:
        for segment, copier in zip(self._segments, self._copiers, strict=True):
            size = segment.layout.state_bytes
            starts = np.arange(0, size, STATE_PIECE_BYTES)
            sizes = np.minimum(size - starts, STATE_PIECE_BYTES)
            copier.run(np.stack([source[segment.number] + starts, target[segment.number] + starts, sizes], -1))

    def fetch_state(self, source: StatePlace, blob_address: int) -> None:
        """Copies a state to RAM. On a GPU that runs beside the next step, and is complete after `wait`."""
        target = self.state_in_ram(blob_address)
        if not (self.on_gpu and self.reaches_ram):
            self.copy_state(source, target)
            return
        for segment in self._segments:
            if segment.layout.state_bytes:
                segment.device.fetch(target[segment.number], source[segment.number], segment.layout.state_bytes)

    def wait(self) -> None:
        for segment in self._segments:
            segment.device.wait_for_fetches()

    def free(self) -> None:
        """Lets go of the RAM. The devices, which may have pinned it, must be closed."""
        self.ram = np.zeros(0, np.uint8)


def _what_computes(segments: Sequence[Segment]) -> str:
    """Deterministic results are the same wherever this is. Among cards of one kind, the layers' places do not count."""
    if len({segment.device.name for segment in segments}) == 1:
        return segments[0].device.name
    return ", ".join(f"{segment.device.name} from layer {segment.layout.own_layers.start}" for segment in segments)
