"""Plans and recordings for headers with the published shapes of DeepSeek-V4-Flash and GLM-5.3-Flash."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from outcrop.cli.suggestion import DEEPSEEK_FILES, GLM_FILES
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.files.names import choose, gguf_models
from outcrop.kernels import table
from outcrop.kernels.capabilities import cuda_capabilities
from outcrop.kernels.cuda.backend import CudaBackend
from outcrop.kernels.memory import Region
from outcrop.memory.plan.needs import GIB
from outcrop.memory.plan.verdict import judge
from outcrop.runner.devices import plan_only
from outcrop.runner.recorder import Recorder, declare

MAKE = Path(__file__).parents[2] / "benchmarks/make_family.py"
DEEPSEEK = "deepseek-v4-flash-iq2_xxs"
GLM = "glm-5.3-flash-iq2_xxs"
PUBLISHED = {
    DEEPSEEK: DEEPSEEK_FILES[0],
    "deepseek-v4-flash-mxfp4": DEEPSEEK_FILES[1],
    GLM: GLM_FILES[0],
    "glm-5.3-flash-iq3_xxs": GLM_FILES[1],
    "glm-5.3-flash-iq4_xs": GLM_FILES[2],
}
# A page of 64 tokens has 16 entries and 16 indexer keys in 21 of DeepSeek's layers, and room for one entry in 20 more.
KV_PER_TOKEN = {DEEPSEEK: 2 * (21 * 16 * (512 + 128) + 20 * 512) / 64, GLM: 2 * 12 * (512 + 128 / 4)}


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")

    @cache
    def make(name):
        subprocess.run([sys.executable, MAKE, name, folder / f"{name}.gguf", "--header-only"], check=True)
        return folder / f"{name}.gguf"

    return make


def planned(path, vram_gib, ram_gib):
    config = Config(device="cuda", vram_budget_gib=vram_gib)
    with ModelFile(path) as file:
        plan = plan_only(file, config, ram_gib)
        return plan.segments[0], judge(plan, config, {})


@pytest.mark.parametrize(
    ("name", "vram_gib", "ram_gib", "experts", "context"),
    [
        (DEEPSEEK, 16, 96, 43 * 256, 65536),
        (DEEPSEEK, 24, 128, 43 * 256, 131072),
        (GLM, 16, 96, 43 * 288, 32768),
        (GLM, 24, 128, 43 * 288, 65536),
    ],
)
def test_the_smallest_file_suits_a_gaming_pc(header, name, vram_gib, ram_gib, experts, context):
    plan, verdict = planned(header(name), vram_gib, ram_gib)
    needs = plan.needs
    assert verdict.fits and not plan.warnings and not plan.disk_bytes_per_prompt
    assert plan.vram <= vram_gib * GIB and plan.ram_to_take <= ram_gib * GIB
    assert needs.all_frames == experts and needs.pool_tokens >= context
    assert needs.kv / needs.pool_tokens == pytest.approx(KV_PER_TOKEN[name], rel=0.01)
    assert needs.frame_bytes(plan.cache_frames) > (vram_gib - 9.1) * GIB
    assert plan.chunk >= 2048 and plan.window.tokens >= 16384
    assert bool(needs.mtp_weights) == (name == GLM)


@pytest.mark.parametrize("name", [DEEPSEEK, GLM])
def test_a_second_card_holds_more_experts(header, name):
    with ModelFile(header(name)) as file:
        plan = plan_only(file, Config(device="cuda", vram_budget_gib=(16, 16)), 96)
    assert len(plan.segments) == 2
    assert sum(each.needs.frame_bytes(each.cache_frames) for each in plan.segments) > 20 * GIB


@pytest.mark.parametrize("name", PUBLISHED)
def test_doctor_asks_for_about_the_ram_that_the_plan_misses(header, name):
    plan, verdict = planned(header(name), 24, 48)
    published = PUBLISHED[name]
    assert plan.ssd_frames and plan.transit.frames and "It runs, but slowly" in verdict.text
    assert published.ram(24 * GIB) == pytest.approx(48 * GIB + verdict.missing_ram, abs=2 * GIB)
    assert published.download == pytest.approx(header(name).stat().st_size, rel=0.001)


def test_the_names_that_doctor_gives_for_deepseek_choose_one_file_each():
    names = [file.name.partition(":")[2] for file in DEEPSEEK_FILES]
    models = gguf_models([*names, *(name.replace("-0731", "") for name in names)])
    assert [choose("repo", models, name) for name in names] == names


@pytest.mark.parametrize(("architecture", "shared_kib"), [(61, 48), (75, 64), (86, 99)])
@pytest.mark.parametrize("name", [DEEPSEEK, GLM])
def test_each_kind_of_card_gets_its_fast_kernels_and_has_room_for_them(header, name, architecture, shared_kib):
    card = cuda_capabilities(processors=28, shared_bytes=shared_kib << 10, architecture=architecture)
    with ModelFile(header(name)) as file:
        recorder = Recorder(declare(file, Config()), CudaBackend(card), pool_threads=2, samples=4)
        for rows in (1, 4, 2048):
            launches = recorder.record_step(rows, Region(), recorder.step_buffers(rows), None).launches
            portable = {table.ATTEND_SHARED.name, table.INDEX_SCORES.name, table.DELTA.name}
            assert not portable & {launch.kernel.name for launch in launches}
            assert max(launch.shared for launch in launches) <= card.shared_bytes
            assert max(max(launch.grid[1:], default=1) for launch in launches) < 1 << 16
