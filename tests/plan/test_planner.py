"""The planner on random models, machines and options, and at Flash-Next's sizes. Nothing is allocated."""

import copy
import random
from dataclasses import dataclass, replace
from functools import cache

import pytest

from outcrop.config import Config
from outcrop.kernels.capabilities import cpu_capabilities, cuda_capabilities
from outcrop.memory.capacity import kv_resident
from outcrop.memory.plan.arrange import arrange
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.memory.plan.needs import GIB, MIB, Hardware, Needs
from outcrop.memory.plan.planner import make_plan
from outcrop.memory.plan.report import as_json, as_table
from outcrop.memory.plan.thrift import economize

SEEDS = range(240)
GPU = cuda_capabilities()


@dataclass(frozen=True)
class Model:
    """By default, about Qwen3.8-Flash-Next in three bits."""

    weights: int = 3707 * MIB
    kv_per_token: int = 25344
    state_per_slot: int = 118_056_960
    expert_sizes: tuple[int, ...] = (1868800, 1971200, 1408000, 1766400, 1305600, 2329600, 1510400, 1868800) * 6
    experts: int = 512
    top_k: int = 10
    residual: int = 40960

    def buffers(self, rows):
        return 4 * MIB + 6 * self.residual * rows

    def host_buffers(self, rows):
        return 4 * MIB + 5 * self.residual * rows

    def needs(self, config):
        context, sequences = config.max_context or 32768, config.parallel or 4
        kv = self.kv_per_token * (context + 64 * (sequences - 1)) // (2 if config.kv == "int8" else 1)
        far = kv * max(context - kv_resident(config), 0) // context
        state = self.state_per_slot * (2 * sequences + (config.spec != 0))
        return Needs(
            self.weights, kv - far, state, context, sequences, self.expert_sizes, self.experts, self.top_k,
            self.residual, 1074, self.buffers, self.host_buffers, self.needs, far,
        )  # fmt: skip


def planned(model, hardware, config, planner=make_plan):
    if config.device == "cpu":
        hardware = Hardware(cpu_capabilities(hardware.threads), hardware.ram, hardware.threads)
    elif hardware.imagined:
        hardware = replace(hardware, vram=int(config.vram_budget_gib * GIB))
    return planner(model.needs(config), hardware, config)


