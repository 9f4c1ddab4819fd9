"""Soaks a server on loopback with mixed requests and disconnects, and checks each reply against a cold twin's.

    python benchmarks/soak.py MODEL [--minutes 30] [--requests 2000] [--clients 8] [--seed 0] [--alone] [serve's flags]

It fails on a hang, an error, a reply that differs, or growth in RAM, VRAM, threads or file handles. The budgets are too
small for the conversations, so that these keep losing their slots, their RAM and their files. They suit a tiny model:
raise --cache-ram and --cache-spill-mib for a larger one. Comparing needs --deterministic, under which a card leaves no
expert to the CPU. --alone has no twin, and so soaks the default mode.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import httpx
from common import vram_mib

PATIENCE = 120  # seconds of silence that count as a hang
WARM = ["--max-context=1536", "--parallel=3", "--cache-ram=8", "--cache-spill-mib=24", "--prompt-cache-root=64"]
WARM += ["--prefill=32", "--prefill-window=128", "--spec=3"]
COLD = ["--max-context=1536", "--parallel=1", "--prompt-cache=0", "--spec=0", "--deterministic"]
GROWTH = {"rss_mib": 16, "vram_mib": 4, "threads": 2, "handles": 4}  # from the second quarter's median to the last's
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "<|im_start|>assistant\n"  # for every model, since the synthetic one has no template
ROUTES = "/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions", "/completion"
TEXT_FIELDS = {"content", "text", "delta", "reasoning_content", "thinking", "tokens", "token_logprobs", "logprob"}
SUMMED = "prompt_n", "cache_n", "draft_n", "draft_n_accepted", "expert_pcie_bytes", "expert_refill_bytes"
WORDS = ["Hello", "world", "the", "and", "of", "experts", "with", "for", "rock", "é", "\n"]


@contextmanager
def serving(model, flags, folder):
    folder.mkdir()
    (template := folder / "template").write_text(CHATML)
    command = [sys.executable, "-m", "outcrop", "serve", "-m", model, "--port=0", "--threads=1", "--quiet"]
    command += ["--sse-ping-interval=0", f"--chat-template-file={template}"]
    command += [f"--cache-dir={folder}/cache", f"--slot-save-path={folder}", *flags]
    with (log := folder / "log").open("w") as errors, subprocess.Popen(command, stderr=errors) as child:
        try:
            while not (found := re.search(r"Listening.* (http\S+)", log.read_text())):
                assert child.poll() is None, log.read_text()
                time.sleep(0.2)
            with httpx.Client(base_url=found[1], trust_env=False, timeout=PATIENCE) as client:
                while client.get("/health").status_code == 503:
                    time.sleep(0.2)
                yield client, child.pid
            child.terminate()
            assert child.wait(PATIENCE) == 0 and "Traceback" not in log.read_text(), log.read_text()[-4000:]
        finally:
            child.kill()


def usage(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    return {
        "rss_mib": int(status["VmRSS"].split()[0]) / 1024,
        "vram_mib": vram_mib(),
        "threads": int(status["Threads"]),
        "handles": len(list(Path(f"/proc/{pid}/fd").iterdir())),
        "cpu_s": ticks / os.sysconf("SC_CLK_TCK"),
    }


def found_in(value, names):
    """The plain values of every field with one of these names, at any depth."""
    if isinstance(value, list):
        return [each for item in value for each in found_in(item, names)]
    found = []
    for name, item in value.items() if isinstance(value, dict) else ():
        items = item if isinstance(item, list) else [item]
        found += [each for each in items if name in names and isinstance(each, str | int | float)]
        found += found_in(item, names)
    return found


def ask(client, route, body, lines=None):
    """The reply or its events. With `lines`, it hangs up after so many."""
    with client.stream("POST", route, json=body) as reply:
        assert reply.status_code == 200, (route, reply.status_code, reply.read())
        if not body["stream"]:
            return [json.loads(reply.read())]
        events = []
        for at, line in enumerate(reply.iter_lines()):
            if at == lines:
                break
            events += [json.loads(line[6:])] if line.startswith("data: {") else []
    assert not any(event.get("error") or event.get("type") == "response.failed" for event in events), events
    return events


def compose(rng, route, messages):
    """Answers are held to a few digits: a random model then repeats itself, so that drafts are both right and wrong."""
    body = {"stream": rng.random() < 0.6, "max_tokens": rng.choice([1, 8, 24, 60]), "seed": rng.randrange(1000)}
    body |= {"temperature": rng.choice([0, 1]), "logit_bias": [[digit, 100] for digit in "123"]}
    body |= {"stop": ["3213"]} if rng.random() < 0.2 else {}
    if route == "/v1/messages":
        return body | {"system": messages[0]["content"], "messages": messages[1:]}
    if route == "/v1/responses":
        return body | {"input": messages}
    if route == "/v1/chat/completions":
        grammar = {"grammar": 'root ::= ("1" [23])+'} if rng.random() < 0.3 else {}
        return body | grammar | {"messages": messages, "logprobs": True, "top_logprobs": 2}
    prompt = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    body |= {"prompt": prompt + "<|im_start|>assistant\n", "cache_prompt": rng.random() < 0.9}
    if route == "/completion":
        return body | {"n_probs": 2, "id_slot": rng.choice([-1, -1, 0, 2])}
    return body | {"logprobs": 1, "echo": len(messages) < 3 and rng.random() < 0.3}


def converse(seed, warm, cold, args, seen, stop):
    """One client. All send in the same bursts, so that they contend though the load is low on average."""
    rng, began = random.Random(seed), time.monotonic()

    def words(count, rng=rng):
        return " ".join(rng.choices(WORDS, k=count))

    rounds, chats = -(-args.requests // args.clients), [[] for _ in range(3)]
    for number in range(rounds):
        if stop.wait(began + 60 * args.minutes * (number + 1) / rounds - time.monotonic()):
            return
        chat, route, luck = rng.choice(chats), rng.choice(ROUTES), rng.random()
        if not chat or len(json.dumps(chat)) > 900:
            chat[:] = [{"role": "system", "content": words(70, random.Random(rng.randrange(3)))}]
        elif luck < 0.15:
            del chat[rng.randrange(1, len(chat) + 1, 2) :]
        chat.append({"role": "user", "content": words(rng.choice([2, 10, 40]))})
        body = compose(rng, route, chat)
        if luck > 0.8:
            seen["disconnects"] += 1
            ask(warm, route, body | {"stream": True, "return_progress": True, "max_tokens": 300}, rng.randrange(12))
        elif luck > 0.75:
            action, slot = rng.choice(["save", "restore", "erase"]), rng.randrange(3)
            status = warm.post(f"/slots/{slot}?action={action}", json={"filename": "slot"}).status_code
            assert status in (200, 400) and warm.get("/metrics").is_success and warm.get("/slots").is_success
            seen["slot_actions"] += status == 200
        events = ask(warm, route, body)
        said = found_in(events, TEXT_FIELDS)
        assert said, (route, body)
        if cold:
            expected = found_in(ask(cold, route, body | {"id_slot": -1}), TEXT_FIELDS)
            assert "".join(map(str, said)) == "".join(map(str, expected)), (route, body, said, expected)
        seen.update({name: found_in(events, {name})[-1] for name in SUMMED}, answers=1, compared=int(bool(cold)))
        digits = "".join(each for each in found_in(events, {"content", "text"}) if str(each).isdigit())
        chat.append({"role": "assistant", "content": digits[:60] or "1"})


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    for name, default in (("minutes", 30.0), ("requests", 2000), ("clients", 8), ("seed", 0)):
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--alone", action="store_true")
    args, flags = parser.parse_known_args()
    warm_flags = [*WARM, *flags] if args.alone else [*WARM, *flags, "--deterministic"]
    counts, stop, samples = [Counter() for _ in range(args.clients)], threading.Event(), []
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(args.model, warm_flags, Path(scratch, "warm")) as (warm, pid),
        nullcontext((None, 0)) if args.alone else serving(args.model, [*flags, *COLD], Path(scratch, "cold")) as twin,
        ThreadPoolExecutor(args.clients) as pool,
    ):
        began, seeds = time.monotonic(), range(args.seed * args.clients, (args.seed + 1) * args.clients)
        clients = [pool.submit(converse, n, warm, twin[0], args, counts[n % args.clients], stop) for n in seeds]
        try:
            while not all(each.done() and not each.result() for each in sorted(clients, key=lambda c: not c.done())):
                samples.append(usage(pid))
                time.sleep(1)
        finally:
            stop.set()
        result, busy = {"minutes": round((time.monotonic() - began) / 60, 1), **sum(counts, Counter())}, usage(pid)
        time.sleep(10)
        result["idle_cpu_percent"] = round(10 * (usage(pid)["cpu_s"] - busy["cpu_s"]), 1)
        assert not any(slot["is_processing"] for slot in warm.get("/slots").json())
    quarter = len(samples) // 4
    for name in GROWTH:
        medians = [sorted(each[name] for each in samples[n * quarter :][:quarter])[quarter // 2] for n in range(4)]
        result[name] = [round(each, 1) for each in medians]
    print(json.dumps(result))
    assert all(result[name][3] - result[name][1] <= most for name, most in GROWTH.items()), "It grows."


if __name__ == "__main__":
    main()
