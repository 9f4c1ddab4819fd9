"""The RAM that holds experts, of which the system may let only a part be pinned."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outcrop import system
from outcrop.experts.ring import Copy, Ring
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Device
from outcrop.kernels.memory import SLACK
from outcrop.memory.layout import Experts
from outcrop.memory.plan.needs import GIB

log = logging.getLogger("outcrop")


class Transfer(NamedTuple):
    layer: Experts
    ram_frame: int
    target: int  # It is an address in VRAM.


class Shipment(NamedTuple):
    """Copies from RAM to VRAM, by the way that they take."""

    direct: list[Copy]
    through_ring: list[Copy]


class ExpertRam:
    """Owns each layer's frames in RAM, and the ring through which those that are not pinned reach VRAM.

    A layer's pinned frames are its first ones. Any thread may ask for an address, and one at a time may send or swap.
    """

    def __init__(
        self, layers: list[Experts], frames: list[int], device: Device, pool: Pool, whole_layers: bool
    ) -> None:
        """With `whole_layers`, a layer is pinned entirely or not at all."""
        self.frames = frames
        self._layers = layers
        self._device = device
        self._pool = pool
        self._ram = [system.allocate(frames[layer.index] * layer.nbytes + SLACK) for layer in layers]
        self._pinned_addresses = [0] * len(layers)
        self._ring: Ring | None = None
        sizes = [layer.nbytes for layer in layers]
        self.pinned_frames = share_pinning(frames, sizes, device.pinnable(), whole_layers)  # `pin` may lower them.

    @property
    def all_pinned(self) -> bool:
        return self.pinned_frames == self.frames

    def address(self, layer: Experts, frame: int) -> int:
        return self._ram[layer.index].ctypes.data + frame * layer.nbytes

    def pinned_address(self, layer: Experts) -> int:
        """Where kernels reach the layer's first frame, if that is pinned."""
        return self._pinned_addresses[layer.index]

    def pin(self) -> None:
        """It is called once the frames are filled, since such pages pin many times faster."""
        for layer in self._layers:
            frames = self.pinned_frames[layer.index]
            address = self._device.pin(self._ram[layer.index][: frames * layer.nbytes + SLACK]) if frames else None
            if address is None:
                self.pinned_frames[layer.index] = 0
            else:
                self._pinned_addresses[layer.index] = address
        if self.all_pinned:
            return
        self._ring = Ring(self._device, self._pool)
        log.info(
            "Pinned %.1f of the %.1f GiB of experts in RAM. The rest reach the GPU more slowly.",
            self._bytes_of(self.pinned_frames) / GIB,
            self._bytes_of(self.frames) / GIB,
        )

    def _bytes_of(self, frames: list[int]) -> int:
        return sum(frames[layer.index] * layer.nbytes for layer in self._layers)

    def pack(self, transfers: Iterable[Transfer]) -> Shipment:
        """Each expert becomes a copy of its own."""
        shipment = Shipment([], [])
        for transfer in transfers:
            is_pinned = transfer.ram_frame < self.pinned_frames[transfer.layer.index]
            copies = shipment.direct if is_pinned else shipment.through_ring
            copies.append(self._as_copy(transfer))
        return shipment

    def pack_layer(self, layer: Experts, ram_frames: NDArray[np.int32], targets: NDArray[np.int64]) -> Shipment:
        """It is for many experts of one layer, whose neighbours then share a copy."""
        sources = self.address(layer, 0) + layer.nbytes * ram_frames.astype(np.int64)
        pinned = ram_frames < self.pinned_frames[layer.index]
        return Shipment(
            direct=merged(targets[pinned], sources[pinned], layer.nbytes),
            through_ring=merged(targets[~pinned], sources[~pinned], layer.nbytes),
        )

    def send(self, shipment: Shipment) -> None:
        """The copies are complete after the device's `wait_for_sends`."""
        if self._ring:
            self._ring.send(shipment.through_ring)
        for copy in shipment.direct:
            self._device.send(*copy)

    def swap(self, transfers: Iterable[Transfer]) -> None:
        """Each frame in RAM trades its expert with the target. That is complete on return."""
        assert self._ring
        self._ring.swap(map(self._as_copy, transfers))

    def _as_copy(self, transfer: Transfer) -> Copy:
        return Copy(transfer.target, self.address(transfer.layer, transfer.ram_frame), transfer.layer.nbytes)

    def finish_exchanges(self) -> None:
        """After a step, the pool may still be moving experts to the frames that the tables already name."""
        self._pool.finish_exchanges()


def share_pinning(frames: list[int], sizes: list[int], room: int, whole_layers: bool) -> list[int]:
    """How many of each layer's frames to pin within `room` bytes. Every layer gets the same share, or all or none."""
    layer_bytes = [count * size for count, size in zip(frames, sizes, strict=True)]
    room = max(room - SLACK * len(frames), 0)
    if sum(layer_bytes) <= room:
        return list(frames)
    if not whole_layers:
        return [count * room // sum(layer_bytes) for count in frames]
    pinned = []
    for count, nbytes in zip(frames, layer_bytes, strict=True):
        fits = nbytes <= room
        pinned.append(count if fits else 0)
        room -= nbytes if fits else 0
    return pinned


def merged(targets: NDArray[np.int64], sources: NDArray[np.int64], size: int) -> list[Copy]:
    """Each piece has that size. Neighbours in both memories become one copy."""
    starts_run = np.ones(len(targets), bool)
    starts_run[1:] = (np.diff(targets) != size) | (np.diff(sources) != size)
    firsts = np.flatnonzero(starts_run)
    sizes = size * np.diff(firsts, append=len(targets))
    return list(map(Copy, targets[firsts].tolist(), sources[firsts].tolist(), sizes.tolist()))
