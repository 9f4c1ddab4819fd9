"""Records the branches of a short step that predict each layer's experts, and pull its misses early."""

from collections.abc import Sequence
from dataclasses import dataclass

from outcrop.experts.work_lists import VALUE_BYTES
from outcrop.kernels import structs, table
from outcrop.kernels.args import constant
from outcrop.kernels.memory import Array, Matrix, ceil_div
from outcrop.kernels.ops import Ops
from outcrop.kernels.specs import RouterSpec
from outcrop.kernels.table import Launch
from outcrop.memory.layout import Experts

MAX_PREDICTED = constant("MAX_PREDICTED")
PULLERS = constant("PREDICTION_PULLERS")
MAX_STAGE_BYTES = 12 << 20  # PCIe 5 carries this much in 280 microseconds, which is more than most layers take.
SCORING_THREADS = 128
# The pullers then have 128 KiB in flight. On an H200, half of that leaves PCIe idle, and more slows the other kernels.
PULLING_THREADS = 64


@dataclass(frozen=True)
class RouterInputs:
    """What a layer's choice of experts is computed from, apart from its `RouterSpec`."""

    x: Array
    matrix: Matrix
    logit_bias: Array | None = None
    softplus_bias: Array | None = None  # See `Ops.score_experts`, for this and the next.
    listed: Array | None = None


@dataclass(frozen=True)
class _Fork:
    """A point of the recording at which a branch can start."""

    launch: int  # The index of the launch that follows it.
    x: Array  # A router's input, which is complete by then.


class Predictor:
    """Owns the buffers that outlast a layer. It lasts for one recording, and must be made outside any scope."""

    def __init__(self, ops: Ops, cache_state: Array, layers: Sequence[Experts]) -> None:
        take = ops.emitter.buffers.take
        self._ops = ops
        self._cache_state = cache_state
        self._layers = len(layers)
        self._predictions = take(len(layers) * structs.Prediction.dtype.itemsize)
        self._scores = ops.new(layers[0].count)
        self._stage_bytes = min(MAX_STAGE_BYTES, MAX_PREDICTED * max(layer.nbytes for layer in layers))
        # A layer reads one stage while the next layer's experts arrive in the other.
        self._stages = take(self._stage_bytes), take(self._stage_bytes)
        self._fork: _Fork | None = None

    def predict(
        self, layer: Experts, router: RouterSpec, inputs: RouterInputs, tiers: structs.Tiers, cost: Array
    ) -> structs.Predicted | None:
        """Returns where the layer's dispatch finds what was predicted for it.

        Every layer must call this, in order, just before its dispatch is recorded. The two stages then take turns.
        """
        launches = self._ops.emitter.launches
        predicted = None
        if not self._fork:  # This is the first layer, which has no layer before it to be predicted from.
            clearing = structs.ClearPredictions(predictions=self._predictions, count=self._layers)
            launches.insert(0, Launch(table.CLEAR_PREDICTIONS, clearing, (1,)))
        elif table.PREDICT_ROUTES.takes(inputs.matrix.quant):
            predicted = structs.Predicted(
                prediction=self._predictions.at(layer.index * structs.Prediction.dtype.itemsize),
                stage=self._stages[layer.index % 2],
            )
            args = structs.Predict(
                size=self._ops.size,
                x=self._fork.x,
                scores=self._scores,
                router=inputs.matrix.data,
                logit_bias=inputs.logit_bias,
                sigmoid_bias=router.bias,
                softplus_bias=inputs.softplus_bias,
                listed=inputs.listed,
                tiers=tiers,
                cache_state=self._cache_state,
                cost=cost,
                out=predicted,
                stage_bytes=self._stage_bytes,
                cols=inputs.x.cols,
                experts=router.experts,
                top_k=router.top_k,
            )
            launches[self._fork.launch : self._fork.launch] = self._branch(args, inputs)
        self._fork = _Fork(len(launches), inputs.x)
        return predicted

    def _branch(self, args: structs.Predict, inputs: RouterInputs) -> list[Launch]:
        emitter = self._ops.emitter
        shared = 3 * VALUE_BYTES * emitter.rows * args.top_k
        pulling = Launch(table.PULL_PREDICTED, args, (PULLERS,), PULLING_THREADS, shared)
        if inputs.listed:
            return [pulling]
        grid = ceil_div(args.experts, SCORING_THREADS // emitter.capabilities.warp_size), emitter.rows
        return [Launch(table.PREDICT_ROUTES.of(inputs.matrix.quant), args, grid, SCORING_THREADS), pulling]
