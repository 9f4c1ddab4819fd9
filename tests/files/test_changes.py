"""A model's files under other names and times, and changed while they are open."""

import mmap
import os
import shutil

import gguf
import numpy as np
import pytest

from outcrop import system
from outcrop.files.gguf import ModelChangedError, ModelFile, content_identity

RANDOM = np.random.default_rng(0)
TENSORS = {
    "norm": RANDOM.standard_normal(4096, np.float32),
    "matrix": RANDOM.standard_normal((256, 256), np.float32),
    "experts": RANDOM.standard_normal((8, 128, 256), np.float32),
}


def write(path, tensors=TENSORS, name="original", **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name(name)
    for tensor_name, values in tensors.items():
        writer.add_tensor(tensor_name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def identity(path):
    with ModelFile(path) as file:
        return content_identity(file)


def edited(name, where):
    values = TENSORS[name].copy()
    values[where] += 1
    return TENSORS | {name: values}


def test_the_identity_survives_copying_touching_renaming_and_splitting(tmp_path):
    original = write(tmp_path / "a.gguf")
    os.utime(copy := shutil.copyfile(original, tmp_path / "b.gguf"), (1, 1))
    reordered = write(tmp_path / "c.gguf", dict(reversed(TENSORS.items())), name="another name")
    write(tmp_path / "set.gguf", split_max_tensors=1)
    for other in (copy, reordered, tmp_path / "set-00002-of-00003.gguf"):
        assert identity(other) == identity(original)


def test_the_identity_tells_other_weights_apart(tmp_path):
    variants = [TENSORS, edited("norm", 1234), edited("matrix", np.s_[:, 200]), edited("matrix", -1)]
    variants += [edited("experts", expert) for expert in range(8)]
    variants.append(TENSORS | {"matrix": TENSORS["matrix"].reshape(128, 512)})
    assert len({identity(write(tmp_path / "a.gguf", tensors)) for tensors in variants}) == len(variants)


def test_the_identity_is_the_one_that_slot_files_hold(tmp_path):
    tensors = {"small": np.arange(100, dtype=np.float32), "large": np.arange(100_000, dtype=np.float32)}
    assert identity(write(tmp_path / "a.gguf", tensors)) == "29b36fc80e55d022ad07815947007f0a"


def test_the_identity_of_a_huge_file_takes_few_bytes(tmp_path, monkeypatch):
    writer = gguf.GGUFWriter(path := tmp_path / "a.gguf", "llama")
    for number in range(100):
        writer.add_tensor_info(f"t{number}", (1 << 14, 1 << 14), np.dtype(np.float32), 1 << 30)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        system.extend_sparsely(file, 101 << 30)
    sizes = []
    read_into = system.File.read_into
    monkeypatch.setattr(system.File, "read_into", lambda *args: sizes.append(args[2].nbytes) or read_into(*args))
    identity(path)
    assert sum(sizes) == 100 << 16


def write_one_byte(path):
    with path.open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"?")


def write_and_restore_the_time(path):
    before = path.stat()
    write_one_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_through_a_map(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[-5000] ^= 1


def copy_over(path):
    shutil.copyfile(write(path.with_name("new"), edited("matrix", 7)), path)


def replace_by_renaming(path):
    write(path.with_name("new"), edited("norm", 0)).replace(path)


@pytest.fixture(params=["set-00001-of-00003.gguf", "set-00003-of-00003.gguf", "head.gguf"])
def in_use(request, tmp_path):
    """An open model of three shards and an adopted file, and the path of one of them."""
    write(tmp_path / "set.gguf", split_max_tensors=1)
    write(tmp_path / "head.gguf", {"head": TENSORS["norm"]})
    for path in tmp_path.iterdir():
        os.utime(path, (1, 1))
    with ModelFile(tmp_path / "set-00001-of-00003.gguf") as file:
        with ModelFile(tmp_path / "head.gguf") as head:
            file.adopt(head, list(head.tensors.values()))
        file.check_unchanged()
        yield file, tmp_path / request.param


@pytest.mark.parametrize(
    "change",
    [write_one_byte, write_and_restore_the_time, write_through_a_map, copy_over, lambda path: os.truncate(path, 100)],
)
def test_any_write_to_an_open_model_is_noticed(in_use, change):
    file, path = in_use
    change(path)
    for _ in range(2):
        with pytest.raises(ModelChangedError, match=f"{path.name} was overwritten or cut short.* Restart"):
            file.check_unchanged()
        path.touch()


def test_what_changes_no_bytes_of_an_open_model_is_harmless(in_use):
    file, path = in_use
    before = content_identity(file)
    for change in (os.utime, lambda path: path.chmod(0o400), replace_by_renaming, copy_over, os.unlink):
        change(path)
        file.check_unchanged()
    assert content_identity(file) == before


def test_a_write_before_the_first_check_is_noticed(tmp_path):
    os.utime(path := write(tmp_path / "a.gguf"), (1, 1))
    with ModelFile(path) as file:
        write_one_byte(path)
        with pytest.raises(ModelChangedError):
            file.check_unchanged()
