"""Gated delta nets: linear attention with a state of fixed size."""

import numpy as np

from outcrop.kernels.memory import Array, Linear
from outcrop.kernels.specs import Convolution, DeltaNetSpec, DeltaRule
from outcrop.memory.layout import Layout
from outcrop.models.step import Step


def plain_inputs(layout: Layout, prefix: str, width: int, spec: DeltaNetSpec) -> Linear:
    """The projections that give the columns of `spec.widths`. Some converters merge two of them into one tensor."""

    def rows(merged: str, separate: dict[str, int]) -> dict[str, int]:
        if layout.has(f"{prefix}{merged}.weight"):
            return {prefix + merged: sum(separate.values())}
        return {prefix + name: count for name, count in separate.items()}

    qkv_cols, gate_cols, beta_cols, alpha_cols = spec.widths
    qkv_gate = rows("attn_qkv_gate", {"attn_qkv": qkv_cols, "attn_gate": gate_cols})
    beta_alpha = rows("ssm_beta_alpha", {"ssm_beta": beta_cols, "ssm_alpha": alpha_cols})
    return layout.linear(width, qkv_gate | beta_alpha)


class DeltaNet:
    def __init__(
        self, layout: Layout, prefix: str, width: int, spec: DeltaNetSpec, inputs: Linear | None = None
    ) -> None:
        qkv_cols = spec.qk_cols + spec.value_cols
        self._spec = spec
        self._inputs = inputs or plain_inputs(layout, prefix, width, spec)
        self._convolution = Convolution(
            taps=layout.vector(f"{prefix}ssm_conv1d.weight", qkv_cols, spec.conv_taps),
            recent=layout.recurrent((spec.conv_taps - 1) * qkv_cols),
        )
        self._rule = DeltaRule(
            rate=layout.vector(f"{prefix}ssm_a", spec.value_heads),
            bias=layout.vector(f"{prefix}ssm_dt.bias", spec.value_heads),
            state=layout.recurrent(spec.value_cols * spec.key_dim),
        )
        self._norm = layout.vector(f"{prefix}ssm_norm.weight", spec.value_dim)
        self._output = layout.linear(spec.value_cols, {f"{prefix}ssm_out": width})

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        ops = step.ops
        projected = ops.matmul(x, self._inputs).split(*self._spec.widths)
        mixed = ops.delta_net(self._spec, projected, self._convolution, self._rule, self._norm)
        ops.matmul(mixed, self._output, out)


class ChannelDeltaNet:
    """Kimi's delta attention (KDA): each key of a head decays at its own rate, by a factor of at least exp(lowest).

    The decays and the output's gate are each projected through one head's width.
    """

    def __init__(self, layout: Layout, prefix: str, width: int, spec: DeltaNetSpec, lowest: float) -> None:
        self._spec = spec
        cols = spec.value_cols
        rank = spec.key_dim
        if layout.has(f"{prefix}attn_qkv.weight"):
            qkv_rows = {f"{prefix}attn_qkv": 3 * cols}
        else:
            qkv_rows = {f"{prefix}attn_{name}": cols for name in "qkv"}
        other_rows = {f"{prefix}ssm_f_a": rank, f"{prefix}ssm_g_a": rank, f"{prefix}ssm_beta": spec.value_heads}
        self._inputs = layout.linear(width, qkv_rows | other_rows)
        self._alpha = layout.linear(rank, {f"{prefix}ssm_f_b": cols})
        self._gate = layout.linear(rank, {f"{prefix}ssm_g_b": cols})
        read_taps = [layout.floats(f"{prefix}ssm_conv1d_{name}.weight", cols, spec.conv_taps) for name in "qkv"]
        self._convolution = Convolution(
            taps=layout.constant(3 * cols * spec.conv_taps, lambda: np.concatenate([read() for read in read_taps])),
            recent=layout.recurrent((spec.conv_taps - 1) * 3 * cols),
        )
        self._rule = DeltaRule(
            rate=layout.vector(f"{prefix}ssm_a", spec.value_heads),
            bias=layout.vector(f"{prefix}ssm_dt.bias", cols),
            state=layout.recurrent(cols * spec.key_dim),
            lowest=lowest,
        )
        self._norm = layout.vector(f"{prefix}ssm_norm.weight", spec.value_dim)
        self._output = layout.linear(cols, {f"{prefix}attn_output": width})

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        ops = step.ops
        spec = self._spec
        projected = ops.matmul(x, self._inputs)
        qkv, low_alpha, low_gate, beta = projected.split(
            3 * spec.value_cols, spec.key_dim, spec.key_dim, spec.value_heads
        )
        alpha = ops.matmul(low_alpha, self._alpha)
        gate = ops.matmul(low_gate, self._gate, inputs_ready=True)
        mixed = ops.delta_net(spec, (qkv, gate, beta, alpha), self._convolution, self._rule, self._norm)
        ops.matmul(mixed, self._output, out)
