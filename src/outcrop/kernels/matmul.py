"""A matmul with everything that a backend may be asked for. Models use the plain `Ops.matmul`."""

from dataclasses import dataclass

from outcrop.kernels import structs
from outcrop.kernels.args import constant
from outcrop.kernels.constants import MATMULS_IN_FLIGHT, Constants
from outcrop.kernels.memory import Array, Linear, Matrix
from outcrop.kernels.specs import Activation

GROUP = 32  # Inputs are rounded to int8, and weights are decoded, in groups of this many columns.
MIXED_STREAMS = constant("HYPER_STREAMS")  # A matmul can end in a hyper-connection's mix only for this many streams.


@dataclass(frozen=True)
class Routing:
    """The work lists that make a matmul run over experts. A pair is a token with one of its chosen experts."""

    routes: structs.Routes
    experts: int
    top_k: int
    input_per_token: bool  # The input has a row for each token, and otherwise one for each pair.
    chosen: Array | None = None  # It holds each pair's expert.
    is_settled: bool = False  # An earlier matmul has waited for the lists, so they may be read before x is there.

    @property
    def pair_count(self) -> int:
        """The address of the number of this device's pairs, which follows that of its jobs."""
        return self.routes.sizes + 4


@dataclass(frozen=True)
class Matmul:
    """out = activation(x) times the transposed weights."""

    size: Array  # It holds the number of rows in use.
    x: Array
    weights: Linear
    out: Array
    activation: Activation = Activation.NONE
    silu_gain: float = 0.0  # Unless it is 0, the activation is silu(x * silu_gain).
    routing: Routing | None = None  # With it, `out` has a row for each pair.
    mix: Array | None = None  # With it, `out` is the mean over its streams of mix * sigmoid(the result).
    inputs_ready: bool = False  # x is older than the previous launch, so the two may overlap.
    extras: tuple[tuple[Matrix, Array], ...] = ()  # More matrices for the same input, each with its own output.

    def output_rows(self, rows: int) -> int:
        return rows * self.routing.top_k if self.routing else rows

    def input_rows(self, rows: int) -> int:
        return rows if self.routing and self.routing.input_per_token else self.output_rows(rows)

    def parts(self, constants: Constants) -> list[tuple[Matrix, structs.Matmul]]:
        """Each matrix with its kernel's arguments. The backend fills in the scratch memory and the shape."""
        routing = self.routing
        outputs = self.out.split(*(matrix.rows for matrix in self.weights))
        parts = []
        for index, (matrix, out) in enumerate([*zip(self.weights, outputs, strict=True), *self.extras]):
            # The first matrix's launch waits for x. Another waits before it would share an earlier one's counters.
            overlaps = self.inputs_ready if index == 0 else index % MATMULS_IN_FLIGHT != 0
            args = structs.Matmul(
                size=self.size,
                routes=routing.routes if routing else None,
                weights=matrix.data.address,
                codebooks=constants.codebooks,
                x=self.x,
                y=out,
                mix=self.mix,
                rows=matrix.rows,
                cols=matrix.cols,
                pairs_per_row=routing.top_k if routing and routing.input_per_token else 1,
                swiglu=self.activation is Activation.SWIGLU,
                silu_gain=self.silu_gain,
                inputs_ready=overlaps,
                weights_ready=False,
                packed=None,
                input_scales=None,
                partial=None,
                arrivals=None,
                gemv=None,
                gemm=None,
            )
            parts.append((matrix, args))
        return parts
