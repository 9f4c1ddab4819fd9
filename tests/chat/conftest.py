import pytest
from support import chatting


@pytest.fixture
def load(tmp_path):
    opened = []

    def load(template, **options):
        (folder := tmp_path / str(len(opened))).mkdir(exist_ok=True)
        opened.append(chatting.load(folder, template, **options))
        return opened[-1]

    yield load
    for runtime in opened:
        runtime.close()
