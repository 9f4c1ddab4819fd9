"""Editing, copying and deleting messages, and deleting a conversation from the server too."""

import json

from playwright.sync_api import expect
from support.cached import ATTENTION
from support.chat_page import click_in, delete_latest_chat, prompt_of, say, wait_for_the_end
from support.waiting import eventually

SHOWN = ".user, #messages > .assistant > .prose"


def edit(page, article, text):
    click_in(article, "Edit")
    page.locator("#edited").fill(text)
    page.locator("#save-edit").click()


def test_an_oversized_paste_is_mended_and_any_message_can_be_changed(engine, server, visit):
    page = visit(server, "#/chat")
    questions = page.locator(".question")
    say(page, "First")
    expect(say(page, "x" * 5000)).to_contain_text("The context is full: this conversation has 5,0")
    edit(page, questions.last, "Second")
    expect(page.locator(SHOWN)).to_have_text(["First", "Fine.", "Second", "Fine."])
    wait_for_the_end(page)
    say(page, "y" * 5000)
    click_in(questions.last, "Delete")
    edit(page, questions.first, "*One*")
    edit(page, page.locator(".assistant").first, "Mine.")
    click_in(questions.first, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == "*One*"
    click_in(page.locator(".assistant").last, "Delete")
    page.reload()
    expect(page.locator(SHOWN)).to_have_text(["*One*", "Mine.", "Second", ""])
    click_in(page.locator(".assistant").last, "Delete")  # This is the attempt that found the context full.
    click_in(questions.last, "Answer it")
    expect(page.locator(SHOWN)).to_have_text(["*One*", "Mine.", "Second", "Fine."])
    assert prompt_of(engine) == "user\n*One*\nassistant\nMine.\nuser\nSecond\nassistant\n"
    kept = page.evaluate("JSON.stringify(localStorage)")
    assert not [text for text in ("xxx", "yyy", "First") if text in kept]


def test_an_unsaved_edit_outlasts_a_reload_and_its_message(server, visit):
    page = visit(server, "#/chat")
    say(page, "First")
    say(page, "Second")
    page.locator("#input").fill("Draft")
    click_in(page.locator(".question").first, "Edit")
    page.locator("#edited").fill("Precious")
    page.reload()
    expect(page.locator("#edited")).to_have_value("Precious")
    other = visit(server, "#/chat")
    click_in(other.locator(".question").first, "Delete")
    expect(page.locator(".user")).to_have_text(["Second"])
    page.locator("#save-edit").click()
    expect(page.locator("#input")).to_have_value("Draft\n\nPrecious")


def test_a_deleted_conversation_is_erased_from_the_server_even_later(serve, visit):
    server = serve(ATTENTION, max_context=128, parallel=3)
    slots = server.service.runtime.slots

    def cached():
        return sum(slot.tokens > 0 for slot in slots.list())

    page = visit(server, "#/chat")
    say(page, "A secret")
    eventually(lambda: "handle" in page.evaluate("JSON.stringify(localStorage)"))
    assert cached() == 1
    page.route("**/cache/erase", lambda route: route.abort())
    delete_latest_chat(page)
    expect(page.locator("#notices")).to_contain_text("still in the server's cache")
    assert cached() == 1 and "secret" not in page.evaluate("JSON.stringify(localStorage)")
    page.unroute("**/cache/erase")
    page.reload()
    page.wait_for_function("() => !localStorage.length")
    assert cached() == 0

    say(page, "One from the first release")
    messages = [{"role": "user", "content": "One from the first release"}, {"role": "assistant", "content": "Yes"}]
    old = json.dumps({"version": 1, "id": "old", "updated": 2**50, "messages": messages})
    page.evaluate("chat => { localStorage['outcrop.chat.old'] = chat }", old)
    assert cached() == 1
    with page.expect_response("**/cache/erase"):
        delete_latest_chat(page)
    assert cached() == 0
