"""The default context, on a tiny model that claims a long one."""

from contextlib import closing

import pytest
from support.converted import tiny_file
from support.edited import Copy

from outcrop.api.runtime import Runtime
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.memory.plan.needs import GIB
from outcrop.runner.devices import plan_only


@pytest.fixture
def trained_for(tmp_path):
    def write(tokens, **keys):
        copy = Copy(tiny_file("qwen3moe"))
        copy.metadata.update({f"qwen3moe.{key}": value for key, value in (keys | {"context_length": tokens}).items()})
        copy.write(tmp_path / "m.gguf")
        return tmp_path / "m.gguf"

    return write


def plan(path, ram_gib=64, **options):
    with ModelFile(path) as file:
        return plan_only(file, Config(**{"device": "cpu"} | options), ram_gib).segments[0]


def test_the_engine_takes_the_context_of_its_plan(trained_for):
    path = trained_for(40960)
    with closing(Runtime(path, Config(device="cpu", quiet=True))) as runtime:
        assert runtime.status().context == plan(path).needs.pool_tokens == 40960
    assert plan(path, max_context=1000).needs.pool_tokens == 1000


def test_on_the_cpu_it_grows_by_at_most_an_eighth_of_the_ram(trained_for):
    path = trained_for(1 << 24)
    shortest = plan(path, max_context=32768).needs.kv
    needs = plan(path, ram_gib=8).needs
    assert needs.kv - shortest <= GIB < 2 * needs.kv - shortest


def test_it_never_pushes_an_expert_off_a_card_that_holds_them_all(trained_for):
    path = trained_for(1 << 24)
    chosen = plan(path, device="cuda", vram_budget_gib=2)
    longer = plan(path, device="cuda", vram_budget_gib=2, max_context=2 * chosen.needs.pool_tokens)
    assert chosen.needs.pool_tokens > 32768 and not chosen.warnings
    assert chosen.cache_frames == chosen.needs.all_frames > longer.cache_frames


def test_it_stays_within_a_sliding_window_that_is_not_applied(trained_for):
    assert plan(trained_for(262144, **{"attention.sliding_window": 65536})).needs.pool_tokens == 65536
