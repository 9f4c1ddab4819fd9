"""The lists in which the dispatch kernel tells one device which experts to compute, and for which tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from outcrop.kernels import structs
from outcrop.kernels.matmul import Matmul, Routing
from outcrop.kernels.memory import Array, ExpertFactors, Region
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import Activation
from outcrop.memory.layout import Experts

VALUE_BYTES = 4


class WorkLists:
    """A pair is a token with one of its chosen experts. A job is up to `job_tokens` pairs that share an expert."""

    def __init__(self, region: Region, layer: Experts, rows: int, job_tokens: int) -> None:
        pairs = rows * layer.top_k
        max_jobs = layer.count + pairs // job_tokens  # Hits are split further only with fewer pairs than experts.
        self._counts = region.take(3 * VALUE_BYTES)  # They are the numbers of jobs, of pairs, and of reads.
        self.read_count = self._counts.at(2 * VALUE_BYTES)
        self._jobs = region.take(max_jobs * structs.Job.dtype.itemsize)
        self._order = region.take(pairs * VALUE_BYTES)
        self.chosen = region.take(pairs * VALUE_BYTES)  # This is each pair's expert.
        self.weights = region.take(pairs * VALUE_BYTES)
        self.reads = region.take(layer.count * structs.Read.dtype.itemsize)

    @property
    def routes(self) -> structs.Routes:
        return structs.Routes(sizes=self._counts, jobs=self._jobs, order=self._order, weights=self.weights)

    def network(self, ops: Ops, layer: Experts, x: Array) -> "Network":
        hidden = ops.emitter.new(sum(matrix.rows for matrix in layer.gate_up), layer.top_k)
        outputs = ops.emitter.new(sum(matrix.rows for matrix in layer.down), layer.top_k)
        routing = Routing(self.routes, layer.count, layer.top_k, input_per_token=True, chosen=self.chosen)
        adapted = {
            factors: (ops.emitter.new(factors.down.rows, layer.top_k), ops.emitter.new(factors.up.rows, layer.top_k))
            for factors in (*layer.gate_up_factors, *layer.down_factors)
        }
        return Network(ops, layer, routing, x, hidden, outputs, adapted)


@dataclass(frozen=True)
class Network:
    """Records the products of the listed pairs with their experts. `hidden` and `out` have a row for each pair."""

    ops: Ops
    layer: Experts
    routing: Routing
    x: Array
    hidden: Array
    out: Array
    adapted: Mapping[ExpertFactors, tuple[Array, Array]]  # The results of each adapter's two matrices.

    @property
    def _per_pair(self) -> Routing:
        """The routing of every matmul after the first."""
        return replace(self.routing, input_per_token=False, is_settled=True)

    def gate_up(self) -> None:
        matmul = Matmul(self.ops.size, self.x, self.layer.gate_up, self.hidden, routing=self.routing)
        self._multiply(matmul, self.layer.gate_up_factors)

    def down(self) -> None:
        ops = self.ops
        layer = self.layer
        routing = self._per_pair
        hidden = ops.epilogue(self.hidden, layer.after_gate_up, routing)
        activation = Activation.NONE if layer.after_gate_up.gates else Activation.SWIGLU
        self._multiply(Matmul(ops.size, hidden, layer.down, self.out, activation, routing=routing), layer.down_factors)
        ops.epilogue(self.out, layer.after_down, routing)

    def _multiply(self, matmul: Matmul, all_factors: Sequence[ExpertFactors]) -> None:
        ops = self.ops
        lows = tuple((factors.down, self.adapted[factors][0]) for factors in all_factors)
        ops.emitter.matmul(replace(matmul, extras=lows))
        for factors in all_factors:
            low, delta = self.adapted[factors]
            ops.emitter.matmul(Matmul(ops.size, low, (factors.up,), delta, routing=self._per_pair))
            ops.add_pairs(matmul.out, delta, factors, self._per_pair)
