"""Erasing a slot takes the stored embeddings of its images, even of those that its prompt never reached."""

import numpy as np
import pytest
from support import seeing
from support.cached import Talker, text

from outcrop.engine.request import Progress
from outcrop.runner.images import ImageSpan


def with_image(tokens, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)
    span = ImageSpan(len(tokens) + 1, 4, 4, bytes([seed]), lambda: pixels)
    return [*tokens, seeing.START, *[seeing.PLACEHOLDER] * span.tokens, seeing.END, 1, 2], [span]


@pytest.mark.parametrize(("before", "goes_on"), [(24, False), (200, False), (200, True)])
def test_after_a_cancelled_prompt(tmp_path, before, goes_on):
    options = {"cache_spill_mib": 32, "cache_dir": tmp_path, "prefill_window": 0, "parallel": 2}
    with Talker(seeing.folder_of("qwen35moe") / "model.gguf", **options) as talker:
        for slot in (1, 0):
            prompt, spans = with_image(text(slot, before), slot)
            reply = talker.send(
                prompt, until=lambda event: isinstance(event, Progress), images=spans, slot=slot, turns=[10]
            ).wait()
            assert reply.reason == "cancelled"
        if goes_on:
            talker.send(prompt[:before], slot=0, turns=[10]).wait()
        assert len(list(tmp_path.rglob("*.image"))) == 2
        assert talker.inside(lambda cache: cache.erase(0))
        assert len(list(tmp_path.rglob("*.image"))) == 1
