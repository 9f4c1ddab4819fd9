import logging
import shutil
from dataclasses import replace
from functools import partial

import pytest
from support.emulator import Emulator
from support.pascal import open_pascal

from outcrop import system
from outcrop.config import Config
from outcrop.runner.devices import Gpu, close_gpus, open_gpus

# Parallel runs hand out whole files in order. With these first, no process is left working alone at the end.
SLOW_FILES = (
    "test_real_models.py",
    "test_clients.py",
    "test_state_machine.py",
    "test_tiers.py",
    "test_compile.py",
    "test_wine.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OUTCROP_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def no_stored_conversations(private_home):
    shutil.rmtree(system.home() / "conversations", ignore_errors=True)


@pytest.fixture(autouse=True)
def log_levels():
    """The command sets them for its whole process."""
    yield
    for name in ("outcrop", "outcrop.requests"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def make_gpu():
    """The real card where there is one, and the emulator elsewhere."""
    gpus = open_gpus(Config())
    yield type(gpus[0].device) if gpus else Emulator
    close_gpus(gpus)


@pytest.fixture
def gpu(make_gpu, monkeypatch, tmp_path):
    """Makes `device="cuda"` open what `make_gpu` makes, with no expert profile from other tests.

    `cuda:0,0` opens two: two emulators that refuse each other's pointers, or the real card twice.
    """

    def open_made(config):
        make = partial(open_pascal, make_gpu) if config.gpu_kernels == "pascal" else make_gpu
        return [Gpu(card, make()) for card in config.cards or (0,)] if config.device.startswith("cuda") else []

    monkeypatch.setattr("outcrop.runner.load.open_gpus", open_made)
    monkeypatch.setattr("outcrop.experts.profile._path", lambda file: tmp_path / "profile")
    return make_gpu


@pytest.fixture
def watched_gpu(gpu, monkeypatch):
    """Like `gpu`, but as if it drove a display. The emulator also gives pinned RAM two addresses, as Windows does."""
    open_plainly = gpu.__init__

    def open_watched(self, *args, **options):
        if gpu is Emulator:
            options["like_windows"] = True
        open_plainly(self, *args, **options)
        self.backend = replace(self.backend, capabilities=replace(self.capabilities, has_watchdog=True))

    monkeypatch.setattr(gpu, "__init__", open_watched)
    return gpu
