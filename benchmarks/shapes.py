"""The parts from which a family's published tensors and keys are listed."""

from collections.abc import Callable
from dataclasses import dataclass, field

from make_model import Tensor


class Layer:
    """Collects one layer's tensors. Shapes have the row length first."""

    def __init__(self, index: int, width: int) -> None:
        self.index = index
        self.width = width
        self.tensors: list[Tensor] = []

    def matrix(self, name: str, *shape: int, kind: str = "Q4_K") -> None:
        """llama.cpp gives rows that K-quants do not fit a type with smaller blocks."""
        kind = "Q5_1" if kind == "Q4_K" and shape[0] % 256 else kind
        self.tensors.append(Tensor(f"blk.{self.index}.{name}.weight", shape, kind))

    def fixed(self, name: str, *shape: int, value: float = 1.0) -> None:
        self.tensors.append(Tensor(f"blk.{self.index}.{name}", shape, "F32", constant=value))

    def norms(self, *names: str, size: int = 0, value: float = 1.0) -> None:
        for name in names:
            self.fixed(f"{name}.weight", size or self.width, value=value)

    def attention(self, queries: int, kv: int, attended: int, kind: str = "Q4_K", parts: str = "qkv") -> None:
        for name in parts:
            self.matrix(f"attn_{name}", self.width, queries if name == "q" else kv, kind=kind)
        self.matrix("attn_output", attended, self.width, kind=kind)

    def biases(self, queries: int, kv: int) -> None:
        for name in "qkv":
            self.fixed(f"attn_{name}.bias", queries if name == "q" else kv, value=0.01)

    def network(self, hidden: int, suffix: str = "", *experts: int, kind: str = "Q4_K") -> None:
        for name in ("gate", "up"):
            self.matrix(f"ffn_{name}{suffix}", self.width, hidden, *experts, kind=kind)
        self.matrix(f"ffn_down{suffix}", hidden, self.width, *experts, kind=kind)

    def experts(self, count: int, hidden: int, kind: str = "Q4_K") -> None:
        self.matrix("ffn_gate_inp", self.width, count, kind="F32")
        self.network(hidden, "_exps", count, kind=kind)

    def delta_net(self, value_heads: int, gates: dict[str, int]) -> None:
        values = 128 * value_heads
        self.matrix("attn_qkv", self.width, 4096 + values)
        self.matrix("attn_gate", self.width, values)
        for name, rows in gates.items():
            self.matrix(name, self.width, rows, kind="Q8_0")
        self.matrix("ssm_conv1d", 4, 4096 + values, kind="F32")
        self.matrix("ssm_out", values, self.width)
        self.fixed("ssm_a", value_heads, value=-0.1)
        self.fixed("ssm_dt.bias", value_heads, value=0.0)
        self.norms("ssm_norm", size=128)


def heads(count: int, kv: object, key: int, value: int = 0) -> dict:
    sizes = {"head_count": count, "head_count_kv": kv, "key_length": key, "value_length": value or key}
    return {f"attention.{name}": size for name, size in sizes.items()}


def mixture(count: int, used: int, hidden: int) -> dict:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}


@dataclass(frozen=True)
class Family:
    architecture: str
    layers: int
    width: int
    vocabulary: int
    fill: Callable[[Layer], None]
    keys: Callable[[int], dict]  # It is given the number of layers.
    embedding_type: str = "Q8_0"
    output_type: str = "Q5_0"
    other_tensors: list[Tensor] = field(default_factory=list)  # These belong to no layer.
    fill_head: Callable[[Layer], None] | None = None  # It lists the MTP head, which follows the last layer.
    first_special: int = 151329
