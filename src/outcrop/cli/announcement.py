"""How `run` and `chat` learn of a server that the same user runs on this machine: from a file, and not by a search.

A server holds a lock on its file while it lives. So no prompt goes to a program that has since taken its port.
"""

import json
import logging
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from outcrop import system
from outcrop.config import Config
from outcrop.files.gguf import shard_names
from outcrop.version import version

log = logging.getLogger("outcrop")
PATH_OPTIONS = ("chat_template_file", "mmproj", "mtp")


@dataclass(frozen=True)
class Announcement:
    url: str
    key: str
    version: str
    model: str | None  # This is the `stamp` of its model. None means that it offers all that are pulled.
    options: dict[str, Any]


def stamp(path: Path | str) -> str:
    """Tells a file from any other, and from its own later contents. A name that is no file stands for itself."""
    try:
        path = system.user_path(path)
        status = path.with_name(shard_names(path.name)[0]).stat()
    except (OSError, ValueError):
        return str(path)
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns}"


def comparable(config: Config) -> dict[str, Any]:
    """The options in a form that is equal in two processes if they mean the same, whatever their working folders."""
    options = asdict(config)
    options |= {name: stamp(options[name]) for name in PATH_OPTIONS if options[name]}
    options["lora"] = options["lora_scaled"] = [(stamp(path), scale) for path, scale in config.adapters]
    return dict(json.loads(json.dumps(options)))


def _folder() -> Path:
    return system.home() / "servers"


@contextmanager
def announcing(url: str, key: str, model: Path | None, config: Config) -> Iterator[None]:
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    announcement = Announcement(url, key, version(), stamp(model) if model else None, comparable(config))
    path = _folder() / f"{secrets.token_hex(8)}.json"
    lock_path = path.with_suffix(".lock")
    with ExitStack() as held:
        try:
            system.make_private_folder(path.parent)
            held.callback(_remove, lock_path)  # Windows deletes no lock that is still held.
            held.enter_context(FileLock(lock_path))
            held.callback(_remove, path)
            with system.writing_private(path) as file:
                file.write(json.dumps(asdict(announcement)).encode())
        except OSError as error:
            log.warning("Cannot write %s: %s. `outcrop run` and `chat` will not use this server.", path, error.strerror)
        yield


def _remove(path: Path) -> None:
    """A file that another process has open at this moment may stay, until `live_servers` finds it."""
    with suppress(OSError):
        path.unlink()


def live_servers() -> Iterator[Announcement]:
    """Those of this release. The files of servers that have died are removed."""
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, ValueError, TypeError):
            if _is_held(path):
                announcement = Announcement(**json.loads(path.read_bytes()))
                if announcement.version == version():
                    yield announcement


def _is_held(path: Path) -> bool:
    lock_path = path.with_suffix(".lock")
    try:
        with FileLock(lock_path, blocking=False):
            _remove(path)
    except Timeout:
        return True
    _remove(lock_path)
    return False
