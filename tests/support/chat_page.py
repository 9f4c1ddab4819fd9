"""Drives the web page's chat."""

from playwright.sync_api import expect


def say(page, text, wait=True):
    """Sends a message, and returns its answer's node."""
    page.get_by_label("Message", exact=True).fill(text[:-1])
    page.keyboard.type(text[-1])
    page.keyboard.press("Enter")
    if wait:
        expect(page.locator("#send")).to_have_text("Send")
    return page.locator(".assistant").last


def prompt_of(engine):
    """The scripted engine's latest prompt, without its special tokens."""
    return bytes(token for token in engine.latest.runs[-1].request.prompt if token < 256).decode()


def fill_storage(page):
    page.evaluate("for (let n = 1 << 23; n; n >>= 1) try { localStorage['f' + n] = 'x'.repeat(n) } catch {}")
