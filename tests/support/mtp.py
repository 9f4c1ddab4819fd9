"""Tiny models with an MTP head, and two oracles for its drafts. The conventions are llama.cpp's.

The head is block L, after a trunk of L layers. It has its own K/V and indexer cache, with one row per position.
Row q takes token q and the state h[q-1], rotates by position q, and predicts token q+1. h[-1] is zeros, and row 0 is
an ordinary row that later ones attend to. h[p] is the trunk's wherever the trunk has read position p; otherwise it is
what the head's row p handed on. So after a verification, accepted rows are made again from the trunk's states.

rms(x) = x / sqrt(mean(x^2) + eps) over the W values of one stream; GGUF norms already include their +1. Shapes are in
numpy's order, names are under `blk.L.` and end in `.weight`, and e = rms(token_embd[token]) * nextn.enorm.

qwen4exp, with S streams and rank K:
    h        the trunk's residual [S, W] after its last layer, before the output_hc read
    R[s]     = nextn.eh_proj @ concat(e, rms(h[s]) * nextn.hnorm[s])
    R        = one ordinary layer: hc_attn read, QSA, write, hc_ffn read, MoE, write. No PLE
    logits   = output @ read(R), with nextn.hc_head_{norm,down,up} in the place of output_hc_*
    handed on: R, before that read
    nextn.eh_proj [W, 2W]; nextn.enorm [W]; nextn.hnorm and nextn.hc_head_norm [S*W];
    nextn.hc_head_down [K, S*W]; nextn.hc_head_up [S*W, K]; attention.compress_ratios[L] is the trunk's ratio

qwen35moe:
    h        the trunk's [W] after output_norm, which is what its output matrix reads
    x        = nextn.eh_proj @ concat(e, rms(h) * nextn.hnorm)
    x       += attention(rms(x) * attn_norm);  x += moe(rms(x) * post_attention_norm)
    y        = rms(x) * nextn.shared_head_norm, or output_norm in a file without it
    logits   = output @ y
    handed on: y, after that norm
    nextn.eh_proj [W, 2W]; nextn.enorm, nextn.hnorm and nextn.shared_head_norm [W]

The other tensors of block L have the names and shapes of a trunk attention layer's. `block_count` is L + 1,
`nextn_predict_layers` is 1 and `attention.recurrent_layers[L]` is false, whatever full_attention_interval says.
"""

import hashlib
import json
import os
import subprocess
import sys

import numpy as np

from outcrop.files.gguf import ModelFile, writer
from outcrop.files.gguf.header import padded
from support import llamacpp
from support.edited import Copy, raw_bytes

NAMES = ("qwen4exp", "qwen35moe", "qwen35", "qwen3next", "glm4moe", "deepseek2", "glm5next")
WITH_FORMULAS = NAMES[:2]
RECIPE = b"2"  # raise it when `save` changes
GLM_NAMES = {
    "fc.weight": "eh_proj.weight",
    "pre_fc_norm_embedding.weight": "enorm.weight",
    "pre_fc_norm_hidden.weight": "hnorm.weight",
    "norm.weight": "shared_head.norm.weight",
}

# llamacpp_convert leaves out the head of any class that says it can export one.
CONVERT = """
import sys, conversion.qwen, conversion.qwen4exp, conversion.glm, llamacpp_convert
conversion.qwen._QwenMtpMixin.supports_mtp_export = conversion.qwen4exp.Qwen4ExpTextModel.supports_mtp_export = False
conversion.glm.Glm4MoeModel.supports_mtp_export = conversion.glm.Glm4MoeLiteModel.supports_mtp_export = False
conversion.glm.Glm5NextModel.supports_mtp_export = False
for folder in sys.argv[1:]:
    llamacpp_convert.convert(folder, folder + ".gguf", "f32", False, False)
"""


