"""Gated networks: one dense, or a mixture of experts with an optional shared one. The usual gate is SwiGLU."""

from dataclasses import dataclass, replace

from outcrop.experts.prediction import RouterInputs
from outcrop.kernels.memory import Array
from outcrop.kernels.specs import NO_EPILOGUE, Epilogue, RouterSpec, SharedExpert
from outcrop.memory.layout import Layout, Table
from outcrop.models.step import Block, Step


class FeedForward:
    def __init__(
        self, layout: Layout, prefix: str, width: int, hidden: int, suffix: str = "", gate: Epilogue = NO_EPILOGUE
    ) -> None:
        self.gate_up = layout.linear(width, {f"{prefix}ffn_gate{suffix}": hidden, f"{prefix}ffn_up{suffix}": hidden})
        self.down = layout.linear(hidden, {f"{prefix}ffn_down{suffix}": width})
        self._gate = gate

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        hidden = step.ops.epilogue(step.ops.matmul(x, self.gate_up), self._gate)
        step.ops.matmul(hidden, self.down, out, self._gate.next_activation)


class TieredNetwork:
    """A dense network as its layer's only expert. It then lies in VRAM if there is room, and otherwise in RAM."""

    def __init__(self, layout: Layout, prefix: str, width: int, hidden: int, gate: Epilogue) -> None:
        self._expert = layout.routed(prefix, width, hidden, count=1, top_k=1, after_gate_up=gate, suffix="")

    def __call__(self, step: Step, x: Array, out: Array) -> None:
        # With one expert, any number serves as its logit.
        step.experts.moe(self._expert, RouterSpec(experts=1, top_k=1), x, logits=x, out=out)


def dense_network(layout: Layout, prefix: str, width: int, hidden: int, gate: Epilogue = NO_EPILOGUE) -> Block:
    if layout.tiers_dense_networks:
        return TieredNetwork(layout, prefix, width, hidden, gate)
    return FeedForward(layout, prefix, width, hidden, gate=gate)


@dataclass(frozen=True)
class MoeSpec:
    router: RouterSpec
    hidden: int
    shared_hidden: int | None = None  # None means that there is no shared expert.
    gates_shared: bool = True  # The shared expert's gate is one more row of the router.
    by_sigmoid: bool = False  # The router has a bias for its choice: see `RouterSpec`.
    by_softplus: bool = False  # The same, with the root of a softplus in place of the sigmoid.
    listed: Table | None = None  # With `by_softplus`, it may give each token's experts, and then there is no bias.
    biased: bool = False  # The router's logits and every expert's matrices have biases.
    gate: Epilogue = NO_EPILOGUE
    shared_gate: Epilogue = NO_EPILOGUE  # It is to the shared expert what `gate` is to the others.


def _epilogues(layout: Layout, prefix: str, width: int, spec: MoeSpec) -> tuple[Epilogue, Epilogue]:
    """What follows the experts' first matmul, and their second."""
    experts = spec.router.experts
    if not spec.biased:
        return spec.gate, NO_EPILOGUE
    gate_up = layout.per_expert(experts, {f"{prefix}ffn_{name}_exps.bias": spec.hidden for name in ("gate", "up")})
    down = layout.per_expert(experts, {f"{prefix}ffn_down_exps.bias": width})
    return replace(spec.gate, biases=gate_up), Epilogue(biases=down)


class Moe:
    def __init__(self, layout: Layout, prefix: str, width: int, spec: MoeSpec) -> None:
        experts = spec.router.experts
        self._spec = spec
        self._choice = spec.router
        if spec.by_sigmoid:
            self._choice = replace(spec.router, bias=layout.vector(f"{prefix}exp_probs_b.bias", experts))
        self._softplus_bias = None
        if spec.by_softplus and not spec.listed:
            self._softplus_bias = layout.vector(f"{prefix}exp_probs_b.bias", experts)
        epilogues = _epilogues(layout, prefix, width, spec)
        self._experts = layout.routed(prefix, width, spec.hidden, experts, spec.router.top_k, *epilogues)
        self._gates_shared = spec.shared_hidden is not None and spec.gates_shared
        router_rows = {f"{prefix}ffn_gate_inp": experts}
        if self._gates_shared:
            router_rows[f"{prefix}ffn_gate_inp_shexp"] = 1
        self._router = layout.linear(width, router_rows)
        self._router_bias = layout.vector(f"{prefix}ffn_gate_inp.bias", experts) if spec.biased else None
        self._shared = None
        if spec.shared_hidden is not None:
            self._shared = FeedForward(layout, prefix, width, spec.shared_hidden, "_shexp")

    @property
    def routes_by_token_id(self) -> bool:
        return self._spec.listed is not None

    def __call__(self, step: Step, x: Array, out: Array, router_input: Array | None = None) -> None:
        listed = step.packed_rows(self._spec.listed) if self._spec.listed else None
        inputs = RouterInputs(router_input or x, self._router[0], self._router_bias, self._softplus_bias, listed)
        logits = step.ops.matmul(inputs.x, self._router)
        if self._router_bias:
            step.ops.add_bias(logits, self._router_bias)
        if self._spec.by_softplus:
            step.ops.score_experts(logits, self._choice.top_k, self._softplus_bias, listed)
        shared_gate = None
        if self._gates_shared:
            logits, shared_gate = logits.split(self._choice.experts, 1)
        shared = None
        if self._shared:
            shared = SharedExpert(self._shared.gate_up, self._shared.down, shared_gate, self._spec.shared_gate)
        step.experts.moe(self._experts, self._choice, x, logits, out, shared, inputs)


def needs_only_its_input(block: Block) -> bool:
    """Whether it is a network whose output for a row depends on nothing but its input for that row."""
    if isinstance(block, Moe):
        return not block.routes_by_token_id
    return isinstance(block, FeedForward | TieredNetwork)
