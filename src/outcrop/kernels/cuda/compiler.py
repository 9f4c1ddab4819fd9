"""Compiles one kernel at a time with NVRTC, and keeps the result on disk. It needs no GPU and no toolkit."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.kernels.device import Launch

SOURCES = Path(__file__).parent
# These fetch before they wait for their inputs.
EARLY = re.compile(r"gemv|gemm_small|dispatch|delta_(columns|net)|hyper_(down|up)|\w+_vec4")
# Blocks of 256 threads on one processor, which limits their registers.
RESIDENT = {"gemv": 4, "gemm_small": 3, "gemm|matmul_exact": 2}
REGISTERS = {"hyper_down": 96, "hyper_up": 96, "delta_net": 112}  # so that they fit beside their neighbours


@dataclass(frozen=True)
class Kernel:
    function: str
    args: str
    threads: int  # at most

    @classmethod
    def of(cls, launch: Launch) -> Self:
        return cls(launch.kernel, type(launch.args).__name__, max(256, 1 << (launch.threads - 1).bit_length()))

    @property
    def symbol(self) -> str:
        return "run_" + "".join(c if c.isalnum() else "_" for c in self.function.rstrip(">"))  # CUDA has a norm too

    @property
    def body(self) -> str:
        begin = "" if EARLY.match(self.function) else "await_inputs(); "
        return f"{{ {begin}{self.function}(args, this_team()); }}"

    @property
    def source(self) -> str:
        resident = next((n for name, n in RESIDENT.items() if re.match(name, self.function)), 1)
        limit = f"__launch_bounds__({self.threads}, {max(256 * resident // self.threads, 1)})"
        if registers := REGISTERS.get(self.function.partition("<")[0]):
            limit = f"__maxnreg__({registers})"
        head = f"{limit} {self.symbol}(const __grid_constant__ {self.args} args)"
        return f'#include "kernels.cu"\nextern "C" __global__ void {head} {self.body}\n'


@cache
def _sources_digest() -> bytes:
    paths = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cu"), *SOURCES.parent.glob("common/*.h")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def build(kernel: Kernel, architecture: int) -> bytes:
    from cuda.bindings import nvrtc

    def filled(size: Any, get: Any) -> bytes:
        get(program, out := bytearray(size(program)[1]))
        return bytes(out)

    target = "90a" if architecture == 90 else architecture  # with Hopper's own tensor instructions
    options = [f"--gpu-architecture=sm_{target}", "-std=c++17", "-default-device", "-ftz=true", f"-I{SOURCES}"]
    _, program = nvrtc.nvrtcCreateProgram(kernel.source.encode(), b"entry.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [os.fsencode(option) for option in options])[0]:
            log = filled(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
            raise OutcropError(
                f"The GPU kernel {kernel.function} does not compile for sm_{architecture}. "
                f"Upgrade nvidia-cuda-nvrtc, or use --device cpu.\n{log}"
            )
        return filled(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached(kernel: Kernel, architecture: int) -> bytes:
    """A file's name is a hash of all that went into it, and it starts with a hash of the rest."""
    key = hashlib.sha256(_sources_digest() + kernel.source.encode()).hexdigest()[:32]
    path = system.home() / "kernels" / f"sm_{architecture}-{key}.v1"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = build(kernel, architecture)
    with suppress(OSError):  # without a cache, only the next start is slower
        system.write_atomically(path, hashlib.sha256(code).digest() + code)
    return code