@cache
def case(seed):
    rng = random.Random(seed)

    def about(low, high):
        return low * (high / low) ** rng.random()

    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.35 else None

    layers, experts, size = rng.choice([0, 1, 4, 24, 48]), rng.choice([8, 32, 128, 512]), about(2e5, 2e7)
    sizes = tuple(int(size * rng.uniform(0.6, 1)) // 256 * 256 for _ in range(layers))
    model = Model(
        int(about(1e8, 8e9)), int(about(1e3, 1e5)), rng.choice([0, int(about(1e6, 1e8))]), sizes,
        experts * bool(layers), rng.choice([2, 4, 8]) * bool(layers), rng.choice([4096, 16384, 40960]),
    )  # fmt: skip
    device, vram, ram = rng.choice(["cpu", "card", "card", "imagined"]), about(2, 48), int(about(1, 256) * GIB)
    config = Config(
        device="cpu" if device == "cpu" else "cuda",
        max_context=sometimes(64, 1024, 8192, 131072),
        parallel=sometimes(1, 2, 7, 48) or 4,
        vram_budget_gib=round(vram, 1) if device == "imagined" else sometimes(round(vram * rng.uniform(0.3, 1.3), 1)),
        vram_reserve_mib=sometimes(4096) or 512,
        expert_cache=sometimes(0, 5, rng.randrange(2 * layers * experts + 1)),
        resident_budget_gib=rng.choice([None, sometimes(0), round(sum(sizes) * experts / GIB * about(0.02, 1.2), 3)]),
        resident_experts=rng.random() < 0.2,
        prefill=sometimes(1, 20, 100, 2048, 16384, "auto:100", "auto:8192"),
        prefill_window=sometimes(0, 1, 50, 3000, 65536),
    )
    hardware = Hardware(GPU, ram, rng.choice([1, 8, 32]), int(vram * GIB), 300 * MIB, device == "imagined", 90 * MIB)
    if device != "cpu" and layers and seed % 3 == 0:  # budgets at the edges that chance would miss
        free = arrange(model.needs(config), hardware, replace(config, resident_budget_gib=None))
        lacking = free.needs.bytes_between(free.cache_frames, free.needs.all_frames) + experts * size * rng.uniform(
            0, 2
        )
        bare = free.vram - free.needs.frame_bytes(free.cache_frames) - rng.choice([0, 40 * MIB])
        edge = {"resident_budget_gib": lacking / GIB} if seed % 12 else {"vram_budget_gib": bare / GIB}
        config = replace(config, **edge)
    return model, hardware, config, planned(model, hardware, config)


def kinds(plan):
    return {warning.kind for warning in plan.warnings}


def test_the_cases_reach_every_kind_of_warning_and_none():
    assert len(set().union(*(kinds(case(seed)[3]) for seed in SEEDS))) == 10
    assert sum(not case(seed)[3].warnings for seed in SEEDS) > len(SEEDS) / 10


def test_the_parts_add_up():
    for seed in SEEDS:
        plan = case(seed)[3]
        j = as_json(ModelPlan((plan,)))
        model = j["dense_bytes"] + j["kv_bytes"] + j["recurrent_bytes"] + j["draft_bytes"] + j["buffers_bytes"]
        ram = sum(j[f"{part}_bytes"] for part in ("process", "kv_ram", "ram_expert", "transit", "prompt_cache"))
        vram = j["driver_bytes"] + j["graphs_bytes"] + j["cache_bytes"]
        assert (j["vram_bytes"], j["ram_bytes"]) == ((vram + model, ram) if j["device"] == "cuda" else (0, ram + model))
        assert 0 <= j["lend_slots_in_ram"] <= j["lend_slots"] <= j["cache_slots"] <= j["experts"], seed
        assert j["cache_slots"] + j["ram_slots"] + j["ssd_slots"] >= j["experts"], seed
        assert j["buffers_bytes"] > 0 and "SSD remainder" in as_table(ModelPlan((plan,))), seed


def faults(plan, config):
    """What a user who reads `outcrop plan --json` could complain of, and by how much."""
    j = as_json(ModelPlan((plan,)))
    gpu, budget, experts = j["device"] == "cuda", config.resident_budget_gib, j["experts"]
    window = min(config.prefill_window or 0, j["context"]) * bool(experts)
    chunk = min(config.prefill, window or j["context"]) if isinstance(config.prefill, int) else 0
    over = j["vram_bytes"] - j["vram_budget_bytes"]
    found = {
        "vram": over,
        "card": gpu and int((config.vram_budget_gib or 0) * GIB) - j["vram_free_bytes"],
        "ram": j["ram_bytes"] - plan.hardware.process - j["ram_free_bytes"],
        "ram budget": budget is not None and j["ram_expert_bytes"] + j["transit_bytes"] - int(budget * GIB),
        "no slots": gpu and over <= 0 < experts and config.expert_cache != 0 and not j["cache_slots"],
        "cache": gpu and min(config.expert_cache or 0, experts) - j["cache_slots"],
        "chunk": chunk - j["prefill_chunk"],
        "window": window - j["prefill_window"],
        "ssd": j["ssd_bytes"],
        "lend": not j["ssd_bytes"] and j["disk_bytes_per_prompt"] and j["lend_slots"] - j["lend_slots_in_ram"],
    }
    return {kind: amount for kind, amount in found.items() if amount > 0}


def test_every_budget_and_option_is_kept_unless_a_warning_says_otherwise():
    for seed in SEEDS:
        _, _, config, plan = case(seed)
        assert kinds(plan) == faults(plan, config).keys(), seed
        assert config.expert_cache is None or plan.cache_frames <= config.expert_cache, seed
        assert plan.chunk <= int(str(config.prefill or 8192).removeprefix("auto:")), seed
        assert config.prefill_window is None or plan.window_tokens <= config.prefill_window, seed
        assert config.vram_budget_gib is None or plan.vram_budget <= config.vram_budget_gib * GIB, seed


def test_loans_keep_clear_of_the_frames_in_service():
    for seed in SEEDS:
        plan = case(seed)[3]
        needs, window = plan.needs, plan.window
        for bucket in plan.buckets:
            assert bucket.buffers >= needs.buffers(bucket.rows) and bucket.frames >= plan.kept_frames, seed
            assert (
                needs.frame_bytes(bucket.frames) + bucket.stage_frames * needs.largest_expert + bucket.buffers
                < plan.arena
            )
        for tokens in (1, window.tokens) if window else ():
            lent = window.base + window.stages * window.stage_bytes + tokens * needs.residual * (not window.in_ram)
            assert needs.frame_bytes(plan.window_frames(tokens)) + lent < plan.arena, seed
            paused = next(bucket for bucket in plan.buckets if bucket.rows >= needs.sequences)
            assert window.base >= max(
                plan.buckets[-1].buffers, paused.buffers + paused.stage_frames * needs.largest_expert
            )


def test_the_transit_has_room_for_what_a_layer_lacks():
    for seed in SEEDS:
        plan = case(seed)[3]
        needs, transit = plan.needs, plan.transit
        for layer in range(needs.layers):
            absent = needs.frames_of_layer(plan.unbacked, layer) - needs.frames_of_layer(plan.kept_frames, layer)
            in_rounds = transit.in_parts and not plan.has_vram
            assert in_rounds or transit.frames >= min(absent, plan.step_rows * needs.top_k), seed
            assert plan.step_rows >= needs.sequences, seed
            if plan.window and absent > 0:
                area = (transit.frames - transit.paused) // transit.areas
                staged = plan.window.stage_bytes // needs.largest_expert
                assert area >= absent or (area > 0 and staged >= absent), seed
                assert transit.paused >= min(absent, needs.sequences * needs.top_k), seed


def test_each_piece_of_advice_helps():
    options = set()
    for seed in SEEDS:
        model, hardware, config, plan = case(seed)
        before = faults(plan, config)
        for warning in plan.warnings:
            assert " Try --" in str(warning) or str(warning).endswith("would help."), seed
            for change in warning.advice:
                changed = replace(config, **change)
                after = faults(planned(model, hardware, changed, arrange), changed)
                assert after.get(warning.kind, 0) < before[warning.kind], (seed, change)
                assert "vram" in before or not (after.keys() - before.keys()) & {"vram", "ram"}, (seed, change)
                options |= change.keys()
    assert len(options) == 12


def test_a_warning_blames_a_budget_only_if_it_is_the_limit():
    """Then more memory changes nothing. If it blames the memory, a larger budget changes nothing."""
    blamed = set()
    for seed in SEEDS[:80]:
        model, hardware, config, plan = case(seed)
        for warning in (each for each in plan.warnings if each.kind in ("vram", "cache", "no slots", "ssd", "lend")):
            lifts = {
                "--vram-budget-gib": (replace(hardware, vram=2 * hardware.vram), config),
                "--resident-budget-gib": (replace(hardware, ram=hardware.ram + MIB), config),
                "free VRAM": (hardware, replace(config, vram_budget_gib=config.vram_budget_gib and 999)),
                "free RAM": (hardware, replace(config, resident_budget_gib=config.resident_budget_gib and 999)),
            }
            (limit,) = (name for name in lifts if name in warning.cause)
            other = planned(model, *lifts[limit], arrange)
            assert faults(other, config).get(warning.kind) == faults(plan, config)[warning.kind], (seed, limit)
            blamed.add(limit)
    assert len(blamed) == 4


def test_planning_changes_nothing():
    for seed in SEEDS[:30]:
        model, hardware, config, plan = case(seed)
        inputs = copy.deepcopy((hardware, config))
        assert planned(model, *inputs) == plan and inputs == (hardware, config)


def flash_next(vram=16, ram=64, model=None, **options):
    config = Config(**{"device": "cuda", "vram_budget_gib": vram} | options)
    return planned(model or Model(), Hardware(GPU, int(ram * GIB), 7, 0, 300 * MIB, imagined=True), config)


@pytest.mark.parametrize(("vram", "slots"), [(8, 1250), (12, 3650), (16, 6100), (24, 11000)])
def test_flash_next_fills_the_card_and_reads_long_prompts_in_windows(vram, slots):
    plan = flash_next(vram)
    assert not plan.warnings and not plan.disk_bytes_per_prompt
    assert vram * GIB - 4 * MIB < plan.vram <= vram * GIB and slots < plan.cache_frames < slots + 200
    assert plan.window_tokens >= 4 * plan.chunk >= 2048 and plan.lend_frames_in_ram == plan.lend_frames > 0


@pytest.mark.parametrize("vram", [8, 12, 16, 24])
def test_a_budget_that_covers_the_complement_and_the_loan_spares_the_disk(vram):
    free = flash_next(vram)
    enough = free.needs.bytes_between(free.kept_frames, free.needs.all_frames) / GIB + 0.001
    plan, half = (flash_next(vram, resident_budget_gib=budget) for budget in (enough, enough / 2))
    assert not plan.warnings and not plan.disk_bytes_per_prompt and plan.ram_for_experts <= enough * GIB
    (warning,) = half.warnings
    assert half.window and half.ssd_frames and f"--resident-budget-gib {enough / 2:g} has no room" in warning.cause
    assert not flash_next(vram, **warning.advice[0]).warnings


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"vram": 8, "prefill": 16384, "resident_budget_gib": 10}, "--vram-budget-gib 8"),
        ({"prefill": 4096, "resident_budget_gib": 0.1}, "--resident-budget-gib 0.1"),
        ({"prefill_window": 8192, "resident_budget_gib": 0.1}, "--resident-budget-gib 0.1"),
        ({"device": "cpu", "ram": 10, "prefill": 32768, "resident_budget_gib": 2}, "the free RAM"),
    ],
)
def test_a_shortened_chunk_or_window_names_its_limit(options, limit):
    (warning,) = (each for each in flash_next(**options).warnings if each.kind in ("chunk", "window"))
    assert f"since {limit} " in warning.cause


