"""Real servers, and the system's Chromium. Every test also checks that its page stayed at home and met no error."""

import os
import shutil
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright
from support import scripted
from support.cached import ATTENTION, OPTIONS, Talker
from support.converted import tiny_file

from outcrop.api.runtime import Runtime
from outcrop.config import Config, Serving
from outcrop.server.app import Server
from outcrop.server.markdown import route

expect.set_options(timeout=1000 * scripted.PATIENCE)
# An emulated GPU, and the processes that Chromium starts in advance for each window, would double a test's cost.
UNUSED_FEATURES = "SpareRendererForSitePerProcess,WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI"
LEAN = ["--disable-gpu", f"--disable-features={UNUSED_FEATURES}"]


@pytest.fixture(scope="package")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=LEAN, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture(scope="package")
def markdown_worker():
    """All servers share one, since its process is slow to start."""
    return route.Worker()


@pytest.fixture
def serve(markdown_worker, monkeypatch):
    """Starts a server on a model file, or on a tiny model's name. With None it stays loading."""
    monkeypatch.setattr(route, "Worker", lambda: markdown_worker)
    with ExitStack() as opened:

        def start(model, keys=(), **options):
            server = opened.enter_context(Server(Serving(port=0, api_key=keys)))
            if model:
                path = tiny_file(model) if isinstance(model, str) else model
                server.serve(opened.enter_context(closing(Runtime(path, Config(**OPTIONS | options)))))
            return server

        yield start


@pytest.fixture(scope="package")
def idle_monitor():
    with Talker(ATTENTION) as talker:
        yield talker.scheduler.monitor


@pytest.fixture
def engine(idle_monitor, monkeypatch):
    """The class of the scripted scheduler."""
    stand_in = scripted.install(monkeypatch)
    stand_in.monitor = idle_monitor
    return stand_in


@pytest.fixture
def visit(browser, serve):
    context, problems, homes = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), [], []
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
    context.on(
        "request", lambda sent: sent.url.removeprefix("blob:").startswith((*homes,)) or problems.append(sent.url)
    )

    def open_page(server, view="", width=1400, clock=False):
        homes.append(f"{server.url}/")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 850})
        page.on("dialog", lambda dialog: dialog.accept())
        if clock:
            page.clock.install()
        page.goto(f"{server.url}/{view}")
        return page

    yield open_page
    context.close()
    assert not problems


@pytest.fixture
def server(engine, serve, tmp_path):
    """A server on the scripted engine, whose template has reasoning."""
    engine.script = [*b"Fine."]
    thinking = {"tokenizer.chat_template": scripted.CHATML + "{# <think></think> #}"}
    return serve(scripted.write_model(tmp_path / "<b>m.gguf", thinking), max_context=4096)
