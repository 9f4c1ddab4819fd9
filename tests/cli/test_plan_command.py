"""`outcrop plan`, and what the other commands show of the plan, over a real tiny model."""

import json
import logging
from pathlib import Path

import pytest
from support.converted import tiny_file
from support.emulator import Emulator

from outcrop.cli import main
from outcrop.kernels.cuda import card
from outcrop.kernels.device import OutOfMemoryError

RUN = ("run", "--device", "cpu", "-n", "2", "Hello")


@pytest.fixture
def outcrop(capsys, caplog, monkeypatch):
    """Runs a command on a machine with no card. Returns its status, its stdout, and its stderr with the log."""

    def no_card():
        raise card.NoCardError("There is no card.")

    def run(*args):
        caplog.clear()
        with caplog.at_level(logging.INFO, "outcrop"):
            status = main([*map(str, args), "-m", str(tiny_file("qwen3moe"))])
        out, err = capsys.readouterr()
        return status, out, err + caplog.text

    monkeypatch.setattr(card, "card_count", no_card)
    yield run
    logging.getLogger("outcrop.requests").setLevel(logging.NOTSET)


def test_a_plan_for_an_imagined_card(outcrop):
    status, out, _ = outcrop("plan", "--device", "cuda", "--vram-budget-gib", 8, "--json")
    plan = json.loads(out)
    assert (status, plan["imagined_card"], plan["warnings"], plan["vram_free_bytes"]) == (0, True, [], 8 << 30)
    assert [plan[key] for key in ("cache_slots", "lend_slots", "lend_slots_in_ram")] == [64, 0, 0]
    assert plan["prefill_chunk"] > 0
    manual = (Path(__file__).parents[2] / "docs/options.md").read_text()
    assert [key for key in plan if f"`{key}`" not in manual] == []
    table = outcrop("plan", "--device", "cuda", "--vram-budget-gib", 8)[1]
    assert all(row in table for row in ("an imagined card", "64 slots", "Lend coverage", "Disk reads per prompt"))


def test_a_budget_without_a_card_imagines_one(outcrop):
    status, out, err = outcrop("plan", "--vram-budget-gib", 8, "--json")
    assert (status, json.loads(out)["imagined_card"], err) == (0, True, "")
    assert json.loads(outcrop("plan", "--vram-budget-gib", 8, "--device", "cpu", "--json")[1])["device"] == "cpu"


def test_another_pc_has_its_own_ram_and_its_own_card(outcrop, monkeypatch):
    monkeypatch.setattr(card, "card_count", lambda: 1)
    monkeypatch.setattr(card, "Card", lambda *_: Emulator())
    _, out, err = outcrop("plan", "--vram-budget-gib", 900, "--json")
    assert not json.loads(out)["imagined_card"] and "also give --ram-gib" in err
    plan = json.loads(outcrop("plan", "--vram-budget-gib", 900, "--ram-gib", 2000, "--json")[1])
    assert (plan["vram_free_bytes"], plan["ram_free_bytes"], plan["fits"]) == (900 << 30, 2000 << 30, True)
    assert outcrop("plan", "--ram-gib", 16)[1].splitlines()[-1].startswith("It fits")


@pytest.mark.parametrize("ram", ["0", "-1", "nan", "inf", "32GB"])
def test_ram_that_cannot_be(outcrop, ram, capsys):
    with pytest.raises(SystemExit):
        outcrop("plan", "--ram-gib", ram)
    assert "--ram-gib: expected GiB as a number" in capsys.readouterr().err


def test_a_card_that_another_program_has_filled(outcrop, monkeypatch):
    def full(*_):
        raise OutOfMemoryError("The card ran out of memory.")

    monkeypatch.setattr(card, "card_count", lambda: 1)
    monkeypatch.setattr(card, "Card", full)
    status, _, err = outcrop("run", "-n", 1, "Hello")
    assert (status, "Running on the CPU. The card ran out of memory." in err) == (0, True)
    status, _, err = outcrop("run", "--device", "cuda", "Hello")
    assert (status, err) == (1, "error: The card ran out of memory.\n")


def test_no_card_and_no_budget(outcrop):
    status, out, err = outcrop("plan", "--device", "cuda")
    assert (status, out) == (1, "") and "give --vram-budget-gib" in err
    assert json.loads(outcrop("plan", "--json")[1])["device"] == "cpu"


def test_a_model_that_does_not_fit_is_a_warning(outcrop):
    status, out, _ = outcrop("plan", "--device", "cuda", "--vram-budget-gib", 0.1, "--quiet")
    assert status == 0 and out.startswith("warning: The model needs") and "Try --vram-budget-gib" not in out
    assert out.splitlines()[-1].startswith("It does not fit: it wants 0.4 GiB more VRAM")


def test_planning_writes_nothing(outcrop, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTCROP_HOME", str(tmp_path))
    assert outcrop("plan", "--trace", tmp_path / "trace.json")[0] == 0 and not list(tmp_path.iterdir())


def test_quiet_hides_the_table_but_not_the_warnings(outcrop):
    bench = ("bench", "-c", 32)
    loud, *quiet_ones = (outcrop(*words, "--resident-budget-gib", 0.004) for words in (bench, (*bench, "--quiet"), RUN))
    assert "SSD remainder" in loud[2] and "SSD remainder" not in loud[1] and "stay on the disk" in loud[2]
    for _, _, said in quiet_ones:
        assert "SSD remainder" not in said and "stay on the disk" in said


def test_the_trace(outcrop, tmp_path):
    assert outcrop(*RUN, "--trace", tmp_path / "trace.json")[0] == 0
    assert [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())].count("step") == 2
    status, _, err = outcrop(*RUN, "--trace", tmp_path / "absent/trace.json")
    assert status == 1 and "Cannot write the trace" in err
