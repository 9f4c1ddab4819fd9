import shutil
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from support.hub import Hub

from outcrop.files.hub import failures


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A tiny checkpoint by name, saved once. Do not change it."""
    from support import tiny

    root = tmp_path_factory.mktemp("checkpoints")

    def saved(name):
        if not (root / name).exists():
            tiny.save(name, root / name)
        return root / name

    return saved


@pytest.fixture
def checkpoint(original, tmp_path):
    """A copy of a tiny checkpoint, for a test to change."""
    return lambda name: shutil.copytree(original(name), tmp_path / f"mon modèle {name}")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTCROP_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def hub(tmp_path, monkeypatch, home):
    """The client's clock stands still, and `hub.slept` has the pauses that it would have made."""
    with Hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(failures, "time", SimpleNamespace(sleep=server.slept.append, time=lambda: 0))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
