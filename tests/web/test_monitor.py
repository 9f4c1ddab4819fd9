"""The monitor's data and its page, on the real engine."""

import time
from base64 import b64decode

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect
from support.cached import ATTENTION, Talker, text
from support.converted import tiny_file
from support.scripted import PATIENCE
from support.waiting import eventually

from outcrop.engine.monitor import cells
from outcrop.engine.request import Progress
from outcrop.experts.tiers import Places, Tiers
from outcrop.files.gguf import ModelFile

SMALL = "qwen4exp-small"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """The first look at the expert tables succeeds, however busy the machine is."""
    monkeypatch.setattr("outcrop.engine.monitor.LOOK_SECONDS", PATIENCE)


def get(server, path, **headers):
    return httpx.get(server.url + path, headers=headers, trust_env=False)


def ask(server, prompt, count=8):
    body = {"prompt": prompt, "n_predict": count, "ignore_eos": True}
    httpx.post(f"{server.url}/completion", json=body, trust_env=False, timeout=60).raise_for_status()


def partly_on_the_ssd(serve):
    with ModelFile(tiny_file(SMALL)) as file:
        experts = sum(tensor.nbytes for name, tensor in file.tensors.items() if "_exps" in name)
    return serve(SMALL, resident_budget_gib=0.7 * experts / 2**30, prefill=16, prefill_window=0)


def test_files_need_no_key_but_figures_do(serve):
    server = serve(None, keys=("secret",))
    statuses = {"/": 200, "/web/app.js": 200, "/web/monitor.py": 404, "/web/..%2Fapp.py": 401, "/monitor": 401}
    assert {path: get(server, path).status_code for path in statuses} == statuses
    assert "default-src 'none'" in get(server, "/").headers["content-security-policy"]
    assert get(server, "/monitor", authorization="Bearer secret").json() == {"state": "loading"}


def test_figures_add_up_and_hold_no_text(serve):
    server = partly_on_the_ssd(serve)
    ask(server, "a confidential prompt", 20)
    ask(server, "a confidential letter", 10)
    figures = (reply := get(server, "/monitor")).json()
    plan, samples, requests = figures["plan"], figures["samples"], figures["requests"]
    tiers = np.frombuffer(b64decode(figures["experts"]["cells"]), np.uint8) >> 6
    assert np.bincount(tiers).tolist() == [0, 0, plan["ram_slots"], plan["ssd_slots"]]
    total = {key: sum(sample[key] for sample in samples) for key in samples[0]}
    assert (total["written"], total["read"]) == (28, sum(row["prompt"] - row["reused"] for row in requests))
    needs = server.service.runtime.loop.monitor.plan.segments[0].needs
    assert total["ram"] + total["ssd"] == 28 * needs.top_k * sum(needs.expert_sizes) and total["ssd"] > 0
    assert [row["answer"] for row in requests] == [10, 20] and "confidential" not in reply.text


def test_tables_are_read_only_for_a_watcher_and_when_they_have_changed(serve, monkeypatch):
    server, reads, places = serve(ATTENTION, prefill_window=0), [], Tiers.places
    monkeypatch.setattr(Tiers, "places", lambda *args: (reads.append(1), places(*args))[1])
    ask(server, "a")
    assert not reads
    assert get(server, "/monitor").json()["experts"]
    monkeypatch.setattr("outcrop.engine.monitor.LOOK_SECONDS", 0)
    assert get(server, "/monitor").json()["experts"] and reads == [1]


def test_watching_neither_keeps_the_model_loaded_nor_wakes_it(serve, visit):
    supervisor = (server := serve(ATTENTION)).service.runtime.supervisor
    started = time.monotonic()
    page = visit(server)
    expect(page.locator("#tiers")).to_contain_text("RAM")
    supervisor.unload_after(time.monotonic() - started)
    expect(page.locator("#state")).to_contain_text("unloaded")
    assert supervisor.unloaded
    ask(server, "a")
    expect(page.locator("#requests li")).to_have_count(1)


def test_cells_give_lent_slots_to_the_hottest_in_ram():
    slot, ram = np.array([[0, -1, -1, -1]] * 2), np.array([[0, 1, 2, -1]] * 2)
    packed = cells(Places(slot, ram, np.array([[9, 0, 1, 4]] * 2, np.float32)), [1, 0])
    assert (packed >> 6).tolist() == [[0, 2, 1, 3], [0, 2, 2, 3]] and (packed & 63).tolist() == [[63, 0, 21, 42]] * 2


def test_on_a_gpu_a_window_shows_as_lent(gpu):
    with Talker(SMALL, device="cuda", parallel=1, prefill=40, prefill_window=96, expert_cache=48) as talker:
        (roomy,) = talker.scheduler.monitor.plan.segments
        talker.restart(expert_cache=None, vram_budget_gib=(roomy.vram - roomy.needs.frame_bytes(40)) / 2**30)
        monitor, loans = talker.scheduler.monitor, talker.scheduler.loaded.segments[0].loans
        eventually(lambda: talker.inside(lambda _: not talker.scheduler.runner.can_refill))
        talker.send(text(1, 50), until=lambda event: isinstance(event, Progress)).wait()
        lent = monitor.plan.cache_frames - loans.frames
        extra = roomy.needs.layers * len(talker.scheduler.loaded.segments[0].experts.tiers.vacancies)
        assert (
            np.bincount(monitor.experts().ravel() >> 6)[:2].tolist() == [loans.frames + extra, lent] and lent and extra
        )


def test_the_page_draws_it_all(serve, visit):
    server = partly_on_the_ssd(serve)
    page, plan = visit(server), get(server, "/monitor").json()["plan"]
    expect(page.locator("#tiers")).to_contain_text(f"SSD {plan['ssd_slots']} experts")
    ask(server, text(1, 60))
    ask(server, text(1, 60)[:40] + text(2, 9))
    expect(page.locator("#requests li").first).to_contain_text("no checkpoint leaves the nearest conversation after")
    expect(page.locator("#bars p b")).to_have_text(["RAM", "SSD"])
    assert page.locator("#strata .ram").count() and page.locator("#strata .ssd").count()
    page.locator("#map").hover(position={"x": 2, "y": 2})
    expect(page.locator("#cell")).to_contain_text("Layer 0, expert 0: ")
    assert "NaN" not in page.locator("#monitor").inner_html()
    (figures := get(server, "/monitor").json())["plan"]["kv_ram_bytes"] = plan["ram_bytes"] // 10
    page.route("**/monitor", lambda route: route.fulfill(json=figures))
    expect(page.locator("#bars")).to_contain_text("Sparse KV")


def test_each_card_has_a_bar(serve, visit, gpu):
    page = visit(serve(SMALL, device="cuda:0,0", prefill=16, spec=0))
    expect(page.locator("#bars p b")).to_have_text(["VRAM of cuda:0", "VRAM of cuda:0", "RAM"])
    expect(page.locator("#bars p").first).to_contain_text("layers 0 to ")
    assert "NaN" not in page.locator("#monitor").inner_html()


def test_a_model_without_experts_and_a_list_that_only_a_selection_pauses(serve, visit):
    ask(server := serve("llama"), "a")
    expect((page := visit(server)).locator("#requests li")).to_have_count(1)
    assert page.locator("#map").is_hidden() and "NaN" not in page.locator("#monitor").inner_html()
    page.locator("#requests .why").select_text()
    ask(server, "b")
    expect(page.locator("#paused")).to_have_text("Paused while text is selected")
    expect(page.locator("#requests li")).to_have_count(1)
    page.locator("#requests .when").click()
    expect(page.locator("#requests li")).to_have_count(2)
