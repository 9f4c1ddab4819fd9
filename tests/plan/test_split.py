"""Which cards a model is dealt to, which layers each gets, and how they share the RAM."""

import json
import logging
import random
import runpy
from contextlib import closing
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path

import pytest
from support.converted import tiny_file
from support.emulator import Emulator

from outcrop.cli import main
from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.files.gguf import ModelFile
from outcrop.kernels.cuda import card
from outcrop.memory.plan.needs import GIB, MIB
from outcrop.memory.plan.split import IMBALANCE_PENALTY, LayerSize, Room, split_layers, token_seconds
from outcrop.runner.devices import close_gpus, open_gpus, plan_only, survey
from outcrop.runner.fitting import fit
from outcrop.runner.load import load
from outcrop.runner.recorder import declare

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
LAYER = LayerSize(weights=80 * MIB, caches=40 * MIB, experts=850 * MIB, experts_per_token=17 * MIB)  # Flash-Next's
FAST, SLOW = 128, 10  # multiprocessors


def test_no_other_split_would_be_faster():
    for seed in range(40):
        rng = random.Random(seed)
        layers = [LayerSize(*(int(size * rng.uniform(0.1, 2)) for size in LAYER)) for _ in range(rng.randint(4, 9))]
        rooms = [Room(rng.randint(0, 6 * GIB), rng.randint(SLOW, FAST)) for _ in range(rng.randint(1, 4))]

        def seconds(runs, layers=layers, rooms=rooms):
            sizes = [LayerSize(*map(sum, zip(*layers[run.start : run.stop], strict=True))) for run in runs]
            return sum(map(token_seconds, sizes, rooms))

        runs = split_layers(layers, rooms, may_leave_out=False)
        assert all(runs) and [layer for run in runs for layer in run] == list(range(len(layers))), seed
        for cuts in combinations(range(1, len(layers)), len(rooms) - 1):
            other = [range(*bounds) for bounds in pairwise([0, *cuts, len(layers)])]
            assert seconds(runs) <= (1 + IMBALANCE_PENALTY) * seconds(other), seed


@pytest.mark.parametrize(
    ("rooms", "counts"),
    [
        ([(12, FAST), (12, FAST)], [24, 24]),
        ([(8, FAST), (16, FAST)], [16, 32]),
        ([(2, SLOW), (16, FAST), (16, FAST)], [0, 24, 24]),
        ([(80, FAST), (80, FAST)], [48, 0]),
        ([(80, FAST // 2), (80, FAST)], [0, 48]),
    ],
    ids=str,
)
def test_layers_follow_the_room_and_a_card_that_would_slow_it_gets_none(rooms, counts):
    runs = split_layers([LAYER] * 48, [Room(gib * GIB, processors) for gib, processors in rooms], may_leave_out=True)
    assert list(map(len, runs)) == counts


@pytest.fixture
def machine(monkeypatch):
    """Is given each card's VRAM and multiprocessors, or None for one that is too old. Returns those that are open."""
    still_open = []

    def build(*cards):
        def open_card(index, gpu_kernels):
            if index >= len(cards) or not cards[index]:
                raise OutcropError(f"Card {index} is of no use.")
            device = Emulator(vram=int(cards[index][0] * GIB))
            capabilities = replace(device.capabilities, processors=cards[index][1])
            device.backend = replace(device.backend, capabilities=capabilities)
            device.name = f"Card of {cards[index][1]}"
            device.prepare = list
            still_open.append(index)
            close = device.close
            device.close = lambda: (close(), still_open.remove(index))
            return device

        monkeypatch.setattr(card, "card_count", lambda: len(cards))
        monkeypatch.setattr(card, "Card", open_card)
        return still_open

    return build


def cards_of(name="qwen3moe", **options):
    with ModelFile(tiny_file(name)) as file:
        plan = plan_only(file, Config(max_context=256, prefill=8, **options))
    return [segment.hardware.card for segment in plan.segments]


@pytest.mark.parametrize(
    ("options", "cards"),
    [
        ({}, [1]),
        ({"device": "cuda:2"}, [2]),
        ({"device": "cuda:2,0"}, [2, 0]),
        ({"vram_budget_gib": 1}, [0]),
        ({"vram_budget_gib": "1,2"}, [0, 1]),
        ({"device": "cuda:1,2", "vram_budget_gib": 1}, [1, 2]),
    ],
    ids=str,
)
def test_the_options_choose_the_cards(machine, options, cards):
    still_open = machine((8, SLOW), (8, FAST), (8, SLOW))
    assert cards_of(**options) == cards and not still_open


def test_one_budget_is_for_the_first_card_that_opens(machine):
    still_open = machine(None, (8, SLOW), (8, FAST))
    assert cards_of(vram_budget_gib=1) == [1] and not still_open


def test_a_card_that_is_of_no_use_or_no_help_is_let_go(machine, caplog):
    still_open = machine(None, (8, SLOW), (8, FAST))
    config = Config(max_context=256, prefill=8, threads=1)
    with (
        caplog.at_level(logging.INFO, "outcrop"),
        ModelFile(tiny_file("qwen3moe")) as file,
        closing(load(file, config)),
    ):
        assert still_open == [2]
    assert not still_open
    assert "Leaving out cuda:0. Card 0 is of no use." in caplog.text and "Leaving out cuda:1 (" in caplog.text


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "cuda:0,1"}, "Card 1 is of no use"),
        ({"device": "cuda:0,0,0,0,0"}, "4 layers cannot be dealt to 5 cards"),
        ({"vram_budget_gib": (1, 1, 1)}, "has 3 budgets, and the NVIDIA driver lists 2 cards"),
        ({"device": "cuda:0", "vram_budget_gib": (1, 1)}, "has 2 budgets, which does not suit --device cuda:0"),
    ],
    ids=str,
)
def test_cards_that_cannot_be_had_are_an_error(machine, options, error):
    still_open = machine((8, FAST), None)
    with ModelFile(tiny_file("qwen3moe")) as file, pytest.raises(OutcropError, match=error):
        load(file, Config(threads=1, **options))
    assert not still_open