def test_a_budget_is_advised_even_if_ram_cannot_hold_every_expert():
    (warning,) = flash_next(ram=20, resident_budget_gib=4).warnings
    assert 18 <= warning.advice[0]["resident_budget_gib"] <= 20


@pytest.mark.parametrize(("device", "passes"), [("cuda", 1), ("cpu", 8)])
def test_a_budget_below_one_layer_reads_each_expert_once_for_thousands_of_tokens(device, passes):
    plan = flash_next(device=device, resident_budget_gib=0.2)
    assert kinds(plan) == {"ssd"} and plan.ram_for_experts <= 0.2 * GIB
    assert plan.passes == passes and plan.disk_bytes_per_prompt <= passes * 512 * sum(Model.expert_sizes)


def economized(vram, **options):
    config = Config(device="cuda", vram_budget_gib=vram, max_context=65536, **options)
    hardware = Hardware(GPU, 64 * GIB, 7, int(vram * GIB), 300 * MIB, imagined=True)
    chosen = economize(Model().needs(config), hardware, config)
    return (chosen.kv_resident, chosen.parallel, chosen.spec), planned(Model(), hardware, chosen).cache_frames


def test_a_small_card_gives_up_resident_kv_slots_and_drafts_before_its_experts():
    assert economized(16)[0] == (None, None, None)
    assert economized(11)[0] == (16384, None, None)
    options, frames = economized(7.5)
    assert options == (16384, 2, None) and frames > 1000
    assert economized(6)[0] == (16384, 1, 0)


