"""The chat in a browser, on the real server with a scripted model."""

import json
import threading

import pytest
from playwright.sync_api import expect
from support import scripted
from support.chat_page import delete_latest_chat, fill_storage, prompt_of, say
from support.scripted import PATIENCE, THINK, WAIT

from outcrop.errors import OutcropError


def test_an_answer_streams_with_progress_reasoning_and_speed(engine, server, visit):
    first, second = threading.Event(), threading.Event()
    engine.script = [first, THINK, *"hmm</think>**Caf\u00e9**".encode(), second, *b"\n```py\nif x:\n\ty = '<'\n```"]
    answer = say(page := visit(server, "#/chat"), "Hello", wait=False)
    expect(answer).to_contain_text("Reading the prompt:")
    first.set()
    expect(answer.locator("strong")).to_have_text("Caf\u00e9")
    second.set()
    expect(answer.locator("footer")).to_contain_text("a second · 0 of")
    expect(answer.locator(".keyword")).to_have_text("if")
    answer.locator("figure").get_by_text("Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "if x:\n\ty = '<'"
    assert "hmm" not in answer.inner_text()
    answer.locator("summary").press("Enter")
    expect(answer.get_by_text("hmm")).to_be_visible()
    expect(page.locator("#model b")).to_have_text("<b>m.gguf")


def test_stopping_cancels_and_keeps_what_was_written(engine, server, visit):
    engine.script = [*b"So far.", WAIT]
    page = visit(server, "#/chat")
    for stop in (page.get_by_role("button", name="Stop").click, lambda: page.keyboard.press("Escape")):
        expect(answer := say(page, "Hello", wait=False)).to_contain_text("So far.")
        stop()
        expect(answer).to_contain_text("Stopped")
        assert engine.latest.runs[-1].cancelled.wait(PATIENCE)
    assert "Hello\nassistant\nSo far.\nuser\nHello" in prompt_of(engine)
    expect(say(page, "More", wait=False)).to_contain_text("So far.")
    page.reload()
    expect(page.locator(".assistant").last).to_contain_text("So far.Unfinished")


def test_hostile_text_stays_text(engine, server, visit):
    url = server.url
    tags = [f"<img src={url}/x onerror=alert(1)>", "<script>alert(1)</script>", "<svg onload=alert(1)>", "&lt;"]
    links = [
        "[a](javascript:alert(1))",
        "[b](JaVaScRiPt:1)",
        "[c](data:text/html,x)",
        "[d](//localhost)",
        "[e](/slots)",
    ]
    places = ["{}", "# {}", "- {}", "> {}", "| {} |\n|-|", "**{}**", "```{0}\n{0}\n```"]
    engine.script = [*"\n\n".join([*(at.format(" ".join(tags)) for at in places), *links, f"![f]({url}/x)"]).encode()]
    page, asked = visit(server, "#/chat"), []
    page.on("request", lambda request: asked.append(request.url))
    say(page, tags[0])
    for _ in range(2):  # as it streamed, and from storage
        expect(page.locator("#messages a").last).to_have_text("f")
        said = page.locator("#messages").inner_text()
        assert all(said.count(tag) >= len(places) for tag in tags) and all(link in said for link in links)
        expect(page.locator("#messages :is(img, script, svg, iframe), #title *")).to_have_count(0)
        assert {each.get_attribute("href") for each in page.locator("#messages a").all()} == {f"{url}/x"}
        page.reload()
    assert f"{url}/x" not in asked
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_errors_are_plain_and_can_be_retried(engine, server, visit):
    engine.script = [*b"Half", OutcropError("The disk is gone.")]
    expect(say(page := visit(server), "Hello")).to_contain_text("HalfThe disk is gone.")
    engine.script = [*b"Whole"]
    page.get_by_text("Try again").click()
    expect(page.locator(".assistant .prose").last).to_have_text("Whole")
    assert "Half" not in prompt_of(engine)
    expect(say(page, "x" * 5000)).to_contain_text("The context is full")
    page.context.set_offline(True)
    expect(say(page, "Anyone?")).to_contain_text("The server cannot be reached")
    expect(page.locator("#state")).to_contain_text("The server cannot be reached")
    expect(page.locator(".user")).to_have_count(3)


def test_a_question_that_got_no_answer_takes_in_the_next(engine, server, visit):
    engine.script = [OutcropError("The disk is gone.")]
    say(page := visit(server, "#/chat"), "Hello")
    say(page, "Anyone?")
    assert prompt_of(engine) == "user\nHello\n\nAnyone?\nassistant\n"


def test_conversations_are_kept_across_reloads_and_tabs(server, visit):
    say(page := visit(server, "#/chat"), "First")
    other = visit(server, "#/chat")
    say(page, "Again")
    expect(other.locator(".user")).to_have_text(["First", "Again"])
    page.get_by_text("New chat").click()
    say(page, "Second")
    page.reload()
    expect(page.locator(".user")).to_have_text(["Second"])
    delete_latest_chat(page)
    expect(page.locator("#conversations span")).to_have_text(["First"])
    page.locator(".open").click()
    expect(page.locator(".user")).to_have_text(["First", "Again"])


def test_unreadable_storage_is_reported_and_left_alone(server, visit):
    say(page := visit(server, "#/chat"), "Sound")
    head = {"version": 1, "id": "c", "updated": 0}
    newer = head | {"version": 2, "id": "b", "messages": [{"role": "user", "content": "x"}]}
    bad = {"a": '{"vers', "b": json.dumps(newer), "c": json.dumps(head | {"messages": [None]})}
    bad = {f"outcrop.chat.{key}": value for key, value in bad.items()}
    page.evaluate("bad => { Object.assign(localStorage, bad) }", bad)
    page.reload()
    expect(page.locator("#notices")).to_contain_text("damaged or from a newer Outcrop: 3")
    say(page, "More")
    expect(page.locator(".user")).to_have_text(["Sound", "More"])
    with page.expect_download() as download:
        page.locator("#notices").get_by_text("Download").click()
    assert json.loads(download.value.path().read_text()) == bad


def test_full_storage_is_reported_and_saved_when_there_is_room(server, visit):
    say(page := visit(server, "#/chat"), "Old " * 300)
    fill_storage(page)
    page.get_by_text("New chat").click()
    say(page, "Precious")
    with page.expect_download() as download:
        page.get_by_text("Download them").click()
    assert "Precious" in download.value.path().read_text()
    page.get_by_role("button", name="History").click()
    page.locator("#conversations").get_by_text("Delete").last.click()
    expect(page.locator("#notice-unsaved")).to_have_count(0)
    page.reload()
    expect(page.locator(".user")).to_have_text(["Precious"])


def test_the_page_asks_for_the_key(engine, serve, visit, tmp_path):
    engine.script = [*b"Fine."]
    page = visit(serve(scripted.write_model(tmp_path / "m.gguf"), keys=("secret",)))
    for key, said in ("wrong", "--api-key"), ("secret", "refused"):
        expect(page.get_by_role("dialog")).to_contain_text(said)
        page.get_by_label("API key", exact=True).fill(key)
        page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("m.gguf")
    page.reload()
    expect(say(page, "Hello")).to_contain_text("Fine.")


def test_a_phone_shows_one_view_that_fits_and_keeps_its_theme(engine, server, visit):
    engine.script = [*b"w" * 200, *b"\n```\n", *b"x" * 200, *b"\n```\n", *b"|wide" * 30, 10, *b"|-" * 30]
    say(page := visit(server, width=360), "y" * 200)
    overflowing = "[...document.querySelectorAll('html, #scroll, #monitor')].some(e => e.scrollWidth > e.clientWidth)"
    assert page.locator("#monitor").is_hidden() and not page.evaluate(overflowing)
    page.get_by_role("link", name="Monitor").press("Enter")
    expect(page.locator("#map")).to_be_visible()
    assert page.locator("#chat").is_hidden() and not page.evaluate(overflowing)
    page.get_by_label("Switch between light and dark").press("Enter")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(27, 24, 22)")
