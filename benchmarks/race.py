#!/usr/bin/env python3
"""Start a server that speaks llama.cpp's /completion, run fixed workloads on it, and print one JSON line.

Every time is the client's. Usage: race.py [options] -- SERVER COMMAND ...   (--port N is appended)
For a model from make_model.py, `counted` is the share of generated tokens that were the right ones: it must be 1.
That only shows that the same work was done. `drift` checks the layers: it is the rms distance of the runners-up's
log-probabilities, while decoding, from those in the --reference file.
"""

import argparse
import json
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPResponse
from itertools import pairwise
from pathlib import Path

LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))
WORKLOADS = "decode,short,4k,32k,turn,four"


@dataclass
class Reply:
    tokens: list[int]
    count: int  # llama.cpp streams no id for a token that ends inside a character
    first_s: float
    total_s: float
    times: list[float]  # of its events, by perf_counter
    hit_rate: float | None  # of the expert cache, if the server reports one

    @property
    def rate(self) -> float:
        return (self.count - 1) / (self.total_s - self.first_s)


class Client:
    def __init__(self, port: int, first_id: int, last_id: int) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self.first_id = first_id
        self.last_id = last_id
        self.next_id = first_id
        self.right = 0
        self.generated = 0

    def fresh(self, length: int, room: int = 0) -> list[int]:
        """A run of ids on a new topic, with room after it for the answer."""
        if self.next_id + length + room > self.last_id:
            self.next_id = self.first_id + self.next_id % 997
        start = self.next_id
        self.next_id = self.next_id + length + room + 2048
        return list(range(start, start + length))

    def post(self, **fields: object) -> HTTPResponse:
        body = json.dumps(dict(temperature=0, ignore_eos=True, **fields)).encode()
        request = urllib.request.Request(f"{self.url}/completion", body, {"Content-Type": "application/json"})
        return LOCAL.open(request, timeout=600)

    def runners_up(self) -> list[dict[str, float]]:
        """Per generated token of two fixed prompts, the log-probabilities of the 19 next best tokens."""
        replies = [
            json.load(
                self.post(prompt=list(range(first, first + length)), n_predict=24, n_probs=20, cache_prompt=False)
            )
            for first, length in ((240000, 40), (244000, 600))
        ]
        return [
            {str(p["id"]): round(p["logprob"], 3) for p in step["top_logprobs"][1:]}
            for reply in replies
            for step in reply["completion_probabilities"]
        ]

    def complete(self, prompt: list[int], count: int, cache: bool = False) -> Reply:
        tokens = []
        times = []
        timings = {}
        first = None
        start = time.perf_counter()
        with self.post(prompt=prompt, n_predict=count, stream=True, return_tokens=True, cache_prompt=cache) as stream:
            for line in stream:
                event = json.loads(line[5:]) if line.startswith(b"data:") else {}
                if "error" in event:
                    raise RuntimeError(event["error"])
                if event.get("tokens") or event.get("stop"):
                    first = first or time.perf_counter()
                    tokens += event.get("tokens", [])
                    times += [time.perf_counter()] * len(event.get("tokens", []))
                    timings = event.get("timings", timings)
        made = timings.get("predicted_n", 0)
        if made != count or first is None:
            raise RuntimeError(f"asked for {count} tokens and got {made}")
        self.right += sum(token == prompt[-1] + 1 + i for i, token in enumerate(tokens))
        self.generated += count
        return Reply(tokens, count, first - start, time.perf_counter() - start, times, timings.get("expert_hit_rate"))

    def ready(self) -> bool:
        try:
            return LOCAL.open(f"{self.url}/health", timeout=2).status == 200
        except OSError:
            return False


