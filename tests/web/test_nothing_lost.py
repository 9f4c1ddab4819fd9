"""The chat keeps what the user and the model wrote, whatever tabs, reloads and a dead server do."""

import json
import random
import threading
from operator import itemgetter
from pathlib import Path
from unittest.mock import ANY

import pytest
from playwright.sync_api import expect
from support.chat_page import click_in, delete_latest_chat, fill_storage, prompt_of, say, wait_for_the_end
from support.scripted import PATIENCE, WAIT

from outcrop.errors import OutcropError

# This is the whole localStorage of a browser that used the page of release da9a208.
FORMAT_1 = Path(__file__).with_name("storage-format-1.json")
CROSSING_TABS = Path(__file__).with_name("crossing-tabs.js")


def stored(page):
    """The messages' texts, for each stored conversation."""
    entries = page.evaluate("Object.entries(localStorage)")
    chats = [json.loads(text) for key, text in entries if key.startswith("outcrop.chat.")]
    return [[message["content"] for message in chat["messages"]] for chat in chats]


def open_history(page):
    page.get_by_role("button", name="History").click()


@pytest.fixture
def half_answered(engine, server, visit):
    """A page whose answer stands at "Half", and a function that lets it end as "Half and whole"."""
    go_on = threading.Event()
    engine.script = [*b"Half", go_on, *b" and whole"]
    page = visit(server, "#/chat")
    expect(say(page, "First", wait=False)).to_contain_text("Half")
    engine.script = [*b"Fine."]

    def finish():
        go_on.set()
        wait_for_the_end(page)

    yield page, finish
    go_on.set()


@pytest.fixture
def deaf_tab(server, visit):
    """Opens a tab that misses other tabs' changes, as one does that the browser has frozen."""

    def open_tab():
        page = visit(server, "#/chat")
        page.add_init_script("addEventListener('storage', (event) => event.stopImmediatePropagation())")
        page.reload()
        return page

    return open_tab


def test_a_row_of_the_history_that_was_listed_during_an_answer_has_all_of_it(engine, half_answered):
    page, finish = half_answered
    open_history(page)
    finish()
    with page.expect_download() as download:
        page.locator("#conversations").get_by_text("Download").click()
    assert "Half and whole" in download.value.path().read_text()
    page.locator(".open").click()
    say(page, "Second")
    assert stored(page) == [["First", "Half and whole", "Second", "Fine."]]
    assert "Half and whole" in prompt_of(engine)


def test_two_tabs_keep_each_others_turns(server, visit, half_answered):
    page, finish = half_answered
    other = visit(server, "#/chat")
    say(other, "Second")
    finish()
    for tab in (page, other):
        expect(tab.locator(".user, .assistant > .prose")).to_have_text(["First", "Half and whole", "Second", "Fine."])
    assert stored(other) == [["First", "Half and whole", "Second", "Fine."]]


def test_a_tab_that_missed_a_turn_does_not_erase_it(server, visit, deaf_tab):
    page = visit(server, "#/chat")
    say(page, "First")
    other = deaf_tab()
    say(page, "Second")
    say(other, "Third")
    assert stored(other) == [["First", "Fine.", "Second", "Fine.", "Third", "Fine."]]


def test_tabs_whose_writes_cross_lose_nothing_and_revive_nothing(serve, visit):
    page = visit(serve(None), "openapi.json")  # Any document of the server's will do, if it does not run the chat.
    page.evaluate(f"() => {{ {CROSSING_TABS.read_text()} }}")
    for seed in range(40):
        rng = random.Random(seed)
        result = page.evaluate("choices => play(choices)", [[rng.random(), rng.random()] for _ in range(300)])
        assert result["stored"].keys() == result["written"].keys(), seed
        for chat_id, messages in result["stored"].items():
            kept = [message for message in messages if not message.get("deleted")]
            assert sorted(kept, key=itemgetter("id")) == sorted(result["written"][chat_id], key=itemgetter("id")), seed
            originals = [message for message in messages if "replaces" not in message]
            questions, answers = originals[::2], originals[1::2]
            assert [each["id"] for each in questions] == [each.get("questionId") for each in answers], seed


def test_a_deleted_conversation_stays_deleted(engine, server, visit, deaf_tab):
    engine.script = [*b"Half", WAIT]
    writing = visit(server, "#/chat")
    expect(say(writing, "Secret", wait=False)).to_contain_text("Half")
    first_run = engine.latest.runs[0]
    watching, deaf, deleting = visit(server, "#/chat"), deaf_tab(), visit(server, "#/chat")
    delete_latest_chat(deleting)
    engine.script = [*b"Fine."]
    say(deaf, "From a deaf tab")
    say(watching, "From a watching tab")
    assert sorted(stored(watching)) == [["From a deaf tab", "Fine."], ["From a watching tab", "Fine."]]
    wait_for_the_end(writing)
    expect(writing.locator("#messages")).to_be_empty()
    assert first_run.cancelled.wait(PATIENCE)
    assert "Secret" not in writing.evaluate("JSON.stringify(localStorage)")


