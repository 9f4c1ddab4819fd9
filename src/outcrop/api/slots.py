"""The engine's slots, for the server's routes that list, save, restore and erase them."""

from pathlib import Path

from outcrop.api.idle import IdleUnloader
from outcrop.cache.snapshot import CacheError
from outcrop.engine.request import SlotInfo
from outcrop.errors import RequestError


class SlotControl:
    """Holds no state of its own, and any thread may call it.

    Listing returns at once. An action loads an unloaded model, and waits until the engine is between two steps.
    """

    def __init__(self, unloader: IdleUnloader) -> None:
        self._unloader = unloader

    def list(self) -> list[SlotInfo]:
        return self._unloader.scheduler.slots()

    def erase(self, slot: int) -> int:
        """Returns how many tokens the slot held."""
        with self._unloader.loaded() as scheduler:
            return scheduler.erase_slot(slot)

    def save(self, slot: int, path: Path) -> tuple[int, int]:
        """Returns the file's tokens and bytes, as does `restore`."""
        try:
            with self._unloader.loaded() as scheduler:
                return scheduler.save_slot(slot, path)
        except CacheError as error:  # The file that the caller named is at fault, not the engine.
            raise RequestError(str(error)) from error

    def restore(self, slot: int, path: Path) -> tuple[int, int]:
        try:
            with self._unloader.loaded() as scheduler:
                return scheduler.restore_slot(slot, path)
        except CacheError as error:
            raise RequestError(str(error)) from error
