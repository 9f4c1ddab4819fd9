"""The recent output items of Responses, for clients that send an `item_reference` in place of one."""

import threading
from collections import OrderedDict

from outcrop.server.http.replies import Json, dump

MAX_KEPT_BYTES = 64 << 20
ITEM_OVERHEAD = 256  # Each item counts as so many bytes more, for its id and its place in the table.


class KeptItems:
    """Owns one scope's items, as JSON text in RAM. Any thread may call it.

    They never take more than `MAX_KEPT_BYTES`. The one that was least recently kept or referred to goes first.
    """

    def __init__(self) -> None:
        self._items = OrderedDict[str, str]()
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(self, item: Json) -> None:
        """The item's id must be a new one."""
        text = dump(item)
        with self._lock:
            self._items[item["id"]] = text
            self._bytes += len(text) + ITEM_OVERHEAD
            while self._bytes > MAX_KEPT_BYTES:
                _, oldest = self._items.popitem(last=False)
                self._bytes -= len(oldest) + ITEM_OVERHEAD

    def find(self, item_id: str) -> str | None:
        """The item as JSON text."""
        with self._lock:
            if item_id not in self._items:
                return None
            self._items.move_to_end(item_id)
            return self._items[item_id]
