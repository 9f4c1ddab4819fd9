import shutil

import pytest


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
