import errno
import hashlib
import logging
import os
import random
import shutil
import struct
import threading
import time
import zlib
from dataclasses import replace

import numpy as np
import pytest
from support.privacy import is_private
from support.scripted import PATIENCE

from outcrop import system
from outcrop.cache.disk import Folder, Store, open_file, record, store, write_file, writer
from outcrop.cache.identity import Namespace
from outcrop.cache.index import PrefixIndex, Tier
from outcrop.cache.misses import Losses
from outcrop.cache.policy import MAX_EARLIER_ON_DISK
from outcrop.cache.snapshot import CacheError, Shape, Snapshot

SHAPE = Shape("ab" * 16, "tiny é.gguf", 5000, 20000)
PAGE, STATE, MANIFEST = 12288, 24576, 8192  # as stored


SETTINGS = {"weights": "12", "--kv": "fp16"}


class IndexedStore(Store):
    def __init__(self, folder, shape, limit):
        self.index = PrefixIndex()
        super().__init__(folder, shape, limit, self.index, Losses(self.index))

    def snapshots(self):
        """Those that a request would find, among the conversations that these tests make."""
        self.refresh()
        prompts = [*(conversation(seed, 4096)[0].tokens for seed in range(1, 5)), np.array([7, 256], np.int32)]
        found = [self.index.prefixes(Tier.DISK, Snapshot(prompt, (), {}, 0, Namespace())) for prompt in prompts]
        return [snapshot for snapshots in found for snapshot in snapshots]


def key_of(kind, tokens):
    return hashlib.sha256(kind + tokens.tobytes()).digest()[:16]


def conversation(seed, length, places=None, root=0, shape=SHAPE):
    """Conversations with one seed are prefixes of each other, and a blob's bytes follow from its key."""
    tokens = np.random.default_rng(seed).integers(0, 999, 4096, np.int32)[:length]
    pages = tuple(key_of(b"page", tokens[: start + 64]) for start in range(0, length, 64))
    states = {place: key_of(b"state", tokens[:place]) for place in ([length] if places is None else places)}
    snapshot = Snapshot(tokens, pages, states, root)
    return snapshot, contents(snapshot, shape)


def contents(snapshot, shape=SHAPE):
    sizes = dict.fromkeys(snapshot.pages, shape.page_bytes) | dict.fromkeys(
        snapshot.checkpoints.values(), shape.state_bytes
    )
    return {key: np.random.default_rng(list(key)).integers(0, 256, size, np.uint8) for key, size in sizes.items()}


def reads_back(read, snapshot, shape=SHAPE, allocate=lambda size: np.zeros(size, np.uint8)):
    wanted = contents(snapshot, shape)
    read(into := {key: allocate(data.size) for key, data in wanted.items()})
    return all(np.array_equal(into[key], wanted[key]) for key in wanted)


def sound(disk, snapshot, **options):
    return reads_back(disk.read, snapshot, **options)


def put(disk, *conversations):
    done = []
    for snapshot, blobs in conversations:
        disk.save(snapshot, blobs, lambda: done.append(1))
    disk.hurry(PATIENCE)
    assert len(done) == len(conversations)


def lengths(disk):
    return sorted(len(snapshot.tokens) for snapshot in disk.snapshots())


def files(folder):
    return {path: path.stat() for path in sorted(folder.glob("v1/*-*"))}


def used(folder):
    return sum(status.st_size for status in files(folder).values())


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my caché"


@pytest.fixture
def start(folder):
    opened = []
    yield lambda limit=1 << 30, shape=SHAPE: opened.append(IndexedStore(folder, shape, limit)) or opened[-1]
    for each in opened:
        each.close()


def test_an_idle_conversation_is_written_unasked_and_outlives_the_store(start, folder, monkeypatch):
    monkeypatch.setattr(store, "IDLE_SECONDS", 0.01)
    snapshot, blobs = conversation(1, 300, [100, 200, 299], root=100)
    start().save(snapshot, blobs, (done := threading.Event()).set)
    assert done.wait(30)
    (found,) = (again := start()).snapshots()
    assert (found.tokens.tolist(), found.pages, found.root) == (snapshot.tokens.tolist(), snapshot.pages, 100)
    assert list(found.checkpoints) == [100, 299]
    assert sound(again, found)
    assert all(is_private(path) for path in (folder, folder / "v1", *files(folder)))


def test_the_delay_counts_from_the_end_of_the_request(start, monkeypatch):
    monkeypatch.setattr(store, "IDLE_SECONDS", 999)
    done = threading.Event()
    start().save(*conversation(1, 100), done.set, since=time.monotonic() - 999)
    assert done.wait(30)


def test_blobs_of_many_pieces_are_read_into_aligned_memory(start):
    shape = replace(SHAPE, state_bytes=2 * record.PIECE + 5000)
    put(disk := start(shape=shape), conversation(1, 70, shape=shape))
    assert sound(disk, disk.snapshots()[0], shape=shape, allocate=system.allocate)


