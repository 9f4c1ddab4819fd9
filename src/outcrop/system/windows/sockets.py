"""The server's event loop. Python's own stops listening for good if a client leaves before it has been accepted."""

import asyncio
import socket
from asyncio.windows_events import IocpProactor
from typing import Any

EVENT_LOOP = "outcrop.system.windows.sockets:EventLoop"
CLIENT_HAS_LEFT = (64, 1236, 10053, 10054)  # These are Windows' errors for a connection that was reset or aborted.


class _Proactor(IocpProactor):
    def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
        return asyncio.ensure_future(self._accept_one_that_stays(listener))

    async def _accept_one_that_stays(self, listener: socket.socket) -> Any:
        while True:
            try:
                return await super().accept(listener)
            except OSError as error:
                if error.winerror not in CLIENT_HAS_LEFT:
                    raise


class EventLoop(asyncio.ProactorEventLoop):
    def __init__(self) -> None:
        super().__init__(_Proactor())

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        """Python would log a traceback for each client that resets its connection."""
        if getattr(context.get("exception"), "winerror", None) not in CLIENT_HAS_LEFT:
            super().default_exception_handler(context)
