import pytest
from support.emulator import Emulator
from support.tiered import planner


@pytest.fixture
def planned(gpu, monkeypatch):
    return planner(monkeypatch)


@pytest.fixture
def emulator(gpu):
    if gpu is not Emulator:
        pytest.skip("Only the emulator lets a test step in between two kernels.")


@pytest.fixture
def reorder(emulator, monkeypatch):
    """After reorder(how), the emulator runs how(launches) in place of each program that it prepares."""
    prepare = Emulator.prepare

    def reorder_by(how):
        monkeypatch.setattr(Emulator, "prepare", lambda self, programs: prepare(self, list(map(how, programs))))

    return reorder_by