def test_a_turn_writes_only_what_is_new_and_replaces_the_last(start, folder):
    put(disk := start(), conversation(1, 200, [64, 200], root=64))
    before = files(folder)
    put(disk, conversation(1, 260, [64, 200, 230, 260], root=64))
    written = [status for path, status in files(folder).items() if before.get(path) != status]
    assert sum(status.st_size for status in written) == 2 * PAGE + STATE + MANIFEST
    for length in range(300, 700, 40):
        put(disk, conversation(1, length, [64, length], root=64))
    (found,) = disk.snapshots()
    assert len(found.checkpoints) == 2 + MAX_EARLIER_ON_DISK and {64, 660} < found.checkpoints.keys()
    assert used(folder) == 11 * PAGE + len(found.checkpoints) * STATE + MANIFEST
    assert sound(disk, found)


def test_pending_turns_are_written_once_and_close_flushes(start, folder, monkeypatch):
    monkeypatch.setattr(store, "IDLE_SECONDS", 999)
    disk, done = start(), []
    for length in (100, 150, 200):
        disk.save(*conversation(1, length), lambda length=length: done.append(length))
    assert done == [100, 150]
    disk.close()
    disk.save(*conversation(1, 250), lambda: done.append(250))
    assert done == [100, 150, 200, 250]
    assert used(folder) == 4 * PAGE + STATE + MANIFEST


def test_the_limit_evicts_what_was_used_longest_ago(start, folder, caplog):
    disk = start(limit := 2 * (2 * PAGE + STATE + MANIFEST))
    put(disk, first := conversation(1, 101), conversation(2, 102))
    disk.touch(first[0])
    put(disk, conversation(3, 103), conversation(4, 4000))
    assert lengths(disk) == [101, 103]
    assert used(folder) == limit
    assert "--cache-spill-mib" in caplog.text


def test_erasing_deletes_what_is_stored_or_pending(start, folder):
    put(disk := start(), conversation(1, 101), conversation(2, 102))
    disk.save(*conversation(3, 103), lambda: None)
    disk.erase(lambda snapshot: len(snapshot.tokens) > 101)
    assert (lengths(disk), used(folder)) == ([101], 2 * PAGE + STATE + MANIFEST)


def test_the_hourly_cap_and_free_space_are_kept(start, monkeypatch, caplog):
    monkeypatch.setattr(writer, "MAX_BYTES_PER_HOUR", 100_000)
    put(disk := start(), conversation(1, 101), conversation(2, 102), conversation(3, 103))
    assert lengths(disk) == [101]
    assert caplog.text.count("an hour") == 1
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=0))
    put(disk := start(), conversation(2, 102))
    assert lengths(disk) == [101]


def test_a_disk_that_fills_up_keeps_the_last_turn_and_no_litter(start, folder, monkeypatch, caplog):
    put(disk := start(), conversation(1, 100))
    before, writes, real = files(folder), iter([True]), record.write

    def write(*arguments):
        real(*arguments)
        if not next(writes, False):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(record, "write", write)
    put(disk, conversation(1, 400))
    assert files(folder).keys() == before.keys()
    assert "No space left" in caplog.text
    assert sound(disk, *disk.snapshots())


def test_an_unusable_folder_only_logs_and_a_deleted_one_comes_back(start, folder, caplog):
    folder.write_text("in the way")
    put(disk := start(), conversation(1, 100))
    assert (lengths(disk), [entry.levelno for entry in caplog.records]) == ([], [logging.WARNING])
    folder.unlink()
    put(disk, conversation(1, 100))
    shutil.rmtree(folder)
    assert lengths(disk) == []
    put(disk, conversation(1, 120))
    assert sound(disk, *disk.snapshots())


def test_models_and_servers_share_a_folder(start, folder):
    other = replace(SHAPE, fingerprint="cd" * 16, state_bytes=0)
    one, two, stranger = start(), start(shape=replace(SHAPE, model="renamed")), start(shape=other)
    jobs = [(one, [conversation(n, 100 + n) for n in (1, 2)]), (two, [conversation(n, 100 + n) for n in (2, 3)])]
    jobs.append((stranger, [conversation(1, 200, [], shape=other)]))
    threads = [threading.Thread(target=put, args=(disk, *saved)) for disk, saved in jobs]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (lengths(one), lengths(two), lengths(stranger)) == ([101, 102, 103], [101, 102, 103], [200])
    assert all(sound(one, snapshot) for snapshot in one.snapshots())


