"""What a device can do, stated as plain facts, so that no other code has to ask what kind of device it is."""

from dataclasses import dataclass

TURING = 75  # The first architecture whose tensor cores Outcrop uses. Volta's lack the instructions that it needs.


@dataclass(frozen=True)
class Capabilities:
    kind: str  # The word for it in `--device` and in output. Decisions are made on the other fields.
    has_vram: bool  # It has memory of its own. Experts are then cached there, and the CPU computes beside it.
    processors: int  # A GPU's multiprocessors, or the threads of the CPU's pool.
    warp_size: int = 1  # Threads that run in lockstep.
    shared_bytes: int = 0  # The most shared memory that a GPU gives one thread block.
    matrix_cores: bool = False  # A GPU without them runs the SIMT kernels, on dp4a and fp32.
    prefers_int8: bool = False  # Its matrix cores run Outcrop's matmuls faster in int8 than in fp16.
    overlaps_launches: bool = False  # A kernel can start while the one before it is ending.
    has_watchdog: bool = False  # It drives a display, so the system resets it if a kernel runs for 2 s.


def cpu_capabilities(threads: int) -> Capabilities:
    return Capabilities("cpu", has_vram=False, processors=threads)


def cuda_capabilities(
    processors: int = 64, shared_bytes: int = 99 << 10, architecture: int = 86, has_watchdog: bool = False
) -> Capabilities:
    """The defaults describe a middling GeForce card, which `plan` imagines when there is none."""
    return Capabilities(
        "cuda",
        has_vram=True,
        processors=processors,
        warp_size=32,
        shared_bytes=shared_bytes,
        matrix_cores=architecture >= TURING,
        prefers_int8=architecture != 90,  # Hopper alone has warp-group matmuls, which serve fp16.
        overlaps_launches=architecture >= 90,
        has_watchdog=has_watchdog,
    )