@pytest.fixture(scope="module")
def flash_next(tmp_path_factory):
    """The header of its IQ3_XXS file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        script = runpy.run_path(str(BENCHMARKS / "choose_file.py"))
    return script["write_header"]("IQ3_XXS", tmp_path_factory.mktemp("headers") / "m.gguf")


def test_a_large_model_takes_every_card_that_helps_and_the_fastest_samples(machine, flash_next):
    machine((16, FAST), (2, SLOW), (12, FAST // 2))
    with ModelFile(flash_next) as file:
        plan = plan_only(file, Config(max_context=32768, prefill=2048), ram_gib=64)
    assert [segment.hardware.card for segment in plan.segments] == [2, 0] and not plan.warnings
    assert all(segment.vram_budget - 4 * MIB < segment.vram <= segment.vram_budget for segment in plan.segments)


def test_a_weak_card_neither_shortens_the_context_nor_holds_prompts_back(machine, flash_next):
    def plan_for(*cards):
        machine(*cards)
        with ModelFile(flash_next) as file:
            return plan_only(file, Config(), ram_gib=60)

    alone = plan_for((12, 28))
    for small in [(3.3, 4), (8, 46)]:
        plan = plan_for((12, 28), small)
        assert plan.pool_tokens >= alone.pool_tokens and len(plan.segments) == (2 if small[0] == 8 else 1)


def test_a_deterministic_split_does_not_follow_the_free_vram(machine, flash_next):
    def layers(second_gib, **options):
        machine((12, FAST), (second_gib, FAST // 2))
        config = Config(deterministic=True, max_context=32768, prefill=512, **options)
        with ModelFile(flash_next) as file:
            sites = survey(gpus := open_gpus(config), config)
            close_gpus(gpus)
            return [len(each.recorder.layout.own_layers) for each in fit(declare(file, config), sites).segments]

    assert layers(8) == [48]
    assert layers(8, vram_budget_gib="11,8") == layers(6, vram_budget_gib="11,8")
    with pytest.raises(OutcropError, match="Give each a budget"):
        layers(8, device="cuda:0,1")


def test_a_card_that_is_named_twice_is_shared(machine, flash_next):
    machine((16.5, FAST))
    with ModelFile(flash_next) as file:
        plan = plan_only(file, Config(device="cuda:0,0", max_context=32768, prefill=2048), ram_gib=64)
    assert 15 * GIB < plan.vram <= 16 * GIB


@pytest.mark.parametrize(("ram_gib", "budget", "fits"), [(64, "auto", True), (18, "auto", False), (64, "10", False)])
def test_plan_imagines_the_cards_and_shares_out_the_ram(flash_next, capsys, ram_gib, budget, fits):
    args = ["plan", "-m", str(flash_next), "--vram-budget-gib", "12,16", "--ram-gib", str(ram_gib), "-c", "32k"]
    assert not main([*args, "--prefill", "2048", "--cache-ram", "1000", "--resident-budget-gib", budget, "--json"])
    plan = json.loads(capsys.readouterr().out)
    small, large = plan["cards"]
    assert (small["vram_budget_bytes"], large["vram_budget_bytes"]) == (12 * GIB, 16 * GIB)
    assert small["layers"] == large["first_layer"] == 48 - large["layers"] < 24
    assert plan["cache_slots"] == small["cache_slots"] + large["cache_slots"] > 12000
    assert plan["fits"] == fits == (not plan["warnings"]) and plan["prompt_cache_bytes"] == 1000 * MIB
    for_experts = plan["ram_expert_bytes"] + plan["transit_bytes"]
    assert for_experts + plan["prompt_cache_bytes"] < ram_gib * GIB
    if budget != "auto":
        assert 9.9 * GIB < for_experts <= 10 * GIB
    if not fits:  # Neither card keeps copies in RAM while the other reads the disk.
        assert small["ssd_slots"] and large["ssd_slots"] and plan["warnings"][0].startswith("On cuda:0 (layers 0 to ")


def test_the_table_has_a_part_for_each_card(capsys):
    assert not main(["plan", "-m", str(tiny_file("qwen3moe")), "--vram-budget-gib", "1,1", "--ram-gib", "8"])
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line.startswith("cuda")] == ["cuda:0 (layers 0 to 1)", "cuda:1 (layers 2 to 3)"]
    assert [line.split("  ")[0] for line in lines if "free" in line] == ["VRAM free", "VRAM free", "RAM free"]
