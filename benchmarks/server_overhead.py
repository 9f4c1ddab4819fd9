"""What serving adds to the engine's time per token, and what an idle server costs.

    python benchmarks/server_overhead.py -m MODEL

Any small model with a chat template will do. The engine is the real one, on one CPU thread. Each of its steps is held,
without the GIL as when it waits for a graphics card, so that it makes 300 tokens a second. Answers alternate between a
listener that does nothing and a client in another process, which reads each API's stream.
"""

import argparse
import http.client
import json
import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from queue import SimpleQueue

from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Conversation
from outcrop.config import Config, Serving
from outcrop.engine.loop import EngineLoop
from outcrop.engine.request import Finished
from outcrop.runner.runner import Runner
from outcrop.server.app import Server

ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/completion")
MESSAGES = [{"role": "user", "content": "Hello"}]


def paced_loop(hold):
    """Returns what opens an engine whose steps each take `hold[0]` seconds."""

    class Paced(Runner):
        def run(self, *args):
            began = time.perf_counter()
            result = super().run(*args)
            time.sleep(max(began + hold[0] - time.perf_counter(), 0))
            return result

    return partial(EngineLoop.open, make_runner=Paced)


def direct(runtime, options):
    """Milliseconds per token."""
    ends = SimpleQueue()

    def listen(event):
        if isinstance(event, Finished):
            ends.put(event.timings)

    runtime.prepare_chat(Conversation(messages=MESSAGES), **options).start(listen)
    timings = ends.get()
    return timings.predicted_ms / (timings.predicted_n - 1)


def served(url, route, options):
    """Milliseconds per token, by the engine's clock and by the client's."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    body = {"messages": MESSAGES, "input": MESSAGES, "prompt": "Hello", "stream": True, **options}
    began = time.perf_counter()
    connection.request("POST", route, json.dumps(body))
    events = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    elapsed = 1e3 * (time.perf_counter() - began)
    bodies = [event.get("response", event) for event in events]
    timings = next(body["timings"] for body in reversed(bodies) if body.get("timings"))
    steps = timings["predicted_n"] - 1
    return timings["predicted_ms"] / steps, (elapsed - timings["prompt_ms"]) / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--speed", type=float, default=300, help="tokens a second")
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    hold = [1 / args.speed]
    config = Config(device="cpu", threads=1, spec=0, max_context=args.tokens + 512, cache_spill_mib=0, quiet=True)
    with (
        closing(Runtime(args.model, config, open_loop=paced_loop(hold))) as runtime,
        Server(Serving(port=0)) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        server.serve(runtime)
        (letter,) = runtime.tokenize("a", add_special=False)  # so that every token makes an event
        options = {"max_tokens": args.tokens, "temperature": 0, "logit_bias": {letter: 1000}}
        hold[0] -= statistics.median(direct(runtime, options) for _ in range(3)) / 1e3 - hold[0]  # Python's share
        client.submit(served, server.url, ROUTES[0], options).result()
        print("ms per token, medians      alone  served   added  at the client   added  HTTP's CPU")
        clock = time.pthread_getcpuclockid(next(t.ident for t in threading.enumerate() if t.name == "outcrop-http"))
        for route in ROUTES:
            before = time.clock_gettime(clock)
            rounds = [
                (direct(runtime, options), *client.submit(served, server.url, route, options).result())
                for _ in range(args.rounds)
            ]
            cpu = 1e3 * (time.clock_gettime(clock) - before) / args.rounds / args.tokens
            alone, engine, seen = map(statistics.median, zip(*rounds, strict=True))
            added = [statistics.median(each[column] / each[0] - 1 for each in rounds) for column in (1, 2)]
            print(f"{route:<24}{alone:8.3f}{engine:8.3f}{added[0]:8.1%}{seen:15.3f}{added[1]:8.1%}{cpu:12.3f}")
        time.sleep(1)
        before = time.process_time()
        time.sleep(10)
        print(f"Idle: {(time.process_time() - before) / 10:.2%} of a core")


if __name__ == "__main__":
    main()