def test_newer_and_foreign_files_are_left_alone_and_litter_is_not(start, folder, caplog):
    (folder / "v1").mkdir(parents=True)
    kept = {"v1/ab-12.manifest": record.HEADER.pack(record.MAGIC, 2, 0), "v1/notes.txt": b"mine", "ab-12.blob": b""}
    for name, data in (kept | {"v1/outcrop-x.partial": b"", "v1/ab-34.blob": b""}).items():
        (folder / name).write_bytes(data)
    put(start(), conversation(1, 100))
    assert caplog.text.count("newer version") == 1
    assert len(Folder(folder).clear()) == 1
    assert {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")} == kept


def damage(path, rng):
    data = bytearray(path.read_bytes())
    place = rng.choice([rng.randrange(32), rng.randrange(4096, 4400), rng.randrange(len(data))])
    if rng.random() < 0.3:
        del data[place:]
    else:
        data[place] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_store_never_gives_wrong_bytes_and_heals(start, folder, seed):
    rng, saved = random.Random(seed), conversation(1, 150)
    put(start(), saved)
    for path in rng.sample(list(files(folder)), rng.randint(1, 2)):
        damage(path, rng)
    disk = start()
    for _ in range(2):  # a damaged manifest hides damaged blobs until it has been written again
        for found in disk.snapshots():
            assert found.tokens.tolist() == saved[0].tokens.tolist()
            try:
                assert sound(disk, found)  # only padding was hit
            except CacheError:
                assert disk.snapshots() == []
        put(disk, saved)
    assert sound(disk, *disk.snapshots())


def test_a_blob_under_the_name_of_another_is_refused(start, folder):
    put(disk := start(), saved := conversation(1, 128))
    shutil.copy(*(next(folder.glob(f"v1/*{key.hex()}*")) for key in saved[0].pages))
    with pytest.raises(CacheError, match="damaged"):
        sound(disk, saved[0])


def test_a_slot_file_holds_every_checkpoint_for_its_own_shape(tmp_path):
    snapshot, blobs = conversation(1, 150, [10, 64, 150], root=10)
    size = write_file(path := tmp_path / "é 1.bin", SHAPE, SETTINGS, snapshot, blobs)
    assert path.stat().st_size == size and is_private(path)
    with open_file(path, SHAPE, SETTINGS) as file:
        assert (file.nbytes, file.snapshot.checkpoints, file.snapshot.root) == (size, snapshot.checkpoints, 10)
        assert reads_back(file.read, snapshot)
    with pytest.raises(CacheError, match=r"another model.*its weights differ"):
        open_file(path, SHAPE, SETTINGS | {"weights": "13"}).__enter__()


def test_damaged_slot_files_are_refused(tmp_path):
    snapshot, blobs = conversation(1, 150)
    refused = 0
    for seed in range(100):
        write_file(path := tmp_path / "slot", SHAPE, SETTINGS, snapshot, blobs)
        damage(path, random.Random(seed))
        try:
            with open_file(path, SHAPE, SETTINGS) as file:
                assert file.snapshot.tokens.tolist() == snapshot.tokens.tolist()
                assert reads_back(file.read, snapshot)
        except CacheError:
            refused += 1
    assert refused > 70


@pytest.mark.skipif(os.name == "nt", reason="Windows has no pipes in folders, and few accounts may make links")
def test_slot_files_are_never_links_or_pipes(tmp_path):
    write_file(target := tmp_path / "target", SHAPE, SETTINGS, *conversation(1, 10))
    before = target.read_bytes()
    (tmp_path / "link").symlink_to(target)
    (tmp_path / "dangling").symlink_to(tmp_path / "nothing")
    os.mkfifo(tmp_path / "pipe")
    for name in ("link", "dangling", "pipe"):
        with pytest.raises(CacheError, match="not a plain file"):
            write_file(tmp_path / name, SHAPE, SETTINGS, *conversation(2, 10))
        with pytest.raises(CacheError, match="not a plain file"):
            open_file(tmp_path / name, SHAPE, SETTINGS).__enter__()
    assert (target.read_bytes(), len(list(tmp_path.iterdir()))) == (before, 4)


def test_version_1_stays_readable(start, folder):
    def spelled(key, data):
        header = b"outcrop cache\n\0\0" + b"\1\0\0\0" + struct.pack("<QI", len(data), zlib.crc32(key + data))
        return header.ljust(4096, b"\0") + data.ljust(4096, b"\0")

    line = b'{"fingerprint": "0f", "model": "m", "page_bytes": 4, "state_bytes": 5, "root": 1, '
    line += b'"pages": ["aa"], "checkpoints": {"2": "bb"}}\n'
    parts = {"0f-00.manifest": spelled(b"", line + b"\7\0\0\0\0\1\0\0")}
    parts |= {"0f-aa.blob": spelled(b"\xaa", b"page"), "0f-bb.blob": spelled(b"\xbb", b"state")}
    (folder / "v1").mkdir(parents=True)
    for name, data in (parts | {"slot": b"".join(parts.values())}).items():
        (folder / "v1" / name).write_bytes(data)
    (stored,) = (disk := start(shape=(shape := Shape("0f", "m", 4, 5)))).snapshots()
    with open_file(folder / "v1/slot", shape, SETTINGS) as file:
        for found, read in ((file.snapshot, file.read), (stored, disk.read)):
            assert (found.tokens.tolist(), found.pages, found.root) == ([7, 256], (b"\xaa",), 1)
            assert found.checkpoints == {2: b"\xbb"}
            read(into := {b"\xaa": np.zeros(4, np.uint8), b"\xbb": np.zeros(5, np.uint8)})
            assert [bytes(data) for data in into.values()] == [b"page", b"state"]
