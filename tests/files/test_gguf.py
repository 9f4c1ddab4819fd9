import os
import random
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from outcrop.errors import ModelError
from outcrop.files.gguf import QUANTS, ModelFile

RANDOM = np.random.default_rng(0)
TENSORS = {
    "first": RANDOM.standard_normal((3, 5), np.float32),
    "other": RANDOM.standard_normal((2, 3, 8), np.float32).astype(np.float16),
    "third": RANDOM.integers(0, 256, (4, 68), np.uint8),  # Q8_0
}
WORDS = ["", "naïve", "日本語", "\0", "x" * 300]


def write(path, words=WORDS, alignment=None, **options):
    """Written by the gguf package, so that our writer and reader cannot share a mistake."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_array("words", words)
    writer.add_array("small", [3, -1, 4])
    writer.add_uint64("large", 1 << 60)
    writer.add_float32("ratio", 0.25)
    writer.add_bool("truth", True)
    for name, values in TENSORS.items():
        writer.add_tensor(name, values, raw_dtype=gguf.GGMLQuantizationType.Q8_0 if name == "third" else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "mon modèle.gguf")


@pytest.fixture
def shards(tmp_path):
    write(tmp_path / "set.gguf", split_max_tensors=1, small_first_shard=True)
    return sorted(tmp_path.glob("set-*"))


def contents(file):
    found = {name: np.empty(tensor.nbytes, np.uint8) for name, tensor in file.tensors.items()}
    for name, out in found.items():
        file.read_into(file.tensors[name], 0, out)
    return {name: out.tobytes() for name, out in found.items()}


def refusal(path):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with pytest.raises(ModelError) as caught:
        ModelFile(path)
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208
    assert str(path.parent) in str(caught.value)
    return str(caught.value)


EXPECTED = {name: values.tobytes() for name, values in TENSORS.items()}


@pytest.mark.parametrize("alignment", [None, 256])
def test_reads_what_the_gguf_package_wrote(tmp_path, alignment):
    with ModelFile(write(tmp_path / "a.gguf", alignment=alignment)) as file:
        assert file.architecture == "llama"
        assert [file.metadata[key] for key in ("words", "large", "ratio", "truth")] == [WORDS, 1 << 60, 0.25, True]
        assert file.metadata["small"].tolist() == [3, -1, 4]
        found = [(tensor.quant.name, tensor.shape) for tensor in file.tensors.values()]
        assert found == [("F32", (3, 5)), ("F16", (2, 3, 8)), ("Q8_0", (4, 64))]
        assert contents(file) == EXPECTED
        third = file.tensors["third"]
        assert file.shard(third).read(third.offset, third.nbytes) == EXPECTED["third"]


def test_a_vocabulary_longer_than_one_read(tmp_path):
    words = [f"é{number}" * (number % 40) for number in range(30_000)]
    assert ModelFile(write(tmp_path / "a.gguf", words)).metadata["words"] == words


def test_block_sizes_agree_with_the_gguf_package():
    for quant in QUANTS.values():
        if quant.name != "Q2_0":  # which it lacks
            kind = gguf.GGMLQuantizationType[quant.name]
            assert (quant.id, quant.block, quant.size) == (kind, *gguf.GGML_QUANT_SIZES[kind])


def test_threads_read_parts_of_a_tensor(path):
    file = ModelFile(path)
    out = np.empty((4, 68), np.uint8)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: file.read_into(file.tensors["third"], 68 * row, out[row]), range(4)))
    assert np.array_equal(out, TENSORS["third"])
    with pytest.raises(ValueError, match="outside third"):
        file.read_into(file.tensors["third"], 1, out)


def test_a_file_cut_after_it_was_opened(path):
    file = ModelFile(path)
    os.truncate(path, file.tensors["third"].offset + 10)
    with pytest.raises(ModelError, match="incomplete"):
        contents(file)


def test_a_file_cut_anywhere(path):
    last = ModelFile(path).tensors["third"]
    end = last.offset + last.nbytes
    os.truncate(path, end - 1)
    assert f"needs at least {end:,}" in refusal(path)
    for size in range(end - 1, 0, -1):
        os.truncate(path, size)
        assert f"is incomplete: it has {size:,} bytes" in refusal(path)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"PK\3\4" + bytes(99), "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "names no architecture"),
    ],
)
def test_something_else_under_the_name(path, data, words):
    path.write_bytes(data)
    assert words in refusal(path)


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    (tmp_path / "folder.gguf").mkdir()
    for name in ("pipe.gguf", "folder.gguf", "absent.gguf"):
        assert "is not a file" in refusal(tmp_path / name)


@pytest.mark.parametrize(
    ("after", "skip", "data", "words"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 40), "1,099,511,627,776 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 1 << 40), "1,099,511,627,776 keys"),
        (b"GGUF", 20, struct.pack("<Q", 1 << 63), "more than 256 MiB"),
        (b"words", 0, struct.pack("<I", 77), "unknown value type 77"),
        (b"words", 4, struct.pack("<I", 9), "nested arrays"),
        (b"words", 8, struct.pack("<Q", 1 << 33), "8,589,934,592 items"),
        (b"small", -5, b"words", "'words' appears twice"),
        (b"other", -5, b"first", "'first' appears twice"),
        (b"third", 0, struct.pack("<I", 5), "5 dimensions"),
        (b"third", 4, struct.pack("<Q", 48), "whole Q8_0 blocks"),
        (b"third", 12, struct.pack("<Q", 0), "whole Q8_0 blocks"),
        (b"third", 12, struct.pack("<Q", 1 << 62), "incomplete"),
        (b"third", 20, struct.pack("<I", 34), "'third' has type TQ1_0, which Outcrop cannot read. Choose"),
        (b"third", 20, struct.pack("<I", 200), "'third' has type 200, which Outcrop cannot read. Choose"),
        (b"third", 24, struct.pack("<Q", 32), "overlaps"),
        (b"third", 24, struct.pack("<Q", 161), "misaligned"),
    ],
)
def test_a_damaged_field(path, after, skip, data, words):
    raw = path.read_bytes()
    at = raw.index(after) + len(after) + skip
    path.write_bytes(raw[:at] + data + raw[at + len(data) :])
    assert words in refusal(path)


def test_any_shard_opens_the_set(shards):
    assert len(shards) == 4
    for shard in shards:
        file = ModelFile(shard)
        assert (file.path, file.metadata["words"], contents(file)) == (shards[0], WORDS, EXPECTED)


def test_shards_are_neighbours_by_their_links(shards):
    (blobs := shards[0].parent / "blobs").mkdir()
    for number, shard in enumerate(shards):
        shard.symlink_to(shard.rename(blobs / str(number)))
    assert contents(ModelFile(shards[2])) == EXPECTED


def test_missing_shards_are_listed(shards):
    shards[0].unlink()
    shards[3].unlink()
    assert f"lacks {shards[0].name}, {shards[3].name}." in refusal(shards[1])


@pytest.mark.parametrize("first", [0, 1])  # shard 0 has no tensors
def test_joined_shards(shards, path, first):
    path.write_bytes(b"".join(shard.read_bytes() for shard in shards[first:]))
    assert "joined end to end" in refusal(path)


def test_renamed_shards(shards, path):
    shutil.copy(shards[0], path)
    assert "-00001-of-00004.gguf" in refusal(path)
    shutil.copy(shards[1], shards[2])
    assert "shard 2 of 4, unlike its name" in refusal(shards[0])


@pytest.mark.parametrize("which", [0, 2])
def test_mutations_raise_only_model_errors(shards, which):
    rng = random.Random(which)
    original = shards[which].read_bytes()
    opened = 0
    extremes = [struct.pack("<Q", number) for number in (0, 1, 6, 8, 9, 1 << 20, (1 << 32) - 1, (1 << 64) - 1)]
    for _ in range(1500):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            patch = rng.choice([rng.randbytes(1), rng.choice(extremes)[: rng.choice([1, 4, 8])]])
            at = rng.randrange(len(data))
            data[at : at + rng.choice([len(patch)] * 8 + [0, 20])] = patch
        shards[which].write_bytes(data)
        try:
            file = ModelFile(shards[0])
        except ModelError as error:
            assert "set-0000" in str(error) and "\n" not in str(error)
        else:
            assert len(contents(file)) == 3  # whatever opens can be read to its end
            opened += 1
    assert 0 < opened < 1500
