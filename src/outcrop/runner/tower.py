"""Runs a vision tower. It has no memory of its own on a GPU: its weights and buffers borrow the arena's far end."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from outcrop.config import Config
from outcrop.kernels import structs
from outcrop.kernels.args import PAGE
from outcrop.kernels.device import Bytes, Device
from outcrop.kernels.memory import ceil_div
from outcrop.memory.tower_layout import Piece
from outcrop.models.vision.tower import Tile, Tower
from outcrop.runner.images import Embeddings, Pixels
from outcrop.runner.segment import Segment
from outcrop.runner.tower_recorder import (
    TowerRecording,
    bucket_tokens,
    device_bytes,
    record_tower,
    staging_bytes,
    weight_bytes,
)


@dataclass(frozen=True)
class _Program:
    device: Device
    weights: int  # the address of the weights
    loan: int  # It takes this many bytes of the arena.
    prepared: Any
    recording: TowerRecording


class TowerRunner:
    """Owns the tower's programs, which it makes when they are first needed. Only the runner's thread may call it.

    A tile that needs more than the whole arena is left to the CPU.
    """

    def __init__(self, tower: Tower, segment: Segment, config: Config) -> None:
        self.tower = tower
        self._device = segment.device
        self._pool = segment.pool
        self._arena = range(segment.arena, segment.arena + segment.plan.arena)
        self._readers = segment.disk.readers
        self._deterministic = config.deterministic
        self._programs: dict[int, _Program] = {}
        self._staging: Bytes | None = None
        self._own_ram: range | None = None
        self._weights_at: int | None = None

    def forget_weights(self) -> None:
        """Other work may have overwritten them."""
        self._weights_at = None

    def loan(self, tile: Tile) -> int:
        """How many bytes at the end of the arena `encode` will overwrite."""
        return self._program(tile).loan

    def _program(self, tile: Tile) -> _Program:
        tokens = next(tokens for tokens in bucket_tokens(self.tower) if tokens >= tile.tokens)
        if tokens not in self._programs:
            self._programs[tokens] = self._make_program(tokens)
        return self._programs[tokens]

    def _make_program(self, tokens: int) -> _Program:
        device = self._device
        memory = self._arena
        nbytes = loan = device_bytes(self.tower, tokens, device.backend, self._deterministic)
        if nbytes > len(memory):
            device = self._pool
            memory = self._ram_for_cpu()
            nbytes = device_bytes(self.tower, tokens, device.backend, self._deterministic)
            loan = 0
        weights = memory.stop - weight_bytes(self.tower)
        self.tower.layout.region.base = weights
        recording = record_tower(self.tower, tokens, device.backend, memory.stop - nbytes, self._deterministic)
        (prepared,) = device.prepare([recording.launches])
        return _Program(device, weights, loan, prepared, recording)

    def _ram_for_cpu(self) -> range:
        if not self._own_ram:
            backend = self._pool.backend
            nbytes = max(device_bytes(self.tower, n, backend, self._deterministic) for n in bucket_tokens(self.tower))
            start = self._pool.allocate(nbytes)
            self._own_ram = range(start, start + nbytes)
        return self._own_ram

    def encode(self, tile: Tile, pixels: Pixels) -> Embeddings:
        """The tile's `loan` must have been made."""
        program = self._program(tile)
        device = program.device
        recording = program.recording
        if self._weights_at != program.weights:
            self._bring_weights(device, program.weights)
        patches = self.tower.patches(tile)
        count = len(patches)
        rows = np.zeros(count, structs.Row.dtype)
        rows["position"] = np.arange(count)
        rows["count"] = count
        rows["image_left"] = count - rows["position"]
        device.write(recording.sizes.address, np.array([count, tile.tokens, pixels.shape[1]], np.int32))
        device.write(recording.rows.address, rows)
        device.write(recording.pages.address, np.arange(ceil_div(count, PAGE), dtype=np.int32))
        device.write(recording.picture.patches.address, patches)
        device.write(recording.picture.pixels.address, np.ascontiguousarray(pixels))
        device.start(program.prepared)
        device.wait()
        embeddings = np.empty((tile.tokens, recording.embeddings.stride), np.float32)
        device.read(recording.embeddings.address, embeddings)
        return np.ascontiguousarray(embeddings[:, : recording.embeddings.cols])

    def _bring_weights(self, device: Device, address: int) -> None:
        """They come from the file each time, so that they hold no RAM either that experts could use."""
        if self._staging is None:
            self._staging = self._device.allocate_shared(staging_bytes(self.tower))
        staging = self._staging

        def send(pieces: list[Piece]) -> None:
            start = pieces[0].offset
            end = pieces[-1].offset + pieces[-1].nbytes
            list(self._readers.map(lambda piece: piece.fill(staging[piece.offset - start :][: piece.nbytes]), pieces))
            device.send(address + start, staging.ctypes.data, end - start)
            device.wait_for_sends()

        batch: list[Piece] = []
        for piece in self.tower.layout.pieces:
            if batch and piece.offset + piece.nbytes - batch[0].offset > len(staging):
                send(batch)
                batch = []
            batch.append(piece)
        send(batch)
        self._weights_at = address
