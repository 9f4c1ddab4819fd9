"""The rows of an n-gram table, which stays on the disk."""

import numpy as np
import pytest
from support.cached import HYBRID, text
from support.converted import tiny_file
from support.steps import Pools, running

from outcrop.runner.work import BatchItem, SampleSpec, Step


@pytest.fixture
def runner():
    with running(tiny_file(HYBRID)) as opened:
        yield opened


@pytest.fixture
def reader(runner):
    (ngrams,) = (each for each in runner.segment.table_readers if each.table.lookback)
    if not ngrams.max_started_tokens:
        pytest.skip("The file system has no direct reads.")
    return ngrams


@pytest.mark.parametrize(("started", "count"), [(0, 1), (1, 1), (0, 4), (0, 100), (1, 100)])
def test_a_read_gives_the_files_rows_whatever_was_started(runner, reader, started, count):
    table = reader.table
    tokens = text(0, table.lookback + count)
    reader.start([text(started, table.lookback + 1)])
    reader.read([tokens])

    size = table.tensor.quant.nbytes(table.tensor.shape[-1])
    stored = np.fromfile(table.tensor.path, np.uint8, table.tensor.shape[0] * size, offset=table.tensor.offset)
    expected = stored.reshape(-1, size)[table.rows_of(np.array(tokens)).ravel()].ravel()
    found = np.empty_like(expected)
    runner.segment.device.read(runner.segment.step_buffers.rows_of[table].address, found)
    assert (found == expected).all()


def test_a_step_starts_the_rows_that_the_next_one_reads(runner, reader, monkeypatch):
    calls = {"start": [], "read": []}

    def watch(name):
        method = getattr(reader, name)
        monkeypatch.setattr(reader, name, lambda runs: (calls[name].append(runs), method(runs)))

    watch("start")
    watch("read")
    memory = Pools(runner).open(10)
    tokens = [7]
    for _ in range(5):
        tokens += runner.run(Step([BatchItem(tokens, memory, 1, [SampleSpec()])])).tokens
        memory.commit(1)
    assert len(calls["start"]) == 5
    assert calls["start"][:-1] == calls["read"][1:]


@pytest.mark.parametrize("right", [0, 1, 2])
def test_a_step_with_drafts_starts_the_rows_of_the_token_that_stands(runner, reader, monkeypatch, right):
    memory = Pools(runner).open(10)
    tokens = [7]
    for _ in range(3):
        tokens += runner.run(Step([BatchItem(tokens, memory, 1, [SampleSpec()])])).tokens
        memory.commit(1)
    started = []
    monkeypatch.setattr(reader, "start", started.append)
    drafts = [token if place < right else token ^ 1 for place, token in enumerate(tokens[1:3])]
    memory = Pools(runner).open(10)
    runner.run(Step([BatchItem([7], memory, 3, [SampleSpec()] * 3, drafts=drafts)]))
    lookback = reader.table.lookback
    assert started == [[([-1] * lookback + tokens[: right + 2])[-lookback - 1 :]]]
