"""Runs the Markdown libraries in a process of their own.

In the server's process they would hold the GIL, which the engine needs every few milliseconds. And a lexer's regular
expression that backtracks can be stopped only by ending its process.
"""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

MAX_SECONDS = 10
IDLE_SECONDS = 60


class Worker:
    """Owns at most one child process, which starts when there is a text and ends when it has been idle for a while.

    Only the event loop may call `render`. Texts take turns on one thread, which alone talks to the child. The child
    also ends when its input closes, so it does not outlive the server.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "outcrop-markdown")
        self._child: subprocess.Popen[bytes] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    async def render(self, text: str) -> bytes | None:
        """The JSON of the text's blocks, or None if the child failed or took too long."""
        loop = asyncio.get_running_loop()
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = loop.call_later(IDLE_SECONDS, self._thread.submit, self._stop_child)
        return await loop.run_in_executor(self._thread, self._render, text)

    def _render(self, text: str) -> bytes | None:
        try:
            reply = self._ask_child(json.dumps(text).encode())
        except OSError:
            reply = b""
        if reply.endswith(b"\n"):
            return reply
        self._stop_child()
        return None

    def _ask_child(self, line: bytes) -> bytes:
        if self._child is None:
            command = [sys.executable, "-P", "-m", "outcrop.server.markdown"]  # -P keeps the current folder out.
            pipe = subprocess.PIPE
            # Ctrl-C reaches the child too, which would print a traceback.
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        child = self._child
        assert child.stdin and child.stdout
        deadline = threading.Timer(MAX_SECONDS, child.kill)
        deadline.start()
        try:
            child.stdin.write(line + b"\n")
            child.stdin.flush()
            return child.stdout.readline()
        finally:
            deadline.cancel()

    def _stop_child(self) -> None:
        if self._child:
            with suppress(OSError), self._child as child:  # Leaving closes its pipes, and waits for it.
                child.kill()
            self._child = None
