import pytest
from support import chatting, scripted


@pytest.fixture
def load(monkeypatch, tmp_path):
    scripted.install(monkeypatch)
    opened = []

    def load(template, **options):
        (folder := tmp_path / str(len(opened))).mkdir(exist_ok=True)
        opened.append(chatting.load(folder, template, **options))
        return opened[-1]

    yield load
    for runtime in opened:
        runtime.close()
