"""Random requests, branches, drafts, cancels, restarts and failures. Each answer equals a cold one, in budget."""

import errno
import os
import pkgutil
import random
import re
from collections import Counter
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from support import lora, seeing, squatter
from support.cached import ATTENTION, HYBRID, Talker, text

from outcrop.cache.arena import Arena
from outcrop.cache.snapshot import CacheError
from outcrop.engine.request import Adaptation
from outcrop.errors import RequestError
from outcrop.runner.images import ImageSpan

RAM_MIB, DISK_MIB, CONTEXT = 2, 3, 320


def inject(monkeypatch, rng, failures):
    def flaky(owner, name, fail):
        real = getattr(owner, name)

        def call(*args, **options):
            if rng.random() < 0.04:
                failures[name] += 1
                return fail()
            return real(*args, **options)

        monkeypatch.setattr(owner, name, call)

    def io_error():
        raise OSError(errno.EIO, "Input/output error")

    flaky(Arena, "take", lambda: False)
    monkeypatch.setattr("outcrop.cache.disk.store.IDLE_SECONDS", 0)
    for module, name in (("outcrop.cache.disk.record", "open_plain"), ("outcrop.cache.disk.folder.Folder", "add")):
        flaky(pkgutil.resolve_name(module), name, io_error)


def request(rng, histories):
    """Carries a conversation on, repeats it, changes its past, or starts one."""
    history, turns = rng.choice(histories[-8:])
    cut = rng.choice([len(history), len(history), rng.randrange(len(history) + 1), max(turns, default=0), 70])
    prompt = history[: cut if cut < 230 else 70] + text(rng.getrandbits(30), rng.choice([0, 1, 9, 70])) or [1]
    turns = [at for at in turns if at < min(cut, len(prompt))] + [max(len(prompt) - 3, 0)]
    fields = {"root": 70, "turns": turns, "cache_prompt": rng.random() < 0.9, "slot": rng.choice([None, None, 0, 1])}
    fields["among"] = rng.choice([(), (5, 6), (5, 6, 7)])  # answers that repeat themselves are drafted
    events, patience = iter(range(1000)), rng.choice([0, 1, 3, 5, *[None] * 8])
    return prompt, rng.choice([0, 1, 5, 20]), lambda event: next(events) == patience, fields


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        *product([HYBRID, ATTENTION], range(3)),
        *(("qwen4exp+head", 1), ("gpt_oss", 2), ("deepseek2+head", 0), ("deepseek4+head", 1), ("glm5next+head", 2)),
        ("gemma4", 0),
        ("gemma4+head", 1),
    ],
)
def test_warm_equals_cold(name, seed, tmp_path, monkeypatch, caplog):
    rng, seen, folder = random.Random(seed), Counter(), tmp_path / "store"
    histories = [(text(n, 70), []) for n in range(2)]
    inject(monkeypatch, random.Random(seed), seen)
    squatter.move_in(monkeypatch)
    stored = since = 0
    options = {"cache_ram": RAM_MIB, "cache_spill_mib": DISK_MIB, "cache_dir": folder, "max_context": CONTEXT}
    options |= {"parallel": 2 + seed % 2, "prefill_window": (0, 48, 256)[seed % 3], "prompt_cache": 4}
    if name.startswith("gemma4"):
        options["prefill"] = 80  # Some steps are then too long to append to its sliding windows.
    with Talker(name, prompt_cache_root=64, spec=2 + seed, **options) as talker:
        for _ in range(50):
            action, scheduler = rng.random(), talker.scheduler
            if action < 0.8:
                asked = [request(rng, histories) for _ in range(rng.choice([1, 1, 2, 4]))]
                for reply in [talker.send(*args, **fields) for *args, fields in asked]:
                    histories.append((talker.check(reply).history, reply.request.turns))
                    assert reply.request.cache_prompt or not reply.cached
                    seen.update(reused=reply.cached, read=reply.timings.prompt_n, cancelled=reply.reason == "cancelled")
                    seen.update(drafted=reply.timings.draft_n, right=reply.timings.draft_n_accepted)
            elif action < 0.88:
                logged = len(caplog.messages)
                talker.restart()
                files = sorted(folder.glob("*/*"))
                before, stored = stored, sum(path.stat().st_size for path in files)
                # What a manifest names is neither counted nor deleted while the system refuses to read it.
                refused = any(re.match("Skipping.*Input/output", line) for line in caplog.messages[since:])
                assert stored <= max(DISK_MIB << 20, before) or refused
                since = logged
                for path in rng.sample(files, min(len(files), rng.choice([0, 0, 2]))):
                    os.truncate(path, path.stat().st_size // 2)
            else:
                errand = rng.choice([scheduler.save_slot, scheduler.restore_slot, None])
                with suppress(CacheError, RequestError):
                    errand(rng.randrange(2), tmp_path / "slot") if errand else scheduler.erase_slot(rng.randrange(2))
            talker.inside(lambda cache: cache.check())
    assert seen["reused"] > seen["read"] / 2 and seen["cancelled"] and seen["take"] + seen["add"] + seen["open_plain"]
    assert 0 < seen["right"] < seen["drafted"]


def with_images(rng, histories):
    """A history is a list of texts and images. Two images have the same size."""
    history = rng.choice(histories[-6:])
    parts = history[
        : rng.choice([len(history), len(history), rng.randrange(len(history) + 1)]) if len(history) < 7 else 1
    ]
    if rng.random() < 0.3:
        parts = [rng.randrange(2) if part in (0, 1) else part for part in parts]
    parts += [*rng.sample(range(3), rng.choice([0, 1, 1, 2])), text(rng.getrandbits(30), rng.choice([1, 9, 40]))]
    prompt, spans, turns = [], [], []
    for part in parts:
        if isinstance(part, list):
            prompt += part
            turns.append(len(prompt) - 1)
            continue
        rows, cols = (2, 9) if part == 2 else (5, 4)
        pixels = np.random.default_rng(part).integers(0, 256, (24 * rows, 24 * cols, 3), np.uint8)
        spans.append(ImageSpan(len(prompt) + 1, rows, cols, bytes([part]), lambda pixels=pixels: pixels))
        prompt += [seeing.START, *[seeing.PLACEHOLDER] * (rows * cols), seeing.END]
    scales = rng.choice([(), (), (1.0, 0.0), (0.5, 1.0)])
    return (
        parts,
        prompt,
        {"images": spans, "turns": turns, "adaptation": Adaptation(scales, repr(scales) * bool(scales))},
    )


@pytest.mark.parametrize(("name", "window"), [("qwen4exp", 0), ("gemma4", 48), ("gemma4", 0)])
def test_warm_equals_cold_with_images_and_adapters(name, window, tmp_path):
    rng, seen, histories = random.Random(window), Counter(), [[text(0, 30)]]
    model = seeing.folder_of(name) / "model.gguf"
    adapters = [lora.adapter_for(model, tmp_path / f"{seed}.gguf", seed=seed)[0] for seed in range(2)]
    options = {"cache_ram": 8, "cache_spill_mib": 32, "cache_dir": tmp_path / "store", "prefill_window": window}
    with Talker(model, lora=adapters, parallel=3, spec=2, image_max_tokens=20, **options) as talker:
        for _ in range(20):
            asked = [with_images(rng, histories) for _ in range(rng.choice([1, 2, 4]))]
            patience = rng.choice([1, 2, None, None, None])
            events = iter(range(1000))
            replies = [
                talker.send(prompt, 6, lambda _, n=events, last=patience: next(n) == last, among=(5, 6), **fields)
                for _, prompt, fields in asked
            ]
            for (parts, prompt, _), reply in zip(asked, replies, strict=True):
                histories.append([*parts, talker.check(reply).history[len(prompt) :]])
                seen.update(past_an_image=any(span.end <= reply.cached for span in reply.request.images))
                seen.update(adapted=bool(reply.cached and reply.request.adaptation.scales))
            if rng.random() < 0.15:
                talker.restart()
            talker.inside(lambda cache: cache.check())
    assert seen["past_an_image"] > 2 and seen["adapted"] > 2, seen
