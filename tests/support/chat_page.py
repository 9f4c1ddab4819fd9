"""Drives the web page's chat."""


def wait_for_the_end(page):
    """This looks at every frame. `expect` would look ever more seldom, and waste most of a second."""
    page.wait_for_function("() => document.getElementById('send').textContent === 'Send'")


def click_in(node, label):
    node.get_by_role("button", name=label, exact=True).click()


def delete_latest_chat(page):
    click_in(page, "History")
    click_in(page.locator("#conversations li").first, "Delete")


def say(page, text, wait=True):
    """Sends a message, and returns its answer's node."""
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    if wait:
        wait_for_the_end(page)
    return page.locator(".assistant").last


def prompt_of(engine):
    """The scripted engine's latest prompt, without its special tokens."""
    return bytes(token for token in engine.latest.runs[-1].request.prompt if token < 256).decode()


def fill_storage(page):
    page.evaluate("for (let n = 1 << 23; n; n >>= 1) try { localStorage['f' + n] = 'x'.repeat(n) } catch {}")
