"""A server over the scripted engine with Qwen's template. Files that need another kind define their own fixtures."""

import logging

import pytest
from support import apis, scripted

from outcrop.server.common import notices


@pytest.fixture(scope="module")
def running():
    with apis.serving(alias=("local", "other")) as client:
        yield client


@pytest.fixture
def load(running, tmp_path):
    def load(template=None, **options):
        # The last token holds reasoning, its closing tag and an answer.
        changes = {"tokenizer.ggml.tokens": [*scripted.TOKENS, "so</think>Yes"], "llama.context_length": 65536}
        changes["tokenizer.ggml.token_type"] = [*scripted.METADATA["tokenizer.ggml.token_type"], 1]
        changes["tokenizer.chat_template"] = template or apis.qwen_template()
        model = scripted.write_model(tmp_path / "m.gguf", changes)
        running.load(model, scripted.stand_in(), **{"max_context": 40000} | options)
        return running.runtime.loop

    yield load
    running.runtime.close()


@pytest.fixture
def engine(load):
    return load()


@pytest.fixture
def client(running, engine, caplog):
    notices.log_once.cache_clear()
    yield running
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
