"""Soaks a server on loopback through its HTTP routes, and checks each reply against a cold twin's.

    python benchmarks/soak.py MODEL [--minutes 30] [--requests 2000] [--clients 8] [--seed 0] [--alone] [serve's flags]

Clients continue, fork and edit conversations, send answers back changed, type plain text, hang up, and save, restore
and erase slots. The server is stopped and started again after a tenth of the time, and killed before the last tenth.

It fails on a hang, an error, a reply that differs, a text whose tokens the cache changed, an erased conversation that
is reused, one that a restart loses, or growth in RAM, VRAM, threads or file handles between the two restarts.

The budgets are too small for the conversations, so that these keep losing their slots, their RAM and their files. They
suit a tiny model: raise --cache-ram and --cache-spill-mib for a larger one. Comparing needs --deterministic, under
which a GPU leaves no expert to the CPU. --alone has no twin, and so soaks the default mode.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import httpx
from common import vram_mib

PATIENCE = 120  # So many seconds of silence count as a hang.
IDLE_SECONDS = 5
SLOTS = 3
WARM = ["--max-context=1536", f"--parallel={SLOTS}", "--cache-ram=8", "--cache-spill-mib=24", "--prompt-cache-root=64"]
WARM += ["--prefill=32", "--prefill-window=128", "--spec=3"]
COLD = ["--max-context=1536", "--parallel=1", "--prompt-cache=0", "--spec=0", "--deterministic"]
MAX_GROWTH = {"rss_mib": 16, "vram_mib": 4, "threads": 0, "handles": 0}
MAX_CHAT_BYTES = 900
MARKER_TOKENS = 24  # A turn's opening has at most so many tokens, even if each byte is one.

# Every model gets this template, since the synthetic one has none.
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "<|im_start|>assistant\n"
ROUTES = "/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions", "/completion"
TEXT_FIELDS = {"content", "text", "delta", "reasoning_content", "thinking", "tokens", "token_logprobs", "logprob"}
SUMMED = "prompt_n", "cache_n", "draft_n", "draft_n_accepted", "expert_pcie_bytes", "expert_refill_bytes"
WORDS = ["Hello", "world", "the", "and", "of", "experts", "with", "for", "rock", "é", "\n"]
# Answers are held to a few digits. A random model then repeats itself, so that drafts are both right and wrong.
DIGITS_ONLY = [[digit, 100] for digit in "123"]
MOVES = {"continue": 45, "rewrite": 15, "fork": 10, "edit": 10, "type": 10, "slot": 10}  # The numbers are weights.


@dataclass
class Server:
    http: httpx.Client
    pid: int

    def ask(self, route, body, lines=None):
        """The reply or its events. With `lines`, it hangs up after so many."""
        with self.http.stream("POST", route, json=body) as reply:
            assert reply.status_code == 200, (route, reply.status_code, reply.read())
            if not body.get("stream"):
                return [json.loads(reply.read())]
            events = []
            for number, line in enumerate(reply.iter_lines()):
                if number == lines:
                    break
                if line.startswith("data: {"):
                    events.append(json.loads(line.removeprefix("data: ")))
        assert not any(event.get("error") or event.get("type") == "response.failed" for event in events), events
        return events

    def reused(self, messages, slot=-1):
        body = {"prompt": rendered(messages), "n_predict": 4, "logit_bias": DIGITS_ONLY, "id_slot": slot}
        (reply,) = self.ask("/completion", body)
        return reply["timings"]["cache_n"]

    def count(self, text):
        (reply,) = self.ask("/tokenize", {"content": text, "add_special": True})
        return len(reply["tokens"])

    def act(self, action, slot):
        """Returns whether it was done. A slot may be busy or empty, and the file may not exist yet."""
        status = self.http.post(f"/slots/{slot}?action={action}", json={"filename": "slot"}).status_code
        assert status in (200, 400), (action, status)
        return status == 200

    def wait_until_idle(self):
        deadline = time.monotonic() + PATIENCE
        while any(slot["is_processing"] for slot in self.http.get("/slots").json()):
            assert time.monotonic() < deadline, "A slot stays busy without a client."
            time.sleep(0.05)

    def usage(self):
        process = Path(f"/proc/{self.pid}")
        status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        return {
            "rss_mib": round(int(status["VmRSS"].split()[0]) / 1024, 1),
            "vram_mib": vram_mib(self.pid),
            "threads": int(status["Threads"]),
            "handles": len(list((process / "fd").iterdir())),
        }

    def cpu_seconds(self):
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def serving(model, flags, folder, stop=signal.SIGTERM):
    folder.mkdir(exist_ok=True)
    template = folder / "template"
    template.write_text(CHATML)
    command = [sys.executable, "-m", "outcrop", "serve", "--port=0", "--threads=1", "--quiet"]
    command += [f"--model={model}"] if model else []
    command += ["--sse-ping-interval=0", f"--chat-template-file={template}"]
    command += [f"--cache-dir={folder}/cache", f"--slot-save-path={folder}", *flags]
    log = folder / "log"
    # No connection is kept, so that a server at rest has the same handles every time.
    limits = httpx.Limits(max_keepalive_connections=0)
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as child:
        try:
            while not (found := re.search(r"Listening.* (http\S+)", log.read_text())):
                assert child.poll() is None, "The server did not start."
                time.sleep(0.2)
            with httpx.Client(base_url=found[1], trust_env=False, timeout=PATIENCE, limits=limits) as http:
                while http.get("/health").status_code == 503:
                    time.sleep(0.2)
                yield Server(http, child.pid)
            child.send_signal(stop)
            assert child.wait(PATIENCE) == 0 or stop == signal.SIGKILL, "The server did not stop cleanly."
            assert "Traceback" not in log.read_text(), "The server logged a traceback."
        except Exception:
            print(log.read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            child.kill()


def found_in(value, names):
    """The plain values of every field with one of these names, at any depth."""
    if isinstance(value, list):
        return [each for item in value for each in found_in(item, names)]
    if not isinstance(value, dict):
        return []
    found = []
    for name, item in value.items():
        if name in names:
            items = item if isinstance(item, list) else [item]
            found += [each for each in items if isinstance(each, str | int | float)]
        found += found_in(item, names)
    return found


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def message(role, content):
    return {"role": role, "content": content}


def system_message(number):
    return message("system", words(random.Random(number), 70))


def rendered(messages):
    turns = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    return turns + "<|im_start|>assistant\n"


def compose(rng, route, messages):
    body = {"stream": rng.random() < 0.6, "max_tokens": rng.choice([1, 8, 24, 60]), "seed": rng.randrange(1000)}
    body |= {"temperature": rng.choice([0, 1]), "logit_bias": DIGITS_ONLY}
    if rng.random() < 0.2:
        body["stop"] = ["3213"]
    if route == "/v1/messages":
        return body | {"system": messages[0]["content"], "messages": messages[1:]}
    if route == "/v1/responses":
        return body | {"input": messages}
    if route == "/v1/chat/completions":
        grammar = {"grammar": 'root ::= ("1" [23])+'} if rng.random() < 0.3 else {}
        return body | grammar | {"messages": messages, "logprobs": True, "top_logprobs": 2}
    body |= {"prompt": rendered(messages), "cache_prompt": rng.random() < 0.9}
    if route == "/completion":
        return body | {"n_probs": 2, "id_slot": rng.choice([-1, -1, 0, 2])}
    return body | {"logprobs": 1, "echo": len(messages) < 3 and rng.random() < 0.3}


class Client:
    """Owns three conversations, which outlast the server's restarts. One thread at a time may call it."""

    def __init__(self, seed, cold):
        self.seen = Counter()
        self._rng = random.Random(seed)
        self._cold = cold
        self._chats = [[] for _ in range(3)]

    def take_turn(self, warm):
        rng = self._rng
        (move,) = rng.choices(list(MOVES), list(MOVES.values()))
        if move == "type":
            self._type(warm)
            return
        chat, other = rng.sample(self._chats, 2)
        if not chat or len(json.dumps(chat)) > MAX_CHAT_BYTES:
            chat[:] = [system_message(rng.randrange(3))]
        elif move == "rewrite":
            chat[-1] = message("assistant", words(rng, 3) + ".")
            self.seen["rewrites"] += 1
        elif move == "fork":
            other[:] = chat
            self.seen["forks"] += 1
        elif move == "edit":
            del chat[rng.randrange(1, len(chat), 2) :]
            self.seen["edits"] += 1
        elif move == "slot":
            action = rng.choice(["save", "restore", "erase"])
            if warm.act(action, rng.randrange(SLOTS)):
                self.seen[f"slot_{action}s"] += 1
            assert warm.http.get("/metrics").is_success
        self._converse(warm, chat)

    def _converse(self, warm, chat):
        rng = self._rng
        chat.append(message("user", words(rng, rng.choice([2, 10, 40]))))
        route = rng.choice(ROUTES)
        body = compose(rng, route, chat)
        if rng.random() < 0.2:
            warm.ask(route, body | {"stream": True, "return_progress": True, "max_tokens": 300}, rng.randrange(12))
            self.seen["disconnects"] += 1
        events = self._answer(warm, route, body)
        digits = "".join(each for each in found_in(events, {"content", "text"}) if str(each).isdigit())
        chat.append(message("assistant", digits[:60] or "1"))

    def _type(self, warm):
        """Sends a plain text at each of its last keystrokes, as an editor's completion does."""
        text = words(self._rng, 4) + " experts"
        for end in range(len(text) - 2, len(text) + 1):
            body = {"prompt": text[:end], "n_predict": 2, "temperature": 0, "logit_bias": DIGITS_ONLY}
            (reply,) = self._answer(warm, "/completion", body)
            assert reply["tokens_evaluated"] == warm.count(text[:end]), f"The cache changed {text[:end]!r}."
        self.seen["typed_texts"] += 1

    def _answer(self, warm, route, body):
        events = warm.ask(route, body)
        said = found_in(events, TEXT_FIELDS)
        assert said or "stop" in body, (route, body)
        if self._cold:
            expected = found_in(self._cold.ask(route, body | {"id_slot": -1}), TEXT_FIELDS)
            assert "".join(map(str, said)) == "".join(map(str, expected)), (route, body, said, expected)
            self.seen["compared"] += 1
        self.seen.update({name: found_in(events, {name})[-1] for name in SUMMED}, answers=1)
        return events


