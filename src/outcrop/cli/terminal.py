"""What the commands print. Text from users, files and models is shown, never interpreted."""

import io
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from outcrop.errors import OutcropError

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These are all but tab and newline.


def set_encodings() -> None:
    """A pipe or a file gets UTF-8 in every locale. So does a terminal whose locale is unset, and so claims ASCII.

    Line endings stay as they are written, on Windows too, so that a pipe gets an answer exactly.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            keeps_locale = stream.isatty() and stream.encoding != "ascii"
            stream.reconfigure(encoding=stream.encoding if keeps_locale else "utf-8", errors="replace")
            if not stream.isatty():
                stream.reconfigure(newline="\n")


def plain(text: str) -> str:
    """Without the characters that would drive a terminal."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def say(message: str, end: str = "\n") -> None:
    print(plain(message), end=end, file=sys.stderr, flush=True)


def write(text: str) -> None:
    """Part of an answer. A pipe or a file gets it exactly."""
    print(plain(text) if sys.stdout.isatty() else text, end="", flush=True)


class Log(logging.Handler):
    """Looks up stderr each time, because a progress bar replaces it in order to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A closed pipe or a full disk must not stop the thread that logs.
            say(_Lines().format(record))


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return plain(level + super().format(record))


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Appends the log to a file too. If the file is moved away, as logrotate does, a new one is begun."""
    from logging.handlers import WatchedFileHandler

    class LogFile(WatchedFileHandler):
        def emit(self, record: logging.LogRecord) -> None:
            with suppress(OSError):
                super().emit(record)

    try:
        handler = LogFile(path, encoding="utf-8", errors="replace")
    except OSError as error:
        raise OutcropError(f"Cannot write {path}: {error.strerror}. Choose another --log-file.") from None
    handler.setFormatter(_Lines())
    logging.getLogger().addHandler(handler)
    try:
        yield
    except OutcropError as error:
        handler.handle(logging.makeLogRecord({"msg": f"error: {error}", "levelno": logging.INFO}))
        raise
    finally:
        logging.getLogger().removeHandler(handler)
        with suppress(OSError):
            handler.close()


@contextmanager
def bars(*, in_bytes: bool) -> Iterator[Callable[[str, int, int], None]]:
    """A `progress(label, done, total)` that draws one bar per label, and erases them at the end.

    Where stderr is no terminal, it names each label once.
    """
    from rich import progress as rich  # This is late to keep --help quick.
    from rich.console import Console

    amounts = (rich.DownloadColumn(), rich.TransferSpeedColumn()) if in_bytes else (rich.MofNCompleteColumn(),)
    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        *amounts,
        rich.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    display = rich.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    tasks: dict[str, rich.TaskID] = {}

    def progress(label: str, done: int, total: int) -> None:
        if label not in tasks:
            tasks[label] = display.add_task(plain(label), total=total, completed=done)
            if console.is_terminal:
                display.start()
            else:
                say(f"{label}...")
        display.update(tasks[label], completed=done, total=total)

    try:
        yield progress
    finally:
        if display.live.is_started:
            display.stop()
