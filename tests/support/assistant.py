"""The tiny Gemma 4 with a random assistant, and that assistant's drafts according to transformers."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np

from support import llamacpp

MODEL = "model.gguf"
HEAD = "gemma-4-tiny-it-assistant-F32.gguf"
# Unlike the model's, its first two layers slide, and it has another width and another number of heads.
OWN = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_hidden_layers": 3,
    "num_kv_shared_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 0,
    "final_logit_softcapping": None,
}


def folder():
    """It has `MODEL` and `HEAD` from llama.cpp's converter, and their checkpoints in `model` and `assistant`."""
    recipe = hashlib.sha256((llamacpp.HERE / "tiny.py").read_bytes() + Path(__file__).read_bytes()).hexdigest()[:12]
    return llamacpp.once(f"tiny-assistant-{recipe}", _make)


def _make(scratch):
    import transformers

    from support import tiny

    kept = scratch / "kept"
    tiny.save("gemma4", kept / "model")
    text = json.loads(json.dumps(tiny.GEMMA | OWN))
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=tiny.GEMMA["hidden_size"])
    assistant = transformers.Gemma4AssistantForCausalLM(config)
    tiny._randomise(assistant)  # noqa: SLF001
    tiny._randomise(assistant.model)  # noqa: SLF001 - It goes by the text model's type.
    assistant.save_pretrained(kept / "assistant")
    for path in (kept / "model").glob("tokenizer*"):
        shutil.copy(path, kept / "assistant")
    llamacpp.convert(kept / "model", kept / MODEL)
    llamacpp.convert(kept / "assistant", kept / HEAD)
    return kept


def reference(tokens, depth):
    """The logits of so many greedy draft tokens after the last token, which the model has not read."""
    import torch

    from support import tiny

    model = tiny.load(folder() / "model")
    assistant = tiny.load(folder() / "assistant")
    found = []
    with torch.inference_mode():
        read = model.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        hidden = read.last_hidden_state[:, -1:]
        shared = dict(read.shared_kv_states)
        # The draft sees the keys that the model would see at its position. transformers' own loop gives it up to two
        # older ones too, depending on what its cache still holds.
        visible = model.config.sliding_window - 1
        shared["sliding_attention"] = tuple(each[:, :, -visible:] for each in shared["sliding_attention"])
        token = torch.tensor([tokens[-1:]])
        position = torch.tensor([[len(tokens) - 1]])
        for _ in range(depth):
            joined = torch.cat([model.get_input_embeddings()(token), hidden], dim=-1)
            guess = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
            token = guess.logits.argmax(-1)
            hidden = guess.last_hidden_state
            found.append(guess.logits[0, 0].numpy())
    return np.array(found)