def private_chat(server, rng):
    """Holds a conversation that nobody shares in slot 0, with a fork and changed answers. Returns both its ends."""
    opening = [system_message(0), message("user", f"{rng.getrandbits(30)} {words(rng, 60)}")]
    fork, chat = ([*opening, message("assistant", "Yes."), message("user", words(rng, 20))] for _ in range(2))
    for messages in (opening, fork, chat):
        server.reused(messages, slot=0)
    return fork, chat


def check_erased(server, chat):
    shared = server.count(rendered(chat[:1])) + MARKER_TOKENS
    assert server.reused(chat) <= shared, "An erased conversation was reused."


def check_kept(server, chat):
    following = [*chat, message("assistant", "Changed."), message("user", "And?")]
    assert server.reused(following) >= server.count(rendered(chat)) - MARKER_TOKENS, "A restart lost a conversation."


def erased_chat(server, rng):
    fork, _ = private_chat(server, rng)
    assert server.act("erase", 0), "An idle slot could not be erased."
    return fork


def soak(server, clients, seconds, pause):
    """All clients send at once, so that they contend. Returns what the server used at rest after each such round."""
    samples = []
    end = time.monotonic() + seconds
    with ThreadPoolExecutor(len(clients)) as pool:
        while time.monotonic() < end:
            due = time.monotonic() + pause
            list(pool.map(lambda client: client.take_turn(server), clients))
            server.wait_until_idle()
            time.sleep(max(due - time.monotonic(), 0.1))
            samples.append(server.usage())
    return samples


