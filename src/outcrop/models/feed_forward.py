"""SwiGLU networks: one dense, or a mixture of experts with an optional shared one."""

from outcrop.kernels.memory import Array
from outcrop.memory.layout import Layout
from outcrop.models.step import Step


class Dense:
    def __init__(self, layout: Layout, block: str, hidden: int, suffix: str = "") -> None:
        width = layout.settings.count("embedding_length")
        self.inner = layout.linear(width, {f"{block}ffn_{name}{suffix}": hidden for name in ("gate", "up")})
        self.outer = layout.linear(hidden, {f"{block}ffn_down{suffix}": width})

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        step.ops.product(step.ops.product(x, self.inner), self.outer, out, swiglu=True)


class Mixture:
    def __init__(self, layout: Layout, block: str, shared: bool = False) -> None:
        settings = layout.settings
        width = settings.count("embedding_length")
        hidden = settings.count("expert_" * ("expert_feed_forward_length" in settings) + "feed_forward_length")
        count = settings.count("expert_count", most=1024)
        top_k = settings.count("expert_used_count", most=min(count, 64))
        self.experts = layout.routed(block, width, hidden, count, top_k)
        gate = {f"{block}ffn_gate_inp_shexp": 1} if shared else {}
        self.router = layout.linear(width, {f"{block}ffn_gate_inp": self.experts.count} | gate)
        self.shared = None
        if shared:
            self.shared = Dense(layout, block, settings.count("expert_shared_feed_forward_length"), "_shexp")

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        ops = step.ops
        logits, gate = ops.product(x, self.router).split(self.experts.count, 1)
        work = step.experts.dispatch(self.experts, x, logits)
        if not self.shared:
            return step.experts.finish(work, step.experts.start(work), out)
        # The shared expert runs in the shadows of the dispatch and of the others' first product.
        hidden = ops.product(x, self.shared.inner, beside=True)
        routed = step.experts.start(work)
        shared = ops.product(hidden, self.shared.outer, swiglu=True, beside=True)
        return step.experts.finish(work, routed, out, shared, gate)
