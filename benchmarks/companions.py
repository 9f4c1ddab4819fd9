#!/usr/bin/env python3
"""Times a screenshot and a LoRA adapter, through `Engine`, with the files of make_model.py and make_companions.py.

With mmproj=FILE among the options, it times the first token of a question with a new 1920x1080 PNG, of the question
alone, and of as many tokens of text. It does so again after 4,000 tokens of new text. In any case it times decoding,
so a run with lora=FILE is to be compared with one without. Each figure is a median.
"""

import argparse
import io
import statistics
import time

import numpy as np
import PIL.Image
from common import parse, show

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


def letters(seed: int, count: int) -> str:
    """The synthetic vocabulary makes a token of each."""
    return np.random.default_rng(seed).integers(ord("A"), ord("Z"), count, np.uint8).tobytes().decode()


def first_token(engine: Engine, *parts: dict) -> tuple[float, int]:
    """The wait in ms, and the prompt's length."""
    began = time.perf_counter()
    answer = engine.chat([{"role": "user", "content": list(parts)}], max_tokens=1, temperature=0)
    return 1e3 * (time.perf_counter() - began), answer.usage.prompt_tokens


def time_screenshots(engine: Engine, repeats: int, text_tokens: int) -> dict:
    waits = {"with_ms": [], "without_ms": [], "as_text_ms": []}
    for run in range(repeats + 1):
        seed = 10 * (text_tokens + run)
        texts = [{"type": "text", "text": letters(seed + number, text_tokens)} for number in range(3)]
        with_ms, length = first_token(engine, texts[0], {"type": "image", "image": screenshot(seed)})
        without_ms, length_without = first_token(engine, texts[1])
        image_tokens = length - length_without
        # The letters alone would go to far fewer experts than a text does.
        as_text = list(range(1000 * run + 20_000, 1000 * run + 20_000 + image_tokens))
        began = time.perf_counter()
        engine.generate(engine.tokenize(texts[2]["text"]) + as_text, max_tokens=1, temperature=0)
        waits["as_text_ms"].append(1e3 * (time.perf_counter() - began))
        waits["with_ms"].append(with_ms)
        waits["without_ms"].append(without_ms)
    medians = {name: statistics.median(times[1:]) for name, times in waits.items()}
    return {"text_tokens": text_tokens, "image_tokens": image_tokens, "first_with_ms": waits["with_ms"][0]} | medians


def time_decoding(engine: Engine, repeats: int) -> dict:
    speeds = []
    for run in range(repeats + 1):
        first = 50_000 + 9_000 * run
        answer = engine.generate(list(range(first, first + 16)), max_tokens=DECODED_TOKENS, temperature=0)
        speeds.append(1e3 * (answer.timings.predicted_n - 1) / answer.timings.predicted_ms)
    return {"decode_tps": statistics.median(speeds[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("options", nargs="*", help="NAME=VALUE, as for Engine")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_intermixed_args()
    options = parse(args.options)
    with Engine(args.model, **options) as engine:
        show(time_decoding(engine, args.repeats))
        if "mmproj" in options:
            show(time_screenshots(engine, args.repeats, text_tokens=20))
            show(time_screenshots(engine, args.repeats, text_tokens=4000))


if __name__ == "__main__":
    main()