def run(client: Client, name: str, count: int) -> dict[str, float]:
    if name == "decode":
        replies = [client.complete(client.fresh(256, count), count) for _ in range(3)]
        found = {"decode_tps": statistics.median(reply.rate for reply in replies)}
        if all(reply.hit_rate is not None for reply in replies):
            found["hit_rate"] = statistics.median(reply.hit_rate for reply in replies)
        return found
    if name == "short":
        return {"short_ms": 1e3 * statistics.median(client.complete(client.fresh(400), 1).first_s for _ in range(5))}
    if name == "turn":  # two conversations take turns, each turn adding 200 tokens
        talks = [client.fresh(4096, 1024) for _ in range(2)]
        times = []
        for turn in range(8):
            talk = talks[turn % 2]
            reply = client.complete(talk, 8, cache=True)
            talk += reply.tokens + list(range(talk[-1] + 9, talk[-1] + 209))
            times.append(reply.first_s)
        return {"turn_ms": 1e3 * statistics.median(times[2:])}
    if name == "four":
        prompts = [client.fresh(64, count) for _ in range(4)]
        start = time.perf_counter()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda prompt: client.complete(prompt, count), prompts))
        return {"four_tps": 4 * count / (time.perf_counter() - start)}
    if name == "agent":  # a 48K session; each turn brings a tool's result of 1,500 tokens and gets 200 back
        talk = client.fresh(49152, 12000)
        replies = []
        for _ in range(6):
            replies.append(client.complete(talk, 200, cache=True))
            talk += range(talk[-1] + 1, talk[-1] + 1701)
        return {
            "agent_first_s": replies[0].first_s,
            "agent_wait_ms": 1e3 * statistics.median(r.first_s for r in replies[1:]),
            "agent_tps": statistics.median(r.rate for r in replies[1:]),
            "agent_turn_ms": 1e3 * statistics.median(r.total_s for r in replies[1:]),
        }
    if name == "beside":  # one answer streams while another client's 16K prompt is read
        prompts = client.fresh(64, 400), client.fresh(16384)
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(client.complete, prompts[0], 400)
            time.sleep(0.8)
            began = time.perf_counter()
            wait = client.complete(prompts[1], 1).first_s
            times = answer.result().times
        return {
            "beside_tps": sum(began < t < began + wait for t in times) / wait,
            "beside_prompt_tps": 16384 / wait,
            "beside_gap_ms": 1e3 * max(b - a for a, b in pairwise(times)),
        }
    length = int(name.removesuffix("k")) * 1024
    replies = [client.complete(client.fresh(length, 64), 64) for _ in range(3 if length <= 4096 else 1)]
    return {
        f"prefill_{name}_tps": length / statistics.median(r.first_s for r in replies),
        f"decode_{name}_tps": statistics.median(r.rate for r in replies),
    }


def drift(steps: list[dict[str, float]], reference: list[dict[str, float]]) -> float:
    gaps = [[a[token] - b[token] for token in a.keys() & b.keys()] for a, b in zip(steps, reference, strict=True)]
    return statistics.mean(statistics.pvariance(step) if len(step) > 3 else 1 for step in gaps) ** 0.5


def watch_vram(result: dict) -> subprocess.Popen | None:
    """Keep the card's highest memory use, whoever allocated it, in result["vram_mib"]."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "-i", "0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "500"]
    watcher = subprocess.Popen(query, stdout=subprocess.PIPE, text=True)

    def follow() -> None:
        for line in watcher.stdout:
            result["vram_mib"] = max(result["vram_mib"], int(line))

    result["vram_mib"] = 0
    threading.Thread(target=follow, daemon=True).start()
    return watcher


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=WORKLOADS, help=f"some of {WORKLOADS},agent,beside, or any Nk")
    parser.add_argument("--tokens", type=int, default=256, help="tokens generated per decode request")
    parser.add_argument("--last-id", type=int, default=248000, help="highest token id to use in prompts")
    parser.add_argument("--reference", type=Path, help="log-probabilities to compare with; written if it is missing")
    parser.add_argument("--label", default="")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = Client(port, 1000, args.last_id)
    result = {"label": args.label}
    watcher = watch_vram(result)
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen([*args.command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while not client.ready():
                if server.poll() is not None:
                    raise RuntimeError("the server ended while loading")
                time.sleep(0.2)
            result["start_s"] = time.perf_counter() - start
            client.complete(client.fresh(256, args.tokens), args.tokens)  # warm-up
            for name in args.only.split(","):
                result |= run(client, name, args.tokens)
            result["counted"] = client.right / client.generated
            if args.reference and args.reference.exists():
                result["drift"] = drift(client.runners_up(), json.loads(args.reference.read_text()))
            elif args.reference:
                args.reference.write_text(json.dumps(client.runners_up(), separators=(",", ":")))
        except (RuntimeError, OSError) as error:
            log.seek(0)
            print(log.read()[-1500:], file=sys.stderr)
            result["error"] = str(error)
        finally:
            for process in filter(None, (server, watcher)):
                process.kill()
                process.wait()
    print(
        json.dumps(
            {
                k: round(v, 3 if k in ("counted", "drift", "hit_rate") else 1) if isinstance(v, float) else v
                for k, v in result.items()
            }
        )
    )
    sys.exit("error" in result)


if __name__ == "__main__":
    main()
