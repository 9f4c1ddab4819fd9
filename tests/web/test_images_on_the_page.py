"""Images that are pasted or dropped on the chat."""

import base64
import io

import pytest
from playwright.sync_api import expect
from support import seeing
from support.chat_page import click_in, say

from outcrop import system

GIVE = """([kind, data, type]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "shot", { type }));
    const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
    const event = kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options);
    document.getElementById("input").dispatchEvent(event);
}"""
COUNT_STORED = """() => new Promise((resolve) => {
    indexedDB.open("outcrop.images.1").onsuccess = ({ target }) => {
        target.result.transaction("images").objectStore("images").count().onsuccess = (e) => resolve(e.target.result);
    };
})"""


def give(page, kind, file_format="PNG", data=None):
    file = io.BytesIO()
    seeing.picture(ord(file_format[0]), (128, 128)).save(file, file_format)
    page.evaluate(GIVE, [kind, base64.b64encode(data or file.getvalue()).decode(), f"image/{file_format.lower()}"])


def stored_embeddings():
    return list((system.home() / "conversations").glob("images/*"))


@pytest.fixture
def seeing_server(serve):
    server = serve(seeing.folder_of("qwen35moe") / "model.gguf", max_context=256)
    server.service.runtime.sampling = server.service.runtime.sampling.updated({"temperature": 0})
    return server


def test_images_are_sent_outlast_a_reload_and_go_with_their_conversation(seeing_server, visit):
    page = visit(seeing_server, "#/chat")
    for count, (kind, file_format) in enumerate([("paste", "PNG"), ("drop", "BMP"), ("drop", "GIF")], 1):
        give(page, kind, file_format)
        expect(page.locator("#attachments img")).to_have_count(count)
    page.get_by_role("button", name="Remove").last.click()
    assert page.evaluate(COUNT_STORED) == 2
    page.reload()
    expect(page.locator("#attachments img")).to_have_count(2)
    expect(say(page, "What?")).to_contain_text("0 of 145 prompt tokens reused")  # Each image has 64 of them.
    click_in(page.locator(".question"), "Edit")
    page.locator("#edited").fill("Why?")
    click_in(page, "Save and send")
    expect(page.locator(".assistant").last).to_contain_text("of 144 prompt tokens reused")
    page.reload()
    expect(page.locator("#attachments img")).to_have_count(0)
    expect(page.locator(".user img").last).to_have_js_property("naturalWidth", 128)
    page.get_by_role("button", name="History").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.path().read_text().count("data:image/") == 2
    assert len(stored_embeddings()) == 2
    with page.expect_response("**/cache/erase"):
        click_in(page.locator("#conversations"), "Delete")
    assert page.evaluate(COUNT_STORED) == 0 and not stored_embeddings()


def test_what_cannot_be_sent_is_not_attached(seeing_server, serve, visit):
    page = visit(seeing_server, "#/chat")
    give(page, "drop", data=b"no image")
    expect(page.locator("#notices")).to_contain_text("shot is not an image")
    page = visit(serve("llama"), "#/chat")
    give(page, "paste")
    expect(page.locator("#notices")).to_contain_text("This model reads only text")
    expect(page.locator("#attachments img")).to_have_count(0)
