"""Tiny random models with vision towers, and their logits for a prompt with images according to transformers."""

import hashlib
import json
from pathlib import Path

import numpy as np
import PIL.Image

from outcrop.runner.images import ImageSpan, SequenceImages
from outcrop.runner.work import Encode
from support import llamacpp

NAMES = ("qwen4exp", "qwen35moe", "gemma4", "llama")
VOCAB = 328
START, PLACEHOLDER, END = 320, 321, 322
MARKERS = {
    "qwen4exp": ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    "gemma4": ("<|image>", "<|image|>", "<image|>"),
    "llama": ("<fake_token_around_image>", "<image>", "<global-img>"),
}
MARKERS["qwen35moe"] = MARKERS["qwen4exp"]
MAX_TOKENS = 70
# With these, Qwen enlarges one image and shrinks the other, and SmolVLM takes one whole and cuts the other in two.
SIZES = dict.fromkeys(NAMES, ((90, 61), (150, 310))) | {"llama": ((32, 32), (64, 32))}

# No size here is one that the fast kernels take without padding.
VISION = {"hidden_size": 96, "intermediate_size": 100, "patch_size": 8}
QWEN = VISION | {"depth": 2, "num_heads": 4, "num_position_embeddings": 36, "out_hidden_size": 128}
QWEN |= {"spatial_merge_size": 2}
USUAL = VISION | {"num_hidden_layers": 2, "num_attention_heads": 4}
GEMMA = USUAL | {"num_key_value_heads": 4, "head_dim": 24, "position_embedding_size": 256, "standardize": True}
OUTER = {
    "qwen4exp": {"vision_config": QWEN},
    "qwen35moe": {"vision_config": QWEN},
    "gemma4": {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "vision_config": GEMMA,
        "audio_config": None,
    },
    "llama": {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "vision_config": USUAL | {"model_type": "idefics3_vision", "image_size": 32, "layer_norm_eps": 1e-6},
        "scale_factor": 2,
        "pad_token_id": 0,
    },
}
PROCESSOR = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2], "size": {"longest_edge": 64}}


def picture(seed, size):
    """Blobs of colour with some noise."""
    rng = np.random.default_rng(seed)
    blobs = PIL.Image.fromarray(rng.integers(0, 200, (5, 5, 3), np.uint8)).resize(size, PIL.Image.Resampling.BILINEAR)
    return PIL.Image.fromarray(np.asarray(blobs) + rng.integers(0, 56, (size[1], size[0], 3), np.uint8))


def pictures(name):
    return [picture(seed, size) for seed, size in enumerate(SIZES[name])]


def folder_of(name):
    """It has model.gguf and mmproj.gguf from llama.cpp's converter, and expected.npz with tokens and their logits."""
    recipe = hashlib.sha256((llamacpp.HERE / "tiny.py").read_bytes() + Path(__file__).read_bytes()).hexdigest()[:12]

    def make(scratch):
        saved = scratch / "saved"
        kept = scratch / "kept"
        kept.mkdir()
        save(name, saved)
        llamacpp.convert(saved, kept / "model.gguf")
        llamacpp.convert(saved, kept / "mmproj.gguf", tower=True)
        tokens, logits = _oracle(name, saved)
        np.savez(kept / "expected.npz", tokens=tokens, logits=logits)
        return kept

    return llamacpp.once(f"seeing-{name}-{recipe}", make)


def expected(name):
    arrays = np.load(folder_of(name) / "expected.npz")
    return arrays["tokens"].tolist(), arrays["logits"]


