"""The engine's slots, for the server's routes that list, save, restore and erase them."""

from collections.abc import Sequence
from pathlib import Path

from outcrop.api.supervisor import Supervisor
from outcrop.cache.handle import Handle
from outcrop.cache.snapshot import CacheError
from outcrop.engine.request import SlotInfo
from outcrop.errors import RequestError


class SlotControl:
    """Holds no state of its own, and any thread may call it.

    Listing returns at once. An action loads an unloaded model, and waits until the engine is between two steps.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def list(self, scope: str = "") -> list[SlotInfo]:
        """A slot that holds another scope's conversation shows only whether it is busy."""
        slots = self._supervisor.loop.slots()
        return [slot if scope in ("", slot.scope) else SlotInfo(slot.id, 0, slot.busy) for slot in slots]

    def erase(self, slot: int, scope: str = "") -> int:
        """Returns how many tokens the slot held."""
        with self._supervisor.loaded() as loop:
            return loop.erase_slot(slot, scope)

    def erase_conversations(self, handles: Sequence[str], scope: str = "") -> bool:
        """The handles are from `Runtime.handle`. Returns False if a running request still has one of them."""
        parsed = [Handle.parse(text) for text in handles]
        with self._supervisor.loaded() as loop:
            return loop.erase_conversations(parsed, scope)

    def save(self, slot: int, path: Path, scope: str = "") -> tuple[int, int]:
        """Returns the file's tokens and bytes, as does `restore`."""
        try:
            with self._supervisor.loaded() as loop:
                return loop.save_slot(slot, path, scope)
        except CacheError as error:  # The file that the caller named is at fault, not the engine.
            raise RequestError(str(error)) from error

    def restore(self, slot: int, path: Path, scope: str = "") -> tuple[int, int]:
        try:
            with self._supervisor.loaded() as loop:
                return loop.restore_slot(slot, path, scope)
        except CacheError as error:
            raise RequestError(str(error)) from error
