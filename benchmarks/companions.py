#!/usr/bin/env python3
"""Times a screenshot and a LoRA adapter, through `Engine`, with the files of make_model.py and make_companions.py.

With mmproj=FILE among the options, it times the first token of a question with a new 1920x1080 PNG, of the question
alone, and of as many tokens of text. In any case it times decoding, so a run with lora=FILE is to be compared with one
without. Each figure is a median, after one run that is left out.
"""

import argparse
import io
import statistics
import tempfile
import time

import numpy as np
import PIL.Image
from common import parse, show
from soak import CHATML

from outcrop import Engine

SCREEN = (1920, 1080)
DECODED_TOKENS = 256


def screenshot(seed: int) -> bytes:
    """Panes of flat colour under lines of specks, which is as hard to decode as windows with text."""
    rng = np.random.default_rng(seed)
    panes = PIL.Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize(SCREEN, PIL.Image.Resampling.NEAREST)
    pixels = np.array(panes)
    in_lines = np.arange(SCREEN[1])[:, None] % 24 < 12
    pixels[in_lines & (rng.random(SCREEN[::-1]) < 0.2)] = 0
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def time_screenshots(engine: Engine, repeats: int) -> dict:
    def ask(*parts: dict) -> tuple[float, int]:
        began = time.perf_counter()
        *_, last = engine.chat([{"role": "user", "content": list(parts)}], max_tokens=1)
        return 1e3 * (time.perf_counter() - began), last.timings.prompt_n + last.timings.cache_n

    waits = {"with_ms": [], "without_ms": [], "as_text_ms": []}
    for run in range(repeats + 1):
        question = {"type": "text", "text": f"{run}: What is on my screen?"}
        with_ms, length = ask({"type": "image", "image": screenshot(run)}, question)
        without_ms, _ = ask(question)
        first = 100_000 + 5_000 * run
        began = time.perf_counter()
        list(engine.generate(list(range(first, first + length)), max_tokens=1))
        waits["as_text_ms"].append(1e3 * (time.perf_counter() - began))
        waits["with_ms"].append(with_ms)
        waits["without_ms"].append(without_ms)
    medians = {name: statistics.median(times[1:]) for name, times in waits.items()}
    return {"prompt_tokens": length, "first_with_ms": waits["with_ms"][0]} | medians


def time_decoding(engine: Engine, repeats: int) -> dict:
    speeds = []
    for run in range(repeats + 1):
        first = 50_000 + 9_000 * run
        *_, last = engine.generate(list(range(first, first + 16)), max_tokens=DECODED_TOKENS, temperature=0)
        speeds.append(1e3 * (last.timings.predicted_n - 1) / last.timings.predicted_ms)
    return {"decode_tps": statistics.median(speeds[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("options", nargs="*", help="NAME=VALUE, as for Engine")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_intermixed_args()
    options = parse(args.options)
    with tempfile.NamedTemporaryFile("w") as template:
        print(CHATML, end="", file=template, flush=True)
        engine = Engine(args.model, chat_template_file=template.name, **options)
    with engine:
        show(time_decoding(engine, args.repeats))
        if "mmproj" in options:
            show(time_screenshots(engine, args.repeats))


if __name__ == "__main__":
    main()
