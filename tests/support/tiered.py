"""A tiny model on plans that a test chooses, and checks of where its experts are."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np

from outcrop.kernels.memory import SLACK
from outcrop.memory.plan import arrange
from outcrop.memory.plan.plan import Transit, WindowPlan
from support.converted import TOKENS, tiny_file
from support.steps import Talk, running

NAME, LAYERS, EXPERTS = "qwen4exp-small", 4, 16  # its rows are too odd for tensor cores, so every path is exact
ALL = LAYERS * EXPERTS


@cache
def expected():
    with running(tiny_file(NAME)) as runner:
        talk = Talk(runner, TOKENS)
        return [talk.step(1) for _ in TOKENS]


def planner(monkeypatch):
    """Returns what runs the model on a plan with sizes in slots, since its experts are dwarfed by its buffers."""
    expected()  # before the planner is replaced

    @contextmanager
    def run(device="cuda", slots=32, lent=12, unbacked=0, stages=2, stage=EXPERTS, in_ram=False, batch=0, **options):
        def plan(needs, hardware, config):
            made = arrange.arrange(needs, hardware, replace(config, prefill_window=0, expert_cache=slots))
            cached, kept = (slots, slots - lent) if device == "cuda" else (0, 0)
            base, stage_bytes = (
                max(bucket.buffers for bucket in made.buckets),
                stage * needs.largest_expert * (device == "cuda"),
            )
            window = WindowPlan(96, base + EXPERTS * needs.largest_expert, stages, stage_bytes, in_ram)
            buckets = [replace(b, frames=cached if b.rows <= 32 else kept) for b in made.buckets]
            absent = -(-unbacked // LAYERS) - kept // LAYERS
            transit = Transit(3 * absent, absent, 2) if unbacked > kept else Transit()
            if batch:
                transit = Transit(absent + batch, absent, 1, in_parts=True)
            arena = (
                needs.frame_bytes(kept) + window.loan(needs, 96) + needs.bytes_between(kept, cached)
            ) // 256 * 256 + 256
            made = replace(
                made,
                may_grow=True,
                arena=arena,
                buckets=tuple(buckets),
                window=window,
                unbacked=unbacked,
                transit=transit,
            )
            monkeypatch.setattr(type(made), "window_frames", lambda *_: kept)
            return made

        monkeypatch.setattr("outcrop.runner.segment_loader.make_plan", plan)
        with running(tiny_file(NAME), prefill=40, device=device, **{"pcie_frac": 0.75} | options) as runner:
            runner.blob = runner.plan.needs.largest_expert
            yield runner

    return run


def budget_for(experts):
    """The value of `pinned_budget_gib` that pins so many."""
    with running(tiny_file(NAME)) as runner:
        return (experts * runner.plan.needs.largest_expert + LAYERS * SLACK) / 2**30


def check_tiers(runner):
    """Every place that the tables name holds its expert's bytes. Returns which experts are in VRAM and in RAM."""
    segment = runner.segment
    tiers = segment.experts.tiers
    places = runner.expert_places()
    for layer, slots, rams in zip(tiers.layers, places.vram.tolist(), places.ram.tolist(), strict=True):
        assert sorted(r for r in rams if r >= 0) == list(range(tiers.ram.frames[layer.index]))
        for expert, (slot, ram) in enumerate(zip(slots, rams, strict=True)):
            copies = [(segment.device, tiers.vram_address(layer, slot))] if slot >= 0 else []
            for device, address in copies + [(segment.pool, tiers.ram.address(layer, ram))] * (ram >= 0):
                for tensor, at in layer.sources:
                    stored, held = np.empty((2, size := tensor.nbytes // EXPERTS), np.uint8)
                    runner.layout.file.read_into(tensor, expert * size, stored)
                    device.read(address + at, held)
                    assert stored.tobytes() == held.tobytes()
    return places.vram >= 0, places.ram >= 0


def agree(found, position):
    np.testing.assert_allclose(found, expected()[position - 1], atol=1e-4)


@contextmanager
def counting(runner):
    """Experts moved meanwhile, by the engine's count."""
    before, moved = runner.total_cost, {}
    yield moved
    cost = runner.total_cost.minus(before)
    moved |= {"pcie": cost.pull_bytes / runner.blob, "disk": cost.disk_bytes / runner.blob}
