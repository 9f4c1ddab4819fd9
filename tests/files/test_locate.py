import json
import os
import signal
import subprocess
import sys

import pytest

from outcrop.convert import converter
from outcrop.errors import ModelError
from outcrop.files.gguf import ModelFile
from outcrop.opening import locate

pytestmark = pytest.mark.usefixtures("home")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


def converts(folder):
    reports = []
    path = locate(folder, lambda *report: reports.append(report))
    assert ModelFile(path).tensors["token_embd.weight"].quant.name == "Q8_0"
    assert not reports or reports[-1] == (f"Converting {folder.name}", path.stat().st_size, path.stat().st_size)
    return bool(reports)


def child(folder, on_progress):
    code = f"import os, sys; from outcrop.opening import locate; print(locate(sys.argv[1], lambda *_: {on_progress}))"
    return subprocess.Popen([sys.executable, "-c", code, folder], stdout=subprocess.PIPE, text=True)


def test_a_file_is_itself(tmp_path, monkeypatch):
    touch(tmp_path, "a b.gguf")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate(tmp_path / "a b.gguf") == locate("~/a b.gguf") == tmp_path / "a b.gguf"


@pytest.mark.parametrize("within", ["", "IQ3_S/"])
def test_a_folder_with_one_model(tmp_path, within):
    shards = [f"{within}m-0000{number}-of-00003.gguf" for number in (2, 3)]
    touch(tmp_path, *shards, "mmproj-F16.gguf", "MTP/m-Q8_0.gguf", "._m.gguf", "m-imatrix.gguf")
    touch(tmp_path, "dflash-m.gguf", "eagle3-m.gguf", "DSpark-m.gguf", "ple-m.gguf")
    assert locate(tmp_path) == tmp_path / shards[0]


def test_a_folder_with_none_or_several(tmp_path):
    with pytest.raises(ModelError, match="holds no GGUF model"):
        locate(tmp_path)
    touch(tmp_path, "a-Q4_K_M.gguf", "b-Q8_0.gguf")
    with pytest.raises(ModelError, match=r"Name one of its files: a-Q4_K_M\.gguf, b-Q8_0\.gguf"):
        locate(tmp_path)


@pytest.mark.parametrize("name", ["", "llama", "models/a.gguf", "./a/b", "a/b/c", "~nobody-here/a", "x" * 999, "a\0"])
def test_what_cannot_be_a_repository(name):
    with pytest.raises(ModelError, match=r"owner/repo|Check the path"):
        locate(name)


def test_a_conversion_is_kept_until_it_is_stale(checkpoint, home, monkeypatch):
    folder = checkpoint("llama")
    assert converts(folder) and not converts(folder)
    assert locate(folder / "model.safetensors") == locate(folder)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 7}))
    assert converts(folder) and ModelFile(locate(folder)).metadata["general.sampling.top_k"] == 7
    os.utime(folder / "model.safetensors", (1, 1))
    assert converts(folder)
    os.truncate(locate(folder), 5000)
    assert converts(folder)
    monkeypatch.setattr(converter, "VERSION", converter.VERSION + 1)
    assert converts(folder) and not converts(folder)
    assert len(list(home.rglob("*.gguf*"))) == 1


def test_a_killed_conversion_leaves_nothing_in_the_way(original, home):
    with child(original("llama"), "os.kill(os.getpid(), 9)") as process:
        assert process.wait() == -signal.SIGKILL
    assert [path.suffix for path in home.rglob("*.gguf*")] == [".partial"]
    assert converts(original("llama"))
    assert [path.suffix for path in home.rglob("*.gguf*")] == [".gguf"]


def test_two_processes_convert_once(original):
    processes = [child(original("mixtral"), "print('working')") for _ in range(2)]
    outputs = [process.communicate()[0].splitlines() for process in processes]
    assert sorted("working" in lines for lines in outputs) == [False, True]
    assert outputs[0][-1] == outputs[1][-1] == str(locate(original("mixtral")))


def test_a_cache_that_cannot_be_written(original, home):
    home.touch()
    with pytest.raises(ModelError, match="Point OUTCROP_HOME"):
        locate(original("llama"))
