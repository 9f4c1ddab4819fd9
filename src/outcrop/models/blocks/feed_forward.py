"""SwiGLU networks: one dense, or a mixture of experts with an optional shared one."""

from dataclasses import dataclass

from outcrop.kernels.memory import Array
from outcrop.kernels.specs import Activation, RouterSpec, SharedExpert
from outcrop.memory.layout import Layout
from outcrop.models.step import Step


class FeedForward:
    def __init__(self, layout: Layout, prefix: str, width: int, hidden: int, suffix: str = "") -> None:
        self.gate_up = layout.linear(width, {f"{prefix}ffn_gate{suffix}": hidden, f"{prefix}ffn_up{suffix}": hidden})
        self.down = layout.linear(hidden, {f"{prefix}ffn_down{suffix}": width})

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        hidden = step.ops.matmul(x, self.gate_up)
        step.ops.matmul(hidden, self.down, out, Activation.SWIGLU)


@dataclass(frozen=True)
class MoeSpec:
    router: RouterSpec
    hidden: int
    shared_hidden: int | None = None  # None means that there is no shared expert.


class Moe:
    def __init__(self, layout: Layout, prefix: str, width: int, spec: MoeSpec) -> None:
        self._spec = spec
        self._experts = layout.routed(prefix, width, spec.hidden, spec.router.experts, spec.router.top_k)
        router_rows = {f"{prefix}ffn_gate_inp": spec.router.experts}
        if spec.shared_hidden is not None:
            router_rows[f"{prefix}ffn_gate_inp_shexp"] = 1  # The shared expert's gate is one more row of the router.
        self._router = layout.linear(width, router_rows)
        self._shared = None
        if spec.shared_hidden is not None:
            self._shared = FeedForward(layout, prefix, width, spec.shared_hidden, "_shexp")

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        logits = step.ops.matmul(x, self._router)
        shared = None
        if self._shared is not None:
            logits, shared_gate = logits.split(self._spec.router.experts, 1)
            shared = SharedExpert(self._shared.gate_up, self._shared.down, shared_gate)
        step.experts.moe(self._experts, self._spec.router, x, logits, out, shared)
