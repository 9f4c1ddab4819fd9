"""A timeline in the Trace Event format, which Perfetto opens even if the process was killed."""

import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from outcrop.errors import OutcropError

log = logging.getLogger("outcrop")
TRACKS = ("steps", "PCIe", "disk")
PROCESS = {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "outcrop"}}


class Trace:
    """Owns the trace's file. Without a path, or once a write has failed, it does nothing. Any thread may call it."""

    def __init__(self, path: Path | None) -> None:
        self._lock = threading.Lock()
        self._file: TextIO | None = None
        self._tracks: dict[str, int] = {}
        if not path:
            return
        try:
            self._file = path.open("w", buffering=1)
        except OSError as error:
            raise OutcropError(f"Cannot write the trace to {path}: {error.strerror}. Give another --trace.") from error
        self._write("[" + json.dumps(PROCESS))
        for track in TRACKS:
            self.open_track(track)

    def open_track(self, track: str) -> str:
        """Returns its name. Each track is shown as a thread. One thread opens them all, before they are used."""
        thread = self._tracks.setdefault(track, len(self._tracks) + 1)
        self._write_event(ph="M", tid=thread, name="thread_name", args={"name": track})
        return track

    @contextmanager
    def span(self, track: str, name: str, **details: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(track, name, start, **details)

    def add(self, track: str, name: str, start: float, **details: int) -> None:
        """Records something that began at `start`, on the clock of `time.perf_counter`, and ends now."""
        if self._file:
            seconds = time.perf_counter() - start
            thread = self._tracks[track]
            self._write_event(ph="X", tid=thread, name=name, args=details, ts=1e6 * start, dur=1e6 * seconds)

    def _write_event(self, **fields: object) -> None:
        self._write(",\n" + json.dumps({"pid": 1, **fields}))

    def _write(self, text: str) -> None:
        with self._lock:
            if not self._file:
                return
            try:
                self._file.write(text)
            except OSError as error:
                log.warning("The trace stops here: %s.", error.strerror)
                self._close_file()

    def _close_file(self) -> None:
        file = self._file
        self._file = None
        try:
            if file:
                file.close()
        except OSError as error:  # Closing tries once more to write what has just failed.
            log.debug("The trace's last lines are lost: %s.", error.strerror)

    def close(self) -> None:
        self._write("]\n")
        with self._lock:
            self._close_file()
