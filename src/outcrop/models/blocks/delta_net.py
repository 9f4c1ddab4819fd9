"""The gated delta net: linear attention with a state of fixed size."""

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
        projected = ops.matmul(x, self._inputs)
        mixed = ops.delta_net(self._spec, projected, self._convolution, self._rule, self._norm)
        ops.matmul(mixed, self._output, out)
