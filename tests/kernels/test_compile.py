"""The GPU kernels through NVRTC, which needs no card."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.files.quants import QUANTS
from outcrop.kernels.cuda import compiler
from outcrop.kernels.cuda.compiler import Kernel

ARCHITECTURES = (75, 86, 89, 90, 120)
# Values for each template parameter. The first is compiled for every architecture, and the others take turns.
VALUES = {
    "F": sorted(QUANTS, key=lambda name: name != "Q4_K"),
    "KV": ["F16", "F32", "Q8_0"],
    "TILES": ["4", "1"],
    "N": ["4", "1", "2"],
    "RUN": ["8", "1"],
    "DIM": ["256", "128", "64"],
    "KEYS": ["128", "32", "256"],
    "TOKENS": ["128", "64"],
}
SOURCE = "".join(
    path.read_text() for part in ("common", "cuda") for path in (compiler.SOURCES.parent / part).glob("*.h")
)
ENTRIES = sorted(
    re.findall(r"^(?:template <(.*)>\s)?FN void (\w+)\(const (\w+)& \w+, Team \w+\)", SOURCE, re.MULTILINE)
)
SMALL = Kernel("copy", "Copy", 256)


def instances(parameters, name, args):
    if not parameters:
        return [Kernel(name, args, 256)]
    first, *others = (VALUES[parameter.split()[1]] for parameter in parameters.split(","))
    if name == "matmul_exact":  # it reads single values
        first = [quant for quant in first if QUANTS[quant].block == 1]
    if name.startswith(("index_", "attend_tiles")):  # the indexer is never int8, and tensor cores never take f32
        first = [value for value in first if value != ("F32" if name == "attend_tiles" else "Q8_0")]
    return [
        Kernel(f"{name}<{', '.join(values)}>", args, 256) for values in zip(first, *map(cycle, others), strict=False)
    ]


def test_the_search_finds_the_kernels():
    assert {"copy", "attend_tiles", "gemv", "gemm_small", "gemm"} <= {name for _, name, _ in ENTRIES}


@pytest.mark.parametrize("entry", ENTRIES, ids=[name for _, name, _ in ENTRIES])
def test_kernels_compile(entry):
    first, *others = instances(*entry)
    jobs = [(first, architecture) for architecture in ARCHITECTURES] + list(zip(others, cycle(ARCHITECTURES)))
    with ThreadPoolExecutor(min(system.usable_cores(), 8)) as pool:
        codes = list(pool.map(compiler.build, *zip(*jobs, strict=True)))
    for (kernel, _), code in zip(jobs, codes, strict=True):
        assert code.startswith(b"\x7fELF") and f".text.{kernel.symbol}\0".encode() in code
    assert len(set(codes)) == len(jobs)


@pytest.mark.parametrize(("kernel", "architecture"), [(Kernel("absent", "Copy", 256), 90), (SMALL, 11)])
def test_a_failure_names_the_kernel_and_a_remedy(kernel, architecture):
    with pytest.raises(OutcropError, match=f"{kernel.function} does not compile for sm_{architecture}.*--device cpu"):
        compiler.build(kernel, architecture)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and what a stand-in compiler has returned."""
    made = []

    def build(kernel, architecture):
        made.append(f"{kernel} for {architecture}, number {len(made)}".encode())
        return made[-1]

    monkeypatch.setenv("OUTCROP_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(compiler, "build", build)
    return made


def test_the_cache_tells_kernels_architectures_and_sources_apart(builds, monkeypatch):
    jobs = [(SMALL, 90), (SMALL, 86), (Kernel("copy", "Copy", 1024), 90), (Kernel("probe", "Copy", 256), 90)]
    assert [compiler.cached(*job) for job in jobs * 2] == builds * 2
    monkeypatch.setattr(compiler, "_sources_digest", lambda: b"edited")
    assert compiler.cached(SMALL, 90) == builds[4]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_replaced(builds, damage):
    compiler.cached(SMALL, 90)
    (path,) = (system.home() / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.cached(SMALL, 90) == compiler.cached(SMALL, 90) == builds[1]


def test_a_cache_that_cannot_be_written(builds):
    system.home().touch()
    assert [compiler.cached(SMALL, 90) for _ in range(2)] == builds
