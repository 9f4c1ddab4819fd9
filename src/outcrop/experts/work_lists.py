"""The lists in which the dispatch kernel tells one device which experts to compute, and for which tokens."""

from outcrop.kernels import structs
from outcrop.kernels.matmul import Matmul, Routing
from outcrop.kernels.memory import Array, Region
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import Activation
from outcrop.memory.layout import Experts

VALUE_BYTES = 4


class WorkLists:
    """A pair is a token with one of its chosen experts. A job is up to `job_tokens` pairs that share an expert."""

    def __init__(self, region: Region, layer: Experts, rows: int, job_tokens: int) -> None:
        pairs = rows * layer.top_k
        max_jobs = layer.count + pairs // job_tokens
        self._counts = region.take(3 * VALUE_BYTES)  # They are the numbers of jobs, of pairs, and of reads.
        self.read_count = self._counts.at(2 * VALUE_BYTES)
        self._jobs = region.take(max_jobs * structs.Job.dtype.itemsize)
        self._order = region.take(pairs * VALUE_BYTES)
        self.weights = region.take(pairs * VALUE_BYTES)
        self.reads = region.take(layer.count * structs.Read.dtype.itemsize)

    @property
    def routes(self) -> structs.Routes:
        return structs.Routes(sizes=self._counts, jobs=self._jobs, order=self._order, weights=self.weights)

    def matmuls(self, ops: Ops, layer: Experts, x: Array) -> tuple[Matmul, Matmul]:
        """The products of the listed pairs with their experts' gate and up, and then down. Each has a row per pair."""
        hidden = ops.emitter.new(sum(matrix.rows for matrix in layer.gate_up), layer.top_k)
        outputs = ops.emitter.new(sum(matrix.rows for matrix in layer.down), layer.top_k)
        by_token = Routing(self.routes, layer.count, layer.top_k, input_per_token=True)
        by_pair = Routing(self.routes, layer.count, layer.top_k, input_per_token=False)
        gate_up = Matmul(ops.size, x, layer.gate_up, hidden, routing=by_token)
        return gate_up, Matmul(ops.size, hidden, layer.down, outputs, Activation.SWIGLU, routing=by_pair)
