"""A timeline in the Trace Event format, which Perfetto opens even if the process was killed."""

import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from outcrop.errors import OutcropError

TRACKS = ("steps", "PCIe", "disk")


class Trace:
    def __init__(self, path: Path | None) -> None:
        self._lock = threading.Lock()
        try:
            self._file: TextIO | None = path.open("w", buffering=1) if path else None
        except OSError as error:
            raise OutcropError(f"Cannot write the trace to {path}: {error.strerror}. Give another --trace.") from error
        self._write('[{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "outcrop"}}')
        for number, track in enumerate(TRACKS, 1):
            self._event(ph="M", tid=number, name="thread_name", args={"name": track})

    @contextmanager
    def span(self, track: str, name: str, **details: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(track, name, start, **details)

    def add(self, track: str, name: str, start: float, **details: int) -> None:
        """Something that began at `start`, on the clock of `time.perf_counter`, and ends now."""
        if self._file:
            times = {"ts": 1e6 * start, "dur": 1e6 * (time.perf_counter() - start)}
            self._event(ph="X", tid=TRACKS.index(track) + 1, name=name, args=details, **times)

    def _event(self, **fields: object) -> None:
        self._write(",\n" + json.dumps({"pid": 1, **fields}))

    def _write(self, text: str) -> None:
        with self._lock:
            try:
                if self._file:
                    self._file.write(text)
            except OSError as error:
                logging.getLogger("outcrop").warning("The trace stops here: %s.", error.strerror)
                self._shut()

    def _shut(self) -> None:
        file, self._file = self._file, None
        with suppress(OSError):
            if file:
                file.close()

    def close(self) -> None:
        self._write("]\n")
        self._shut()
