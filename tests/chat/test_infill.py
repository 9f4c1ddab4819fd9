import pytest
from support import scripted
from support.scripted import METADATA, TOKENS, write_model

from outcrop.api.runtime import Runtime
from outcrop.api.stream import Stream
from outcrop.chat.infill import Gap
from outcrop.config import Config
from outcrop.errors import RequestError

MORE = ["<|fim_prefix|>", "<|fim_suffix|>", "<gap>", "<|file_sep|>", "<|repo_name|>"]
PREFIX, SUFFIX, MIDDLE, FILE, REPO = range(len(TOKENS), len(TOKENS) + 5)


def test_a_gap_is_filled_until_another_file_begins(tmp_path):
    stand_in = scripted.stand_in(script=[*b"xy", FILE, *b"z"])
    changes = {
        "tokenizer.ggml.tokens": TOKENS + MORE,
        "tokenizer.ggml.token_type": METADATA["tokenizer.ggml.token_type"] + [3] * 5,
        "tokenizer.ggml.fim_mid_token_id": MIDDLE,
    }
    runtime = Runtime(write_model(tmp_path / "m.gguf", changes), Config(), open_loop=stand_in)
    assert runtime.encode_infill(Gap("a", "<gap>", "b")).tokens == [PREFIX, *b"ab", SUFFIX, *b"<gap>", MIDDLE]
    prompt = runtime.encode_infill(Gap("", "", other_files=[("n", "t")]))
    assert prompt.tokens == [REPO, *b"project\n", FILE, *b"n\nt\n", FILE, *b"file\n", PREFIX, SUFFIX, MIDDLE]
    assert "".join(chunk.text for chunk in Stream(runtime.prepare(prompt))) == "xy"
    runtime.close()


def test_a_model_without_the_tokens_is_refused(load):
    with pytest.raises(RequestError, match="no fill-in-the-middle tokens"):
        load("smollm").encode_infill("a", "b")