def head_file(name):
    """The tiny model of that name with a head in the same F32 file, from llama.cpp's converter."""
    if name == "deepseek4":
        return deepseek_folder() / "whole.gguf"

    def make(scratch):
        folders = [save(each, scratch / each) for each in NAMES]  # together: the converter is slow to start
        paths = os.pathsep.join(map(str, (llamacpp.source(), llamacpp.source() / "gguf-py", llamacpp.HERE)))
        subprocess.run([sys.executable, "-Pc", CONVERT, *folders], env=os.environ | {"PYTHONPATH": paths}, check=True)
        kept = scratch / "kept"
        kept.mkdir()
        for made in scratch.glob("*.gguf"):
            made.rename(kept / made.name)
        return kept

    return llamacpp.once(f"tiny-mtp-{_recipe()}", make) / f"{name}.gguf"


def _recipe():
    return hashlib.sha256((llamacpp.HERE / "tiny.py").read_bytes() + RECIPE).hexdigest()[:12]


def deepseek_folder():
    """DeepSeek V4's checkpoint with a head, under `saved`. llama.cpp writes that head only apart, as `head.gguf`.

    That file keeps the head's last mix of the streams under the names of the model's. `whole.gguf` is the model with
    all of the head's tensors, that mix too, so its drafts are the head's.
    """

    def make(scratch):
        import torch
        from safetensors.torch import load_file, save_file

        from support import tiny

        saved = scratch / "kept/saved"
        tiny.save("deepseek4", saved, num_nextn_predict_layers=1, compress_ratios=[0, 4, 128, 4, 0])
        tensors = {key: tensor.clone() for key, tensor in load_file(saved / "model.safetensors").items()}
        shapes = {key: tensors[key].shape for key in ("norm.weight", "hc_head_fn", "hc_head_base", "hc_head_scale")}
        shapes |= {f"{part}norm.weight": (128,) for part in "eh"} | {f"{part}_proj.weight": (128, 128) for part in "eh"}
        for key, tensor in tensors.items():
            if key.startswith("layers.2.") and ".compressor." not in key:
                shapes[key.removeprefix("layers.2.")] = tensor.shape
        generator = torch.Generator().manual_seed(1)
        for key, shape in sorted(shapes.items()):
            noise = torch.randn(shape, generator=generator)
            tensors[f"mtp.0.{key}"] = noise * shape[-1] ** -0.5 if shape[1:] else 1 + 0.2 * noise
        save_file(tensors, saved / "model.safetensors", {"format": "pt"})

        llamacpp.convert(saved, saved.with_name("model.gguf"))
        llamacpp.convert(saved, saved.with_name("head.gguf"), head=True)
        whole = Copy(saved.with_name("head.gguf"))
        whole.tensors = Copy(saved.with_name("model.gguf")).tensors | whole.tensors
        whole.write(saved.with_name("whole.gguf"))
        return saved.parent

    return llamacpp.once(f"tiny-mtp-deepseek4-{_recipe()}", make)