def encoded(runner, name, tokens):
    """Takes the pictures through the runner's tower. Their tiles must fill the runs of placeholders in `tokens`."""
    tower = runner.loaded.tower
    edges = np.flatnonzero(np.diff(np.equal(tokens, PLACEHOLDER), prepend=False, append=False)).reshape(-1, 2)
    tiles = []
    for image in pictures(name):
        framing = tower.frame(*image.size, MAX_TOKENS)
        tiles += zip([part for part in framing.parts if not isinstance(part, str)], framing.cut(image), strict=True)
    spans = [
        ImageSpan(int(start), *tile, bytes([number]), lambda pixels=pixels: np.asarray(pixels))
        for number, ((start, _), (tile, pixels)) in enumerate(zip(edges, tiles, strict=True))
    ]
    assert [[span.start, span.end] for span in spans] == edges.tolist()
    images = SequenceImages(spans, tower.two_way)
    for span in spans:
        images.embeddings[span.digest] = runner.run(Encode(span, span.pixels())).embeddings
    return images


def save(name, folder):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    from support import tiny

    extras = {"use_bidirectional_attention": "vision"} if name == "gemma4" else {}
    tiny.save(name, folder, vocab_size=VOCAB, **extras)
    _add_markers(name, folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    if "text_config" not in config:
        inner = "model.language_model." if name == "gemma4" else "model.text_model."
        tensors = {key.replace("model.", inner, 1): tensor for key, tensor in tensors.items()}
        config = {"text_config": config, "tie_word_embeddings": config["tie_word_embeddings"]}
    config |= OUTER[name] | {"image_token_id": PLACEHOLDER}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    whole = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    generator = torch.Generator().manual_seed(1)
    for key, tensor in whole.state_dict().items():
        if any(part in key for part in ("visual", "vision", "connector")):
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim == 1:
                tensors[key] = 0.2 * noise + (0 if key.endswith("bias") else 0.6)
            else:
                tensors[key] = noise / (2 if "pos" in key else tensor[0].numel() ** 0.5)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _add_markers(name, folder):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = [*MARKERS[name], *(f"<row_1_col_{col}>" for col in range(1, VOCAB - END))]
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["extra_special_tokens"] = ["<|im_start|>", *markers]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _inputs(name):
    """What transformers' own image processors make of the pictures, and each tile's number of tokens."""
    import torch
    import transformers

    images = pictures(name)
    colours = {key: PROCESSOR[key] for key in ("image_mean", "image_std")}
    if name == "gemma4":
        inputs = transformers.Gemma4ImageProcessorPil(patch_size=8, max_soft_tokens=MAX_TOKENS)(images)
        counts = inputs.pop("num_soft_tokens_per_image")
        return {key: torch.as_tensor(np.array(value)) for key, value in inputs.items()}, counts
    if name == "llama":
        tiles = []
        for image in images:
            sizes = {"size": {"longest_edge": max(image.size)}, "max_image_size": {"longest_edge": 32}}
            tiles.append(transformers.Idefics3ImageProcessorPil(**colours, **sizes)(image, return_tensors="pt"))
        pixels = torch.cat([each["pixel_values"] for each in tiles], 1)
        return {"pixel_values": pixels}, [4] * pixels.shape[1]
    size = {"shortest_edge": 64 * 16 * 16, "longest_edge": MAX_TOKENS * 16 * 16}
    inputs = transformers.Qwen2VLImageProcessorPil(**colours, patch_size=8, size=size)(images, return_tensors="pt")
    return dict(inputs), (inputs["image_grid_thw"].prod(1) // 4).tolist()


def _oracle(name, folder):
    """The images are so near each other that one block of sparse attention has tokens of both."""
    import torch
    import transformers

    inputs, counts = _inputs(name)
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 300, 8 - counts[0] % 4).tolist()
    for count in counts:
        tokens += [START, *[PLACEHOLDER] * count, END]
    ids = torch.tensor([tokens + rng.integers(0, 300, 30).tolist()])
    if name != "llama":
        inputs["mm_token_type_ids"] = (ids == PLACEHOLDER).int()
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    with torch.inference_mode():
        return ids[0].numpy(), model(input_ids=ids, **inputs, use_cache=False).logits[0].numpy()
