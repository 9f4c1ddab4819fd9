"""The GPU kernels through NVRTC, which needs no card."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from outcrop import system
from outcrop.errors import OutcropError
from outcrop.files.gguf import QUANTS
from outcrop.kernels import structs, table
from outcrop.kernels.cuda import compiler
from outcrop.kernels.cuda.compiler import EntryPoint
from outcrop.kernels.table import Kernel, Requires

ARCHITECTURES = (75, 86, 89, 90, 120)
WITHOUT_TENSOR_CORES = (61, 60, 70, 75)
# Values for each template parameter that is a number. The first is compiled for every architecture.
NUMBERS = {
    "conv_vec4": [[8, 1]],
    "delta_columns": [[128, 32, 256, 128], [0, 0, 0, 1]],
    "flash_attention": [[128, 576], [128, 512], [4, 2], [2, 1], [32, 16], [1, 0], [1, 0], [2, 1]],
    "gemm_fp16": [[128, 64]],
    "gemm_int8": [[128, 64]],
    "gemv_stream": [[4, 1, 2]],
    "hyper_down": [[4, 1, 2]],
    "hyper_up": [[4, 1, 2]],
    "index_heads": [[128], [4]],
    "index_tiles": [[256, 128, 64], [4, 1]],
    "norm_vec4": [[2, 1]],
    "shared_attention": [[512]],
    "sparse_attention": [[256, 128]],
    "simt_attention": [[128, 576, 40], [128, 512, 40], [8, 32, 4], [4, 4, 1], [16, 8, 32], [0, 1]],
    "simt_gemm": [[64, 8, 8, 8]],
    "simt_index_scores": [[128, 256], [16, 1], [0, 1]],
    "simt_shared_attention": [[512], [32], [4], [8]],
}
GPU_KERNELS = [kernel for kernel in table.KERNELS if kernel.requires is not Requires.HOST]
SMALL = EntryPoint(table.COPY)


def instances(kernel):
    """Every value of the first template parameter occurs once, and those of the others take turns."""
    parameters = NUMBERS.get(kernel.name, [])
    if kernel.formats:
        formats = sorted(kernel.formats, key=lambda name: name != "Q4_K")
        parameters = [[QUANTS[name] for name in formats], *parameters]
    if not parameters:
        return [EntryPoint(kernel)]
    first, *others = parameters
    return [EntryPoint(kernel.of(*values)) for values in zip(first, *map(cycle, others), strict=False)]


def architectures_of(kernel):
    """What compiles for both the P100 and Turing is taken to compile for the cards between them."""
    if "simt" in kernel.name:
        return WITHOUT_TENSOR_CORES
    return ARCHITECTURES if kernel.requires is Requires.MATRIX_CORES else (*ARCHITECTURES, 60)


@pytest.mark.parametrize("kernel", GPU_KERNELS, ids=lambda kernel: kernel.name)
def test_kernels_compile(kernel):
    first, *others = instances(kernel)
    architectures = architectures_of(kernel)
    jobs = [(first, architecture) for architecture in architectures] + list(zip(others, cycle(architectures)))
    with ThreadPoolExecutor(min(system.usable_cores(), 8)) as pool:
        codes = list(pool.map(compiler.build, *zip(*jobs, strict=True)))
    for (entry, _), code in zip(jobs, codes, strict=True):
        assert code.startswith(b"\x7fELF") and f".text.{entry.symbol}\0".encode() in code
    assert len(set(codes)) == len(jobs)


def test_pascals_kernels_compile_to_ptx_for_newer_cards_and_have_no_fp16_arithmetic():
    ptx = compiler.build(EntryPoint(table.SIMT_GEMM.of(QUANTS["Q4_K"], 8)), 61, as_ptx=True)
    assert b".target sm_61" in ptx and b"dp4a" in ptx and ptx.endswith(b"\0")
    assert set(re.findall(rb"\S*\.f16\S*", ptx)) == {b"cvt.f32.f16"}


def test_without_nvrtc_12_the_error_for_pascal_names_the_extra():
    code = (
        "from outcrop.kernels.cuda import compiler, nvrtc12; nvrtc12.PACKAGE = 'absent'; compiler.compiler_version(61)"
    )
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "OutcropError" in errors and "[pascal]" in errors


def test_nvrtc_12_does_not_replace_the_compiler_of_newer_cards():
    code = "from outcrop.kernels.cuda.compiler import compiler_version as version; print(version(61), version(86))"
    old, new, *_ = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert old.startswith("12.9") and new.startswith("13.")


@pytest.mark.parametrize(("kernel", "architecture"), [(Kernel("absent", structs.Copy), 90), (table.COPY, 11)])
def test_a_failure_names_the_kernel_and_a_remedy(kernel, architecture):
    with pytest.raises(OutcropError, match=f"{kernel.name} does not compile for sm_{architecture}.*--device cpu"):
        compiler.build(EntryPoint(kernel), architecture)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and what a stand-in compiler has returned."""
    made = []

    def build(kernel, architecture, as_ptx):
        made.append(f"{kernel} for {architecture}, number {len(made)}".encode())
        return made[-1]

    monkeypatch.setenv("OUTCROP_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(compiler, "build", build)
    return made


def test_the_cache_tells_kernels_architectures_and_sources_apart(builds, monkeypatch):
    jobs = [(SMALL, 90), (SMALL, 86), (EntryPoint(table.COPY, 1024), 90), (EntryPoint(table.PROBE), 90)]
    jobs += [(SMALL, 61), (SMALL, 61, True)]
    assert [compiler.cached(*job) for job in jobs * 2] == builds * 2
    monkeypatch.setattr(compiler, "sources_digest", lambda: b"edited")
    assert compiler.cached(SMALL, 90) == builds[len(jobs)]


@pytest.mark.parametrize("change", ["library", "package", "options"])
def test_another_compiler_or_other_options_compile_again(builds, monkeypatch, change):
    before = compiler.cached(SMALL, 90)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compiler_version", compiler.compiler_version.__wrapped__)
        assert compiler.cached(SMALL, 90) == before
        if change == "library":
            patch.setattr("cuda.bindings.nvrtc.nvrtcVersion", lambda: (0, 99, 1))
        elif change == "package":
            patch.setattr("importlib.metadata.version", lambda name: "13.0.999")
        else:
            patch.setattr(compiler, "OPTIONS", (*compiler.OPTIONS, "-use_fast_math"))
        assert compiler.cached(SMALL, 90) == builds[1] != before
    assert compiler.cached(SMALL, 90) == before


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_replaced(builds, damage):
    compiler.cached(SMALL, 90)
    (path,) = (system.home() / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.cached(SMALL, 90) == compiler.cached(SMALL, 90) == builds[1]


def test_a_cache_that_cannot_be_written(builds):
    system.home().touch()
    assert [compiler.cached(SMALL, 90) for _ in range(2)] == builds