def test_an_option_that_was_given_is_never_given_up():
    assert economized(7.5, kv_resident=65536, parallel=4, spec=2)[0] == (65536, 4, 2)
    assert economized(6, mtp="head.gguf")[0] == (16384, 1, None)


def test_resident_experts_takes_more_ram_but_never_more_than_a_budget():
    assert flash_next(ram=30, resident_experts=True).ram_experts > flash_next(ram=30).ram_experts + 2 * GIB
    assert 9.9 * GIB < flash_next(resident_experts=True, resident_budget_gib=10).ram_for_experts <= 10 * GIB


def test_auto_with_a_limit_takes_less_without_a_warning():
    assert flash_next(prefill="auto:1000").chunk == 1000
    plan = flash_next(8, prefill="auto:16384")
    assert plan.chunk < 16384 and not plan.warnings


def test_a_short_window_shortens_the_chunk():
    plan = flash_next(prefill=2048, prefill_window=300)
    assert (plan.chunk, plan.window_tokens, plan.warnings) == (300, 300, ())


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_dense_model_ignores_the_options_for_experts(device):
    dense = Model(expert_sizes=(), experts=0, top_k=0)
    plain = flash_next(model=dense, device=device)
    plan = flash_next(model=dense, device=device, prefill_window=16, expert_cache=9, resident_budget_gib=0)
    assert (plan.chunk, ModelPlan((plan,)).ram, plan.vram, plan.window, plan.warnings) == (
        plain.chunk,
        ModelPlan((plain,)).ram,
        plain.vram,
        None,
        (),
    )


def test_a_longer_chunk_is_not_worth_taking_experts_out_of_vram():
    model = Model(weights=GIB, state_per_slot=0, expert_sizes=(2_800_000,) * 48, experts=128, top_k=8, residual=16384)
    machines = [Hardware(GPU, 28 * GIB, 7, mib * MIB) for mib in range(18000, 22000, 100)]
    roomy = [each for each in machines if not planned(model, each, Config(prefill=4096)).ram_experts]
    assert 0 < len(roomy) < len(machines)
    assert not any(planned(model, each, Config()).ram_experts for each in roomy)
