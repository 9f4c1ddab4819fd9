import numpy as np

from outcrop.cache.disk import Store
from outcrop.cache.index import PrefixIndex
from outcrop.cache.misses import Losses
from outcrop.cache.snapshot import Shape, Snapshot
from outcrop.cli import main


def test_list_and_clear(tmp_path, capsys, monkeypatch):
    def output(*args):
        assert main(["cache", *args]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    folder = tmp_path / "my caché"
    assert output("clear", "--cache-dir", str(folder)) == [f"Cleared 0 conversations, 0.0 MiB, in {folder}"]
    assert not folder.exists()
    index = PrefixIndex()
    store = Store(folder, Shape("ab", "[b]m\x1b.gguf", 1 << 20, 0), 1 << 30, index, Losses(index))
    for last in (1, 2):
        snapshot = Snapshot(np.array([0] * 64 + [last] * last, np.int32), (b"shared", bytes([last])), {})
        store.save(snapshot, dict.fromkeys(snapshot.pages, np.zeros(1 << 20, np.uint8)), lambda: None)
    store.close()

    monkeypatch.setenv("OUTCROP_CACHE_DIR", str(folder))
    total = f"2 conversations, 3.0 MiB, in {folder}"
    assert output("list") == [*(f"{n} tokens 2.0 MiB [b]m\ufffd.gguf" for n in (66, 65)), total]
    assert output("clear") == [f"Cleared {total}"]
    assert [path.name for path in folder.glob("v1/*-*")] == []
