"""What the launches of all the GPU's matmuls are worked out from."""

from dataclasses import dataclass

from outcrop.files.gguf import Quant
from outcrop.kernels import structs, table
from outcrop.kernels.args import constant
from outcrop.kernels.constants import codebook_bytes
from outcrop.kernels.emitter import Emitter
from outcrop.kernels.matmul import Routing
from outcrop.kernels.memory import Matrix, ceil_div

WARP = 32
COPY_ALIGNMENT = 16  # Weights go to shared memory in aligned pieces of this many bytes.
STAGING_SLACK = constant("STAGING_SLACK")
STATIC_BYTES = 2048  # No kernel's own shared variables take more.
SMALL_JOB_TOKENS = 8


def floor_log2(n: int) -> int:
    return max(n, 1).bit_length() - 1


@dataclass(frozen=True)
class Part:
    """One matrix of a matmul."""

    emitter: Emitter
    routing: Routing | None
    matrix: Matrix
    args: structs.Matmul

    @property
    def quant(self) -> Quant:
        return self.matrix.quant

    @property
    def processors(self) -> int:
        return self.emitter.capabilities.processors

    @property
    def shared_limit(self) -> int:
        return self.emitter.capabilities.shared_bytes

    @property
    def shared_room(self) -> int:
        """The shared memory that a block has for weights and inputs."""
        return self.shared_room_of(processor_blocks=1)

    def shared_room_of(self, processor_blocks: int) -> int:
        """The same if so many blocks share a processor."""
        return self.shared_limit // processor_blocks - STATIC_BYTES - codebook_bytes(self.quant)

    @property
    def mixes(self) -> bool:
        return self.args.mix.data != 0

    @property
    def may_split(self) -> bool:
        """Whether several blocks may share a row's columns."""
        return not (self.routing or self.emitter.deterministic or self.mixes)

    def jobs(self, job_tokens: int) -> int:
        """The most jobs that a step can have. Each expert's last job may be part empty.

        A sparse step has fewer pairs than experts, so there this allows for a job for each pair.
        """
        if not self.routing:
            return ceil_div(self.emitter.rows, job_tokens)
        pairs = self.emitter.rows * self.routing.top_k
        return min(pairs, self.routing.experts + pairs // job_tokens)

    def emit(
        self, kernel: table.Kernel[structs.Matmul], grid: tuple[int, ...], threads: int, shared: int, at_least: int = 0
    ) -> None:
        """The block's shared memory holds the codebook and then `shared` bytes, and is padded to `at_least`."""
        self.emitter.emit(kernel, self.args, grid, threads, max(codebook_bytes(self.quant) + shared, at_least))