def test_a_reloaded_tab_does_not_let_another_revive_a_deleted_conversation(server, visit, deaf_tab):
    deaf = deaf_tab()
    say(deaf, "Secret")
    reloaded = deaf_tab()
    expect(reloaded.locator(".user")).to_have_text("Secret")
    reloaded.evaluate("localStorage.clear()")
    reloaded.reload()
    say(reloaded, "New")
    say(deaf, "Another")
    assert sorted(stored(deaf)) == [["Another", "Fine."], ["New", "Fine."]]


@pytest.mark.parametrize("failure", ["unreachable", "midway"])
def test_trying_again_in_vain_keeps_the_answer(engine, server, visit, failure):
    page = visit(server, "#/chat")
    say(page, "First")
    engine.script = [*b"Half", OutcropError("The disk is gone.")]
    page.context.set_offline(failure == "unreachable")
    page.get_by_text("Try again").click()
    expect(page.locator(".error").last).not_to_be_empty()
    assert "Fine." in page.locator("#messages").inner_text()
    page.context.set_offline(False)
    page.reload()
    expect(page.get_by_text("Fine.")).to_be_visible()
    say(page, "Second")
    assert prompt_of(engine) == "user\nFirst\nassistant\nFine.\nuser\nSecond\nassistant\n"


def test_an_answer_that_another_has_replaced_can_still_be_read(engine, server, visit):
    page = visit(server, "#/chat")
    say(page, "First")
    engine.script = [*b"Better", WAIT]
    page.get_by_text("Try again").click()
    expect(page.get_by_text("Better")).to_be_visible()
    assert prompt_of(engine) == "user\nFirst\nassistant\n"
    page.reload()
    expect(page.get_by_text("Better")).to_be_visible()
    expect(page.get_by_text("Fine.")).to_be_hidden()
    page.get_by_text("Earlier answer").click()
    expect(page.get_by_text("Fine.")).to_be_visible()


def test_a_draft_outlasts_a_reload_and_its_tab_until_it_is_sent(server, visit):
    page, other = visit(server, "#/chat"), visit(server, "#/chat")
    say(page, "First")
    page.locator("#input").fill("Half a\nthought")
    say(other, "A later conversation")
    other.locator("#input").fill("Another draft")
    page.reload()
    expect(page.locator("#input")).to_have_value("Half a\nthought")
    expect(page.locator(".user")).to_have_text(["First"])

    other.close(run_before_unload=True)
    page.wait_for_function("() => JSON.stringify(localStorage).includes('Another draft')")
    heir = visit(server, "#/chat")
    expect(heir.locator("#input")).to_have_value("Another draft")
    heir.locator("#send").click()
    expect(heir.locator(".user")).to_have_text(["A later conversation", "Another draft"])
    heir.reload()
    expect(heir.locator(".user")).to_have_count(2)
    expect(heir.locator("#input")).to_have_value("")


def test_closing_asks_first_if_there_is_no_room_for_the_draft(server, visit):
    page = visit(server, "#/chat")
    page.locator("#input").press_sequentially("Unsent")
    asks = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    assert not page.evaluate(asks)
    fill_storage(page)
    assert page.evaluate(asks)


def test_conversations_of_format_1_open_whole_and_go_on(engine, server, visit):
    entries = json.loads(FORMAT_1.read_text())
    chats = [json.loads(text) for key, text in entries.items() if key.startswith("outcrop.chat.")]
    page = visit(server, "#/chat")
    page.evaluate("entries => { Object.assign(localStorage, entries) }", entries)
    page.reload()
    assert len(chats) == 2
    for chat in chats:
        open_history(page)
        page.locator(".open", has_text=chat["messages"][0]["content"].split("\n")[0]).click()
        articles = page.locator("article")
        expect(articles).to_have_count(len(chat["messages"]))
        for article, message in zip(articles.all(), chat["messages"], strict=True):
            if message.get("reasoning"):
                article.locator("summary").click()
            for part in ("content", "reasoning", "note", "error"):
                expect(article).to_contain_text(message.get(part, ""))
        say(page, "And then?")
        assert all(message["content"] in prompt_of(engine) for message in chat["messages"])
        kept = json.loads(page.evaluate("key => localStorage[key]", f"outcrop.chat.{chat['id']}"))
        assert kept["messages"][:-2] == [{"id": ANY} | message for message in chat["messages"]]
    click_in(page.locator(".question").first, "Delete")
    page.reload()
    expect(page.locator(".user")).to_have_text([chat["messages"][2]["content"], "And then?"])
    expect(page.locator("#notices")).to_be_empty()