def save(name, folder):
    """A tiny checkpoint with random `mtp.*` tensors, named as the published ones are."""
    import torch
    from safetensors.torch import load_file, save_file

    from support import tiny

    tiny.save(name, folder)
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    text_config = config.get("text_config", config)
    width = text_config["hidden_size"]
    streams = text_config.get("hc_count", 1)
    shapes = {"pre_fc_norm_embedding.weight": (width,), "pre_fc_norm_hidden.weight": (streams * width,)}
    if name == "qwen4exp":
        shapes |= {"fc_embedding.weight": (width, width), "fc_hidden.weight": (width, width)}
    else:
        shapes["fc.weight"] = width, 2 * width
    for key, tensor in tensors.items():
        key = key.removeprefix("model.").removeprefix("language_model.")
        is_in_head = not key.startswith("layers.3.hc_")  # GLM-5.3's head has one stream.
        if is_in_head and key.startswith(("layers.3.", "hyper_connection_mixer.", "norm.")):
            shapes[key.replace("layers.3.", "layers.0.")] = tensor.shape
    names = {key: f"mtp.{key}" for key in shapes}
    if "num_nextn_predict_layers" in text_config:  # GLM saves its head as one more layer.
        text_config["num_nextn_predict_layers"] = 1
        names = {key: "model.layers.4." + GLM_NAMES.get(key, key.removeprefix("layers.0.")) for key in shapes}
    generator = torch.Generator().manual_seed(1)
    for key, shape in sorted(shapes.items()):
        tensors[names[key]] = torch.randn(shape, generator=generator) * (shape[-1] ** -0.5 if shape[1:] else 0.2)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    text_config["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def split(path, main, head, shared=True):
    """Writes a file's trunk to `main` and its head to `head`, and returns both paths.

    A shared head is as unsloth's: it has no embedding or output, and its compress ratio is 0.
    """
    with ModelFile(path) as file:
        prefix = f"{file.architecture}."
        depth = file.layers
        keys = dict(file.metadata)
        own = [name for name in file.tensors if name.startswith(f"blk.{depth}.")]
        trunk = keys | {prefix + "block_count": depth}
        del trunk[prefix + "nextn_predict_layers"]
        for key in keys.keys() & {prefix + "attention.compress_ratios", prefix + "attention.recurrent_layers"}:
            trunk[key] = keys[key][:depth]
            if shared:
                keys[key] = np.append(trunk[key], np.zeros(1, keys[key].dtype))
        _write(main, file, trunk, [name for name in file.tensors if name not in own])
        if shared:
            _write(head, file, keys | {prefix + "nextn_shared_target_tensors": True}, own)
        else:
            _write(head, file, keys, ["token_embd.weight", "output.weight", *own])
    return main, head


def _write(path, file, metadata, names):
    path.parent.mkdir(parents=True, exist_ok=True)
    parts = [writer.header(metadata, [(name, file.tensors[name].shape, file.tensors[name].quant) for name in names])]
    parts += [raw_bytes(file, name).tobytes() for name in names]
    path.write_bytes(b"".join(part.ljust(padded(len(part)), b"\0") for part in parts))


def reference(name, tokens, depth, model=None):
    """The logits [depth, vocabulary] of greedy drafts, when the trunk has read all of `tokens` but the last."""
    model = model or Formulas(head_file(name))
    tokens = list(tokens)
    drafts = []
    states = model.trunk(tokens)
    states = np.concatenate([np.zeros_like(states[:1]), states[:-1]])
    for _ in range(depth):
        logits, handed = model.head(tokens, states)
        drafts.append(logits[-1])
        tokens.append(int(logits[-1].argmax()))
        states = np.concatenate([states, handed[-1:]])
    return np.array(drafts, np.float32)


def llamacpp_drafts(path, tokens, depth, *assistant):
    """The same from llama.cpp, for a file that has its head inside, or for one with an assistant's file."""
    ids = np.array(tokens, np.int32).tobytes()
    output = llamacpp.run(llamacpp.driver("mtp_driver"), path, depth, *assistant, stdin=ids)
    return np.frombuffer(output, np.float32).reshape(depth, -1).copy()


def _times(matrix, x):
    return np.einsum("oi,...i->...o", matrix, x)  # BLAS threads crawl on a busy machine


def _rms(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _silu(x):
    return x * _sigmoid(x)


def _softmax(x):
    x = np.exp(x - x.max(-1, keepdims=True))
    return x / x.sum(-1, keepdims=True)


def _conv(x, kernel, dilation=1):
    """Causal and per channel, with the oldest tap first."""
    taps = kernel.shape[1]
    padded = np.pad(x, (((taps - 1) * dilation, 0), (0, 0)))
    return sum(padded[i * dilation :][: len(x)] * kernel[:, i] for i in range(taps))


class Formulas:
    """A whole F32 file in float64, with no cache. A residual is [positions, streams, width]."""

    def __init__(self, path):
        with ModelFile(path) as file:
            self.depth = file.layers
            self.keys = {key.removeprefix(f"{file.architecture}."): value for key, value in file.metadata.items()}
            self.w = {
                name.removesuffix(".weight"): raw_bytes(file, name).view(np.float32).reshape(tensor.shape).astype(float)
                for name, tensor in file.tensors.items()
            }
        self.streams = self.keys.get("hyper_connection.count", 1)
        self.hyper = self.streams > 1
        self.eps = self.keys["attention.layer_norm_rms_epsilon"]

    def embed(self, tokens):
        return self.w["token_embd"][tokens]

    def rotary(self, positions):
        """[position, pair], or one column that serves every pair."""
        return positions[:, None]

    def trunk(self, tokens):
        """The state that each position hands to the head."""
        r = np.repeat(self.embed(tokens)[:, None], self.streams, 1)
        for i in range(self.depth):
            if i in self.keys.get("ple.layers", ()):
                r = r + self.ngrams(f"blk.{i}.ple_", tokens, r)
            r = self.layer(i, r)
        return r if self.hyper else self.norm("output_norm", r)

    def head(self, tokens, states):
        """The logits of every row, and the states that the rows hand on."""
        b = f"blk.{self.depth}.nextn."
        e = np.repeat(self.norm(b + "enorm", self.embed(tokens))[:, None], self.streams, 1)
        r = self.layer(self.depth, self.matmul(b + "eh_proj", np.concatenate([e, self.norm(b + "hnorm", states)], -1)))
        if self.hyper:
            return self.matmul("output", self.read(b + "hc_head", r)[0]), r
        r = self.norm(b + "shared_head_norm", r)
        return self.matmul("output", r[:, 0]), r

    def matmul(self, name, x):
        return _times(np.atleast_2d(self.w[name]), x)

    def norm(self, name, x):
        return _rms(x, self.eps) * self.w[name].reshape(-1, x.shape[-1])

    def read(self, name, r):
        n = self.norm(name + "_norm", r).reshape(len(r), -1)
        gate = _sigmoid(self.matmul(name + "_up", _silu(self.matmul(name + "_down", n) / self.streams)))
        return (gate * n).reshape(r.shape).mean(1), n

    def layer(self, i, r):
        b = f"blk.{i}."
        mixer = self.delta_net if b + "ssm_out" in self.w else self.attention
        for block, connection, norm in ((mixer, "hc_attn", "attn_norm"), (self.moe, "hc_ffn", "post_attention_norm")):
            if self.hyper:
                x, n = self.read(b + connection, r)
                gain = 2 * _sigmoid(self.matmul(f"{b}{connection}_inject", n) / self.streams)[..., None]
            else:
                x = self.norm(b + norm, r[:, 0])
                gain = 1
            r = r + gain * block(b, x)[:, None]
        return r

    def rope(self, x, positions):
        half = self.keys["rope.dimension_count"] // 2
        angle = self.rotary(positions)[:, None] * self.keys["rope.freq_base"] ** (-np.arange(half) / half)
        a = x[..., :half]
        b = x[..., half : 2 * half]
        cos = np.cos(angle)
        sin = np.sin(angle)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos, x[..., 2 * half :]], -1)

    def visible(self, b, x):
        at = np.arange(len(x))
        seen = at[:, None] >= at
        if not self.hyper:
            return seen
        ratio = int(self.keys["attention.compress_ratios"].max())
        size = self.keys["attention.indexer.key_length"]
        starts = at[: len(x) // ratio] * ratio
        pooled = self.matmul(b + "indexer.k_proj", x)[starts[:, None] + np.arange(ratio)].mean(1, keepdims=True)
        k = self.rope(self.norm(b + "indexer.k_norm", pooled), starts)[:, 0]
        q = self.matmul(b + "indexer.q_proj", x).reshape(len(x), -1, size)
        scores = np.maximum(self.rope(self.norm(b + "indexer.q_norm", q), at) @ k.T, 0).sum(1)
        for t in at:
            for block in np.argsort(-scores[t, : (t + 1) // ratio])[self.keys["attention.indexer.top_k"] // ratio :]:
                seen[t, block * ratio : (block + 1) * ratio] = False
        return seen

    def attention(self, b, x):
        at = np.arange(len(x))
        size = self.keys["attention.key_length"]
        q, k, v = (self.matmul(f"{b}attn_{part}", x).reshape(len(x), -1, size) for part in "qkv")
        gate = q[:, 1::2]
        q = self.rope(self.norm(b + "attn_q_norm", q[:, ::2]), at)
        k = self.rope(self.norm(b + "attn_k_norm", k), at)
        k, v = (np.repeat(each, q.shape[1] // each.shape[1], 1) for each in (k, v))
        weights = _softmax(np.where(self.visible(b, x), np.einsum("thd,shd->hts", q, k) / size**0.5, -np.inf))
        out = np.einsum("hts,shd->thd", weights, v) * _sigmoid(gate)
        return self.matmul(b + "attn_output", out.reshape(len(x), -1))

    def delta_net(self, b, x):
        size, keys, heads = (self.keys[f"ssm.{key}"] for key in ("state_size", "group_count", "time_step_rank"))
        mixed = _silu(_conv(self.matmul(b + "attn_qkv", x), self.w[b + "ssm_conv1d"])).reshape(len(x), -1, size)
        q, k, v = np.split(mixed, [keys, 2 * keys], 1)
        q, k = ((y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6))[:, np.arange(heads) % keys] for y in (q, k))
        beta = _sigmoid(self.matmul(b + "ssm_beta", x))[..., None]
        rate = np.logaddexp(0, self.matmul(b + "ssm_alpha", x) + self.w[b + "ssm_dt.bias"])
        state = np.zeros((heads, size, size))
        out = np.empty_like(v)
        for t in range(len(x)):
            state *= np.exp(self.w[b + "ssm_a"] * rate[t])[:, None, None]
            state += k[t][..., None] * (beta[t] * (v[t] - np.einsum("hkv,hk->hv", state, k[t])))[:, None]
            out[t] = np.einsum("hkv,hk->hv", state, q[t]) / size**0.5
        gate = (_sigmoid if self.hyper else _silu)(self.matmul(b + "attn_gate", x))
        return self.matmul(b + "ssm_out", self.norm(b + "ssm_norm", out).reshape(len(x), -1) * gate)

    def moe(self, b, x):
        def ffn(gate, up, down):
            return _times(down, _silu(_times(gate, x)) * _times(up, x))

        p = _softmax(self.matmul(b + "ffn_gate_inp", x))
        p *= p >= np.sort(p)[:, -self.keys["expert_used_count"], None]
        p /= p.sum(1, keepdims=True)
        shared, experts = ([self.w[f"{b}ffn_{m}_{kind}"] for m in ("gate", "up", "down")] for kind in ("shexp", "exps"))
        out = _sigmoid(self.matmul(b + "ffn_gate_inp_shexp", x)) * ffn(*shared)
        return out + sum(p[:, e, None] * ffn(*expert) for e, expert in enumerate(zip(*experts, strict=True)))

    def ngrams(self, b, tokens, r):
        end = self.keys["ple.eos_token_id"]
        rows = []
        m = self.keys["ple.layer_multipliers"].tolist()
        primes = self.keys["ple.head_vocab_sizes"].tolist()
        for older, last, token in zip([end, end, *tokens], [end, *tokens], tokens, strict=False):
            bigram = token * m[0] ^ last * m[1]
            hashes = bigram, bigram ^ (end if last == end else older) * m[2]
            rows.append([hashes[2 * h // len(primes)] % prime for h, prime in enumerate(primes)])
        e = self.w["per_layer_token_embd"][rows + self.keys["ple.head_offsets"].astype(int)].reshape(len(r), -1)
        key = self.norm(b + "norm_key", self.matmul(b + "key", e).reshape(r.shape))
        s = (key * self.norm(b + "norm_query", r)).sum(-1, keepdims=True) / r.shape[-1] ** 0.5
        u = _sigmoid(np.sign(s) * np.sqrt(np.maximum(abs(s), 1e-6))) * self.matmul(b + "value", e)[:, None]
        normed = self.norm(b + "norm_conv", u).reshape(len(r), -1)
        return u + _silu(_conv(normed, self.w[b + "conv1d"], self.keys["ple.ngram_size"])).reshape(r.shape)
