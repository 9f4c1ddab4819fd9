"""Compiles one kernel at a time with NVRTC, and keeps the result on disk. It needs no GPU and no toolkit."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.kernels.table import Kernel, Launch

SOURCES = Path(__file__).parent
OPTIONS = ("-std=c++17", "-default-device", "-ftz=true")
USUAL_THREADS = 256
DIGEST_BYTES = 32


@dataclass(frozen=True)
class EntryPoint:
    """The `__global__` function around a kernel. It is compiled for blocks of up to `max_threads` threads."""

    kernel: Kernel[Any]
    max_threads: int = USUAL_THREADS

    @classmethod
    def of(cls, launch: Launch) -> Self:
        power_of_two = 1 << (launch.threads - 1).bit_length()
        return cls(launch.kernel, max(USUAL_THREADS, power_of_two))

    @property
    def symbol(self) -> str:
        """It has a prefix, since CUDA has a function called `norm` too."""
        return "run_" + "".join(char if char.isalnum() else "_" for char in self.kernel.function.rstrip(">"))

    @property
    def args_type(self) -> str:
        return self.kernel.args.__name__

    @property
    def body(self) -> str:
        wait = "" if self.kernel.waits_itself else "await_inputs(); "
        return f"{{ {wait}{self.kernel.function}(args, this_team()); }}"

    @property
    def source(self) -> str:
        if self.kernel.max_registers:
            limit = f"__maxnreg__({self.kernel.max_registers})"
        else:
            blocks = max(self.kernel.resident_blocks * USUAL_THREADS // self.max_threads, 1)
            limit = f"__launch_bounds__({self.max_threads}, {blocks})"
        signature = f"{limit} {self.symbol}(const __grid_constant__ {self.args_type} args)"
        return f'#include "kernels.cu"\nextern "C" __global__ void {signature} {self.body}\n'


@cache
def sources_digest() -> bytes:
    paths = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cu"), *SOURCES.parent.glob("common/*.h")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


@cache
def compiler_version() -> str:
    """The library that loads tells only its major and minor version, so its package's patch level is added."""
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    try:
        package = metadata.version("nvidia-cuda-nvrtc")
    except metadata.PackageNotFoundError:
        package = "a toolkit"
    return f"{major}.{minor} from {package}"


def _options(architecture: int) -> list[str]:
    target = "90a" if architecture == 90 else architecture  # The suffix allows Hopper's own tensor instructions.
    return [f"--gpu-architecture=sm_{target}", *OPTIONS]


def compile_source(source: str, architecture: int, description: str) -> bytes:
    """Returns the cubin. The source can include this folder's files."""
    from cuda.bindings import nvrtc

    def output(get_size: Any, get: Any) -> bytes:
        out = bytearray(get_size(program)[1])
        get(program, out)
        return bytes(out)

    options = [os.fsencode(option) for option in (*_options(architecture), f"-I{SOURCES}")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"entry.cu", 0, [], [])
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if failure:
            log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode(errors="replace")
            raise OutcropError(
                f"{description} does not compile for sm_{architecture}. "
                f"Upgrade nvidia-cuda-nvrtc, or use --device cpu.\n{log}"
            )
        return output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build(entry: EntryPoint, architecture: int) -> bytes:
    return compile_source(entry.source, architecture, f"The GPU kernel {entry.kernel.function}")


def cached(entry: EntryPoint, architecture: int) -> bytes:
    """Like `build`. A file's name is a hash of all that went into its cubin, and it starts with a hash of the cubin."""
    inputs = (sources_digest(), entry.source, compiler_version(), _options(architecture))
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    path = system.home() / "kernels" / f"sm_{architecture}-{key}.v1"
    with suppress(OSError):
        stored = path.read_bytes()
        cubin = stored[DIGEST_BYTES:]
        if stored[:DIGEST_BYTES] == hashlib.sha256(cubin).digest():
            return cubin
    cubin = build(entry, architecture)
    with suppress(OSError):  # Without a cache, only the next start is slower.
        system.write_atomically(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin
