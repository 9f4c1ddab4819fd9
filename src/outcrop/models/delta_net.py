"""The gated delta net: linear attention with a state of fixed size."""

from outcrop.kernels.memory import Array
from outcrop.memory.layout import Layout
from outcrop.models.step import Step


def is_recurrent(layout: Layout, layer: int) -> bool:
    if layer >= layout.layers:  # a draft head
        return False
    if "attention.recurrent_layers" in layout.settings:
        return bool(layout.settings.counts("attention.recurrent_layers", layer + 1)[layer])
    return (layer + 1) % layout.settings.count("full_attention_interval") != 0


class DeltaNet:
    def __init__(self, layout: Layout, block: str, silu_gate: bool) -> None:
        count, self.silu_gate = layout.settings.count, silu_gate
        width, taps, heads = count("embedding_length"), count("ssm.conv_kernel"), count("ssm.time_step_rank")
        key_heads, key_dim, inner = (
            count("ssm.group_count"),
            count("ssm.state_size", most=1024),
            count("ssm.inner_size"),
        )
        layout.settings.require(inner % heads == 0, "its delta net's width does not divide among its heads")
        self.shape = {"key_heads": key_heads, "key_dim": key_dim, "value_heads": heads, "value_dim": inner // heads}
        self.keys = 2 * key_heads * key_dim  # queries too
        self.widths = (mixed := self.keys + inner), inner, heads, heads
        parts: dict[str, int] = {}
        for merged, separate in (
            ("attn_qkv_gate", {"attn_qkv": mixed, "attn_gate": inner}),
            ("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}),
        ):
            parts |= {merged: sum(separate.values())} if layout.has(f"{block}{merged}.weight") else separate
        self.inputs = layout.linear(width, {block + name: rows for name, rows in parts.items()})
        self.taps = layout.vector(f"{block}ssm_conv1d.weight", mixed, taps)
        self.rate, self.bias = layout.vector(f"{block}ssm_a", heads), layout.vector(f"{block}ssm_dt.bias", heads)
        self.norm = layout.vector(f"{block}ssm_norm.weight", inner // heads)
        self.output = layout.linear(inner, {f"{block}ssm_out": width})
        self.recent, self.state = layout.recurrent((taps - 1) * mixed), layout.recurrent(inner * key_dim)
        self.eps = layout.settings.real("attention.layer_norm_rms_epsilon")

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        ops = step.ops
        qkv, gate, beta, alpha = ops.matmul(x, self.inputs).split(*self.widths)
        with ops.fusing():
            qkv = ops.conv(qkv, self.taps, self.recent, head=self.shape["key_dim"], unit_cols=self.keys)
            read = ops.delta(
                qkv=qkv, beta=beta, alpha=alpha, state=self.state, rate=self.rate, bias=self.bias, **self.shape
            )
            ops.gated_norm(read, gate, self.norm, self.eps, self.silu_gate)
        ops.matmul(read, self.output, out)