def floors(samples, name):
    """The least of each quarter. A leak raises it, while a thread or a buffer that comes and goes does not."""
    quarter = len(samples) // 4
    assert quarter, "The soak was too short to measure growth. Raise --minutes or --requests."
    return [min(each[name] for each in samples[number * quarter :][:quarter]) for number in range(4)]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=30, help="of requests, without the time for loading")
    parser.add_argument("--requests", type=int, default=2000, help="at most so many turns, spread over that time")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--alone", action="store_true")
    return parser.parse_known_args()


def main():
    args, flags = parse_arguments()
    warm_flags = [*WARM, *flags] if args.alone else [*WARM, *flags, "--deterministic"]
    seconds = 60 * args.minutes
    pause = seconds * args.clients / args.requests
    rng = random.Random(f"private {args.seed}")
    with (
        tempfile.TemporaryDirectory() as scratch,
        nullcontext() if args.alone else serving(args.model, [*flags, *COLD], Path(scratch, "cold")) as cold,
    ):
        folder = Path(scratch, "warm")
        clients = [Client(args.seed * args.clients + number, cold) for number in range(args.clients)]
        with serving(args.model, warm_flags, folder) as server:
            soak(server, clients, 0.1 * seconds, pause)
            check_erased(server, erased_chat(server, rng))
            erased = erased_chat(server, rng)
            _, kept = private_chat(server, rng)
        with serving(args.model, warm_flags, folder, stop=signal.SIGKILL) as server:
            check_kept(server, kept)
            check_erased(server, erased)
            samples = soak(server, clients, 0.8 * seconds, pause)
            usage = {name: floors(samples, name) for name in MAX_GROWTH}
            print(json.dumps(usage), flush=True)
        with serving(args.model, warm_flags, folder) as server:
            soak(server, clients, 0.1 * seconds, pause)
            before = server.cpu_seconds()
            time.sleep(IDLE_SECONDS)
            idle_cpu_percent = round(100 * (server.cpu_seconds() - before) / IDLE_SECONDS, 1)
    seen = sum((client.seen for client in clients), Counter())
    print(json.dumps({"minutes": args.minutes, **dict(sorted(seen.items())), "idle_cpu_percent": idle_cpu_percent}))
    # The first quarter is left out, since caches fill up to their budgets in it.
    growing = [name for name, most in MAX_GROWTH.items() if usage[name][3] - usage[name][1] > most]
    assert not growing, f"It grows: {', '.join(growing)}."


if __name__ == "__main__":
    main()
