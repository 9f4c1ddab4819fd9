"""The system prompt, sampling and the choice of model, and what the page says about the server."""

import threading
from contextlib import closing

from playwright.sync_api import expect
from support import scripted
from support.chat_page import prompt_of, say, wait_for_the_end

from outcrop.api.runtime import Runtime
from outcrop.config import Config


def test_settings_are_kept_and_sent_and_both_limits_are_named(engine, server, visit):
    page = visit(server, "#/chat")
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Top-k")).to_have_attribute("placeholder", "40")
    for label, value in {"System prompt": "Be <b>brief</b>.", "Temperature": "0", "Token limit": "2"}.items():
        page.get_by_label(label).fill(value)
    page.reload()
    expect(say(page, "Hello")).to_contain_text("cut off at the token limit")
    assert prompt_of(engine) == "system\nBe <b>brief</b>.\nuser\nHello\nassistant\n"
    request = engine.latest.runs[-1].request
    assert (request.sampling.temperature, request.sampling.top_k, request.max_tokens) == (0, 40, 2)
    page.get_by_text("New chat").click()
    room = engine.latest.context - len(request.prompt)
    expect(say(page, "Hello" + "x" * (room - 1))).to_contain_text("cut off: the context is full")


def test_what_is_sent_while_the_model_loads_is_answered_when_it_is_ready(engine, serve, visit, tmp_path):
    engine.script = [*b"Fine."]
    server = serve(None)
    page = visit(server)
    answer = say(page, "Early", wait=False)
    for part in (answer, page.locator("#model"), page.locator("#state")):
        expect(part).to_contain_text("The model is loading.")
    with closing(Runtime(scripted.write_model(tmp_path / "late.gguf"), Config())) as runtime:
        server.serve(runtime)
        expect(answer).to_contain_text("Fine.")
        expect(page.locator("#model b")).to_have_text("late.gguf")
        assert len(engine.latest.runs) == 1

        wait_for_the_end(page)
        runtime.supervisor.unload_after(0)
        loaded = threading.Event()

        def load_slowly(*args):
            loaded.wait(scripted.PATIENCE)
            scripted.ScriptedLoop.__init__(*args)

        engine.__init__ = load_slowly
        expect(say(page, "Wake up", wait=False)).to_contain_text("The model is loading.")
        loaded.set()
        expect(answer).to_contain_text("Fine.")


def test_a_model_is_chosen_among_those_on_offer(server, visit):
    states = {"<i>small": "unloaded", "large": "unloaded"}
    waiting = []

    def list_models(route):
        route.fulfill(json={"data": [{"id": name, "status": {"value": state}} for name, state in states.items()]})

    def look_again():
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    page = visit(server)
    expect(page.locator("#model b")).to_have_text("<b>m.gguf")
    expect(page.locator("#choice")).to_be_hidden()
    page.route("**/v1/models", list_models)
    page.route("**/monitor", lambda route: route.fulfill(json={"state": "empty"}))
    page.route("**/v1/chat/completions", lambda route: waiting.append(route))
    look_again()
    page.locator("#choice").select_option("large")
    page.reload()
    for part in ("#model", "#state"):
        expect(page.locator(part)).to_contain_text("No model is loaded.")
    expect(page.locator("#choice option")).to_have_text([*states])
    expect(say(page, "Hello", wait=False)).to_contain_text("The model is loading.")
    states["large"] = "loading"
    look_again()
    expect(page.locator("#model")).to_have_text("largeis loading.")
    states["large"] = "loaded"
    assert waiting[0].request.post_data_json["model"] == "large"
    waiting[0].continue_()
    expect(page.locator(".assistant")).to_contain_text("Fine.")
    expect(page.locator("#model")).to_have_text("large")


def test_a_double_click_sends_and_a_quiet_server_is_reported_and_waited_for(engine, server, visit):
    go_on = threading.Event()
    engine.script = [*b"Half", go_on, *b" and whole"]
    page = visit(server, "#/chat", clock=True)
    page.locator("#input").fill("Hello")
    page.locator("#send").dblclick()
    answer = page.locator(".assistant")
    expect(answer).to_contain_text("Half")
    with page.expect_request("**/v1/models"):
        page.route("**/v1/models", lambda route: None)
        page.clock.fast_forward(6000)
    page.clock.fast_forward(31_000)
    for part in (answer, page.locator("#notices")):
        expect(part).to_contain_text("The server has gone quiet")
    page.unroute_all(behavior="ignoreErrors")
    page.clock.fast_forward(6000)
    expect(page.locator("#notices")).to_be_empty()
    go_on.set()
    wait_for_the_end(page)
    expect(answer).to_contain_text("Half and whole")
    assert len(engine.latest.runs) == 1
