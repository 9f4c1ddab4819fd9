"""The pure parts: reuse, checkpoint positions, eviction, keys, and the arena's bookkeeping."""

import os
import shutil

import numpy as np
import pytest
from support.converted import tiny_file

from outcrop.cache.arena import Arena
from outcrop.cache.fingerprint import shape_of
from outcrop.cache.identity import Namespace, common
from outcrop.cache.keys import page_keys
from outcrop.cache.policy import CHECKPOINT_INTERVAL, Entry, eviction_order, place, reusable
from outcrop.cache.snapshot import Shape, Snapshot
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.runner.recorder import declare

TOKENS, SHAPE = np.arange(200, dtype=np.int32), Shape("00", "tiny", 4000, 3 * 4096)


@pytest.mark.parametrize(
    ("shared", "checkpoints", "expected"),
    [(200, None, 199), (100, None, 100), (0, None, 0), (200, [50, 200], 50), (100, [50, 100, 101], 100), (9, [10], 0)],
)
def test_reusable_tokens(shared, checkpoints, expected):
    assert reusable(len(TOKENS), common(TOKENS, np.where(shared > TOKENS, TOKENS, -1)), checkpoints) == expected


def test_where_checkpoints_stand():
    assert place(400, 0, [], 0, [], 0, 8) == [399]
    assert place(5000, 0, [], 300, [1000, 4990], 2000, 8) == [300, 1000, 2000, CHECKPOINT_INTERVAL, 4990, 4999]
    assert place(5000, 4500, [300, 4500, 4700], 300, [1000, 4990], 4510, 8) == [300, 4500, 4990, 4999]
    assert place(5000, 0, [], 300, [1000, 4990], 2000, 2) == [300, 4999]


def test_thinning_covers_short_turns_after_a_long_prefix():
    kept, turns, length = [], [], 85000
    for _ in range(50):
        turns.append(length + 30)
        kept, length = place(length + 35, length * bool(kept), kept, 2000, turns, 0, 8), length + 60
    assert len(kept) == 8 and {2000, turns[-1]} < set(kept)
    assert all(turn - max(at for at in kept if at <= turn) < 3000 for turn in turns)
    assert any(20000 < at < 70000 for at in kept)


def test_eviction_order():
    def entry(used, minor=False, root=0):
        return Entry(Snapshot(TOKENS, (), {}, root), used, minor)

    entries = [*(entry(used, root=200) for used in range(5)), entry(6), entry(5), entry(8, True), entry(7, True)]
    assert [each.used for each in eviction_order(entries)] == [7, 8, 0, 5, 6, 1, 2, 3, 4]


def test_pages_are_named_by_everything_before_them():
    keys, changed = page_keys(SHAPE, Namespace(), TOKENS), TOKENS.copy()
    changed[70] = 0
    assert [a == b for a, b in zip(keys, page_keys(SHAPE, Namespace(), changed), strict=True)] == [
        True,
        False,
        False,
        False,
    ]
    assert page_keys(SHAPE, Namespace(), TOKENS[:128]) == keys[:2]


def test_other_weights_have_another_fingerprint(tmp_path):
    def fingerprint():
        with ModelFile(path) as file:
            return shape_of(declare(file, Config()).layout, "").fingerprint

    path = shutil.copy(tiny_file("llama"), tmp_path / "m.gguf")
    os.utime(path, (0, 0))
    before = fingerprint()
    assert fingerprint() == before
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    assert fingerprint() != before


def test_a_block_changes_its_use_only_when_it_is_empty():
    arena = Arena(np.zeros(2 * SHAPE.state_bytes + 100, np.uint8), SHAPE)
    assert [arena.states_beside(pages) for pages in (0, 3, 4, 7)] == [2, 1, 0, -1]
    assert all(arena.take(key, SHAPE.page_bytes) for key in (b"a", b"b", b"c", b"d", b"d"))
    for room in (False, False, True):
        assert arena.take(b"state", SHAPE.state_bytes) == room
        arena.release([b"d"] * (not room))
    assert not arena.take(b"e", SHAPE.page_bytes)
