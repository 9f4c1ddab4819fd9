"""Compiles one kernel at a time with NVRTC, and keeps the result on disk. It needs no GPU and no toolkit."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.kernels.capabilities import TURING
from outcrop.kernels.cuda import nvrtc12
from outcrop.kernels.table import Kernel, Launch

PACKAGE = "nvidia-cuda-nvrtc"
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
        signature = f"{limit} {self.symbol}(const IN_PLACE {self.args_type} args)"
        return f'#include "kernels.cu"\nextern "C" __global__ void {signature} {self.body}\n'


@cache
def _headers() -> dict[bytes, bytes]:
    """The sources, under the names that include them. NVRTC for Windows opens no file whose path has an accent."""
    paths = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cu"), *SOURCES.parent.glob("common/*.h")])
    folders = {SOURCES: "", SOURCES.parent / "common": "../common/"}
    return {(folders[path.parent] + path.name).encode(): path.read_bytes() for path in paths}


@cache
def sources_digest() -> bytes:
    return hashlib.sha256(b"".join(_headers().values())).digest()


def needs_nvrtc12(architecture: int) -> bool:
    return architecture < TURING


@cache
def compiler_version(architecture: int) -> str:
    """The library that loads tells only its major and minor version, so its package's patch level is added."""
    if needs_nvrtc12(architecture):
        return nvrtc12.version()
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    try:
        package = metadata.version(PACKAGE)
    except metadata.PackageNotFoundError:
        package = "a toolkit"
    return f"{major}.{minor} from {package}"


def _options(architecture: int, as_ptx: bool) -> list[str]:
    kind = "compute" if as_ptx else "sm"
    suffix = "a" if architecture == 90 else ""  # It allows Hopper's own tensor instructions.
    return [f"--gpu-architecture={kind}_{architecture}{suffix}", *OPTIONS]


def _run_nvrtc(
    source: bytes, headers: dict[bytes, bytes], options: list[bytes], output: str
) -> tuple[bytes | None, bytes]:
    """Like `nvrtc12.run`, with the compiler that Outcrop always installs."""
    from cuda.bindings import nvrtc

    def get(what: str) -> bytes:
        out = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, out)
        return bytes(out)

    _, program = nvrtc.nvrtcCreateProgram(source, b"entry.cu", len(headers), list(headers.values()), list(headers))
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        return None if failure else get(output), get("ProgramLog")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_source(source: str, architecture: int, description: str, as_ptx: bool = False) -> bytes:
    """Returns a cubin, or PTX that ends in a zero. The source can include this folder's files."""
    run, package = (nvrtc12.run, nvrtc12.PACKAGE) if needs_nvrtc12(architecture) else (_run_nvrtc, PACKAGE)
    options = [option.encode() for option in _options(architecture, as_ptx)]
    code, log = run(source.encode(), _headers(), options, "PTX" if as_ptx else "CUBIN")
    if code is None:
        errors = log.rstrip(b"\0").decode(errors="replace")
        raise OutcropError(
            f"{description} does not compile for sm_{architecture}. Upgrade {package}, or use --device cpu.\n{errors}"
        )
    return code


def build(entry: EntryPoint, architecture: int, as_ptx: bool = False) -> bytes:
    return compile_source(entry.source, architecture, f"The GPU kernel {entry.kernel.function}", as_ptx)


def cached(entry: EntryPoint, architecture: int, as_ptx: bool = False) -> bytes:
    """Like `build`. A file's name is a hash of all that went into its code, and it starts with a hash of the code."""
    inputs = (sources_digest(), entry.source, compiler_version(architecture), _options(architecture, as_ptx))
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    path = system.home() / "kernels" / f"sm_{architecture}-{key}.v1"
    with suppress(OSError):
        stored = path.read_bytes()
        code = stored[DIGEST_BYTES:]
        if stored[:DIGEST_BYTES] == hashlib.sha256(code).digest():
            return code
    code = build(entry, architecture, as_ptx)
    with suppress(OSError):  # Without a cache, only the next start is slower.
        system.write_atomically(path, hashlib.sha256(code).digest() + code)
    return code
