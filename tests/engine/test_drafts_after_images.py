"""An MTP head reads an image as the model does, and its drafts change no answer."""

import numpy as np
import pytest
from support import mtp, seeing
from support.cached import Talker
from support.edited import Copy
from support.steps import Talk, running

from outcrop.memory.pools import SequenceMemory
from outcrop.runner.work import BatchItem, DraftStep, SampleSpec

DEPTH = 3


@pytest.fixture(params=mtp.WITH_FORMULAS)
def name(request):
    return request.param


@pytest.fixture
def model(name, tmp_path):
    """The model with a head, and the vocabulary of the one that sees."""
    sighted = Copy(seeing.folder_of(name) / "model.gguf")
    copy = Copy(mtp.head_file(name))
    copy.tensors |= {key: sighted.tensors[key] for key in ("token_embd.weight", "output.weight")}
    copy.metadata |= {key: value for key, value in sighted.metadata.items() if key.startswith("tokenizer.")}
    return copy.write(tmp_path / "model.gguf")


def tower_options(name):
    return {"mmproj": seeing.folder_of(name) / "mmproj.gguf", "image_max_tokens": seeing.MAX_TOKENS}


class WithImages(mtp.Formulas):
    """The trunk and the head both get an image's embeddings in place of its placeholder's, and its three axes."""

    def __init__(self, path, images):
        super().__init__(path)
        self.images = images

    def embed(self, tokens):
        rows = super().embed(tokens)
        for span in self.images.spans:
            rows[span.start : span.end] = self.images.embeddings[span.digest]
        return rows

    def rotary(self, positions):
        axes = np.repeat(np.arange(max(positions.max() + 1, self.images.spans[-1].end))[:, None], 3, 1)
        for span in self.images.spans:
            first = axes[span.start, 0]
            axes[span.start : span.end] = first + np.indices((1, span.rows, span.cols)).reshape(3, -1).T
            axes[span.end :] -= span.tokens - max(span.rows, span.cols)
        pairs = np.arange(self.keys["rope.dimension_count"] // 2)
        in_section = pairs // 3 < self.keys["rope.dimension_sections"][pairs % 3]
        return axes[positions][:, np.where(in_section, pairs % 3, 0)]


@pytest.mark.parametrize("window", [0, 256])
def test_the_head_gets_an_images_embeddings_and_positions(name, model, window):
    tokens, _ = seeing.expected(name)
    length = len(tokens) - 1
    drafts = []
    found = []
    with running(model, prefill=48, prefill_window=window, **tower_options(name)) as runner:
        images = seeing.encoded(runner, name, tokens)
        talk = Talk(runner, tokens, images=images)
        if window:
            talk.window(length)
        while talk.memory.length < length:
            talk.step(min(48, length - talk.memory.length))
        states = [talk.memory.slots[0], *runner.layout.capacity.draft_states]
        for depth in range(DEPTH):
            memory = SequenceMemory(states[depth : depth + 2], talk.memory.pages, length + depth)
            item = BatchItem(tokens, memory, 1, [SampleSpec()], drafts=drafts, images=images)
            drafts += runner.run(DraftStep([item])).tokens
            found.append(runner.logits(0))
    np.testing.assert_allclose(found, mtp.reference(name, tokens, DEPTH, WithImages(model, images)), atol=1e-3)


def test_answers_are_those_without_drafts(name, model):
    tokens, _ = seeing.expected(name)
    with running(model, **tower_options(name)) as runner:
        spans = seeing.encoded(runner, name, tokens).spans
    with Talker(model, spec=DEPTH, spec_min_p=0, **tower_options(name)) as talker:
        first = talker.ask(tokens, 24, among=(5, 6), images=spans)
        second = talker.ask([*first.history, 1, 2], 24, among=(5, 6), images=spans)
    assert second.cached == len(first.history) - 1
    assert 0 < first.timings.draft_n_accepted < first.timings.draft_n
