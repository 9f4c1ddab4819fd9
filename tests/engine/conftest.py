import pytest
from support.tiered import planner


@pytest.fixture
def planned(gpu, monkeypatch):
    return planner(monkeypatch)
