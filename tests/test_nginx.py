"""The configuration in docs/cluster.md, run by nginx in front of three real servers with scripted engines."""

import json
import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest
from support import scripted
from support.apis import APIS, body
from support.waiting import eventually

from outcrop.api.runtime import Runtime
from outcrop.config import Config, Serving
from outcrop.server.app import Server

MANUAL = Path(__file__).parents[1] / "docs/cluster.md"
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
NAME = "llm.example.com"  # only ever a Host header
CONVERSATIONS = range(30)  # ports are hashed too, and one server gets none of 30 once in about 50,000 runs

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


class Cluster:
    def __init__(self, folder, stack):
        model = scripted.write_model(folder / "m.gguf")
        self.servers = []
        self.engines = []
        for _ in range(3):
            server = stack.enter_context(Server(Serving(port=0, allow_host=(NAME,))))
            self.servers.append(server)
            runtime = Runtime(model, Config(quiet=True), open_loop=scripted.stand_in(script=b"ok"))
            server.serve(stack.enter_context(closing(runtime)))
            self.engines.append(runtime.loop)
        addresses = (server.url.removeprefix("http://") for server in self.servers)
        block = re.search(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
        block, count = re.subn(r"(?<=server )[\d.]+:8080", lambda _: next(addresses), block)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        block, listens = re.subn("listen 8000", f"listen 127.0.0.1:{port}", block)
        assert (count, listens) == (3, 1)
        scratch = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {scratch}\n{block} }}"
        (folder / "nginx.conf").write_text(main)
        nginx = stack.enter_context(subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]))
        stack.callback(nginx.kill)
        eventually(lambda: nginx.poll() is not None or (folder / "pid").exists())
        assert nginx.poll() is None
        how = {"headers": {"Host": f"{NAME}:8000"}, "trust_env": False, "timeout": scripted.PATIENCE}
        self.client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", **how))

    def ask(self, path, sent, headers=None):
        """Which server answered."""
        before = [len(engine.runs) for engine in self.engines]
        response = self.client.post(path, json=sent, headers=headers)
        assert response.status_code == 200, response.text
        (index,) = [i for i, engine in enumerate(self.engines) if len(engine.runs) > before[i]]
        return index

    def homes(self):
        return [self.ask(APIS["chat"], body("chat"), {"x-session-id": f"s{n}"}) for n in CONVERSATIONS]


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield Cluster(tmp_path, stack)


def history(opening, turn, keys=("role", "content")):
    later = [{"role": "assistant", "content": "ok"}, {"role": "user", "content": f"turn {turn}"}] * turn
    return [{key: message[key] for key in keys} for message in [{"role": "user", "content": opening}, *later]]


def ask(api, messages, headers=None, **fields):
    return APIS[api], body(api, messages, **fields), headers


# Given a conversation and a turn. Where a client names its session, the text says nothing of the conversation.
CLIENTS = {
    "claude code": lambda n, turn: ask("messages", history(f"{turn}", 0), {"x-claude-code-session-id": f"s{n}"}),
    "opencode": lambda n, turn: ask("chat", history(f"{turn}", 0), {"x-session-id": f"s{n}"}),
    "codex": lambda n, turn: ask("responses", history(f"{turn}", 0), prompt_cache_key=f"s{n}"),
    "chat app": lambda n, turn: ask("chat", history(f'Is "prompt_cache_key": "x" {{é}}\n{n}?', turn)),
    "content first": lambda n, turn: ask("chat", history(f'Say "{n}"', turn, ("content", "role"))),
    "parts": lambda n, turn: ask("messages", history([{"type": "text", "text": f"{n}"}], turn)),
}


def test_conversations_spread_and_stay(cluster):
    for name, request in CLIENTS.items():
        first, second = ([cluster.ask(*request(n, turn)) for n in CONVERSATIONS] for turn in (0, 1))
        assert (name, set(first), second) == (name, {0, 1, 2}, first)
    assert len({cluster.ask("/completion", {"prompt": f"{n}"}) for n in range(10)}) == 1


def test_a_long_body_keeps_its_key(cluster):
    padding = {"metadata": {"padding": 'a "quoted" line\n' * 100_000}}
    for n in range(10):
        path, sent, _ = CLIENTS["codex"](n, 0)
        assert cluster.ask(path, padding | sent) == cluster.ask(path, sent)


def test_the_web_page_is_let_in(cluster):
    assert "Outcrop" in cluster.client.get("/").text
    cluster.ask(APIS["chat"], body("chat"), {"Origin": f"http://{NAME}:8000"})


def test_an_answer_streams_and_stops_when_its_client_leaves(cluster):
    for engine in cluster.engines:
        engine.script = [*b"a", scripted.WAIT]
    with cluster.client.stream("POST", "/completion", json={"prompt": "hi", "stream": True}) as response:
        event = next(line for line in response.iter_lines() if line.startswith("data: "))
        assert json.loads(event.removeprefix("data: "))["content"] == "a"
    (run,) = [run for engine in cluster.engines for run in engine.runs]
    assert run.cancelled.wait(scripted.PATIENCE)


@pytest.mark.parametrize("fault", ["down", "draining"])
def test_only_a_failed_servers_conversations_move(cluster, fault):
    before = cluster.homes()
    if fault == "down":
        cluster.servers[before[0]].__exit__()
    else:
        cluster.servers[before[0]].drain()
    after = cluster.homes()
    assert [a != b for a, b in zip(before, after, strict=True)] == [home == before[0] for home in before]
    assert cluster.homes() == after


def test_a_whole_answer_starts_again_when_its_server_dies(cluster):
    home = cluster.ask(APIS["chat"], body("chat"))
    cluster.engines[home].script = [scripted.WAIT]
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(cluster.client.post, APIS["chat"], json=body("chat"))
        eventually(lambda: len(cluster.engines[home].runs) == 2)
        uvicorn = cluster.servers[home]._server  # noqa: SLF001 - No server has a door through which to make it die.
        (connection,) = uvicorn.server_state.connections
        connection.transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)  # all that nginx sees of a death
    assert answer.result().json()["choices"][0]["message"]["content"] == "ok"
