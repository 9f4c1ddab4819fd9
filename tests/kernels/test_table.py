"""What Python believes about the native code, against the sources and against both compilers."""

import ctypes
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest

from outcrop.files.gguf import QUANTS
from outcrop.kernels import args, structs, table
from outcrop.kernels.capabilities import cpu_capabilities, cuda_capabilities
from outcrop.kernels.constants import Constants, codebook_bytes
from outcrop.kernels.cpu import pool
from outcrop.kernels.cpu.backend import CpuBackend
from outcrop.kernels.cuda import compiler
from outcrop.kernels.cuda.backend import CudaBackend
from outcrop.kernels.memory import Region
from outcrop.kernels.specs import cached_bytes
from outcrop.kernels.table import Launch, Requires

SOURCES = compiler.SOURCES.parent
FOLDERS = {Requires.NOTHING: "common", Requires.HOST: "cpu", Requires.WARPS: "cuda", Requires.MATRIX_CORES: "cuda"}
DEFINITION = re.compile(r"^(?:FN )?void (\w+)\(const (\w+)& \w+, Team(?: \w+)?\) \{", re.MULTILINE)
FUNCTION = re.compile(r"^(?:FN )?void (\w+)\([^{;]*\{(?:[^\n]*\}$|.*?^\})", re.MULTILINE | re.DOTALL)


def source_of(folder):
    paths = [path for path in (SOURCES / folder).iterdir() if path.suffix in (".h", ".cpp")]
    return "".join(re.sub(r"//.*", "", path.read_text()) for path in paths)


def test_the_table_lists_exactly_the_kernels_of_the_sources():
    defined = {(folder, *found) for folder in FOLDERS.values() for found in DEFINITION.findall(source_of(folder))}
    assert {(FOLDERS[kernel.requires], kernel.name, kernel.args.__name__) for kernel in table.KERNELS} == defined


def test_a_kernel_waits_itself_exactly_if_the_table_says_so():
    """One that neither waited nor was waited for would race with the kernel before it, which no emulator shows."""
    bodies = {match[1]: match[0] for match in FUNCTION.finditer(source_of("common") + source_of("cuda"))}
    waiting = {"await_previous"}
    for _ in range(3):  # A kernel may wait through helpers.
        call = re.compile(rf"\b({'|'.join(waiting)})\b")
        waiting |= {name for name, body in bodies.items() if call.search(body)}
    on_gpu = [kernel for kernel in table.KERNELS if kernel.requires is not Requires.HOST]
    assert {kernel.name for kernel in on_gpu if kernel.waits_itself} == {kernel.name for kernel in on_gpu} & waiting


def layout_assertions():
    checks = []
    for name, fields in args.declared_structs().items():
        struct = getattr(structs, name)
        checks.append(f"sizeof({name}) == {ctypes.sizeof(struct)} && sizeof({name}) == {struct.dtype.itemsize}")
        for field in fields:
            checks.append(f"OFFSET_OF({name}, {field.name}) == {struct.offset_of(field.name)}")
            checks.append(f"sizeof({name}::{field.name}) == {getattr(struct, field.name).size}")
    assert len(checks) > 500
    return "".join(f'static_assert({check}, "{check}");\n' for check in checks)


def test_structs_have_the_layout_that_the_cpus_compiler_gives_them():
    source = f'#include "cpu/pool.cpp"\n#define OFFSET_OF __builtin_offsetof\n{layout_assertions()}'
    for struct in (pool.Op, pool.Program):
        source += f"static_assert(sizeof({struct.__name__}) == {ctypes.sizeof(struct)});\n"
        for field, _ in struct._fields_:
            source += f"static_assert(OFFSET_OF({struct.__name__}, {field}) == {getattr(struct, field).offset});\n"
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{SOURCES}", "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]


def test_structs_and_formats_have_the_layout_that_nvrtc_gives_them():
    source = '#include "kernels.cu"\n#define OFFSET_OF(S, field) __INTADDR__(&((S*)0)->field)\n' + layout_assertions()
    for name, quant in QUANTS.items():
        sizes = f"{name}::BLOCK == {quant.block} && {name}::SIZE == {quant.size}"
        source += f'static_assert({sizes} && {name}::CODEBOOK_BYTES == {codebook_bytes(quant)}, "{name}");\n'
    assert compiler.compile_source(source, 75, "The layout").startswith(b"\x7fELF")


def test_a_kv_entry_has_the_size_that_the_kernels_step_by(tmp_path):
    cases = [(name, dim) for name in table.ATTEND.formats for dim in (12, 24, 40, 64, 256)]
    prints = "".join(f'__builtin_printf("%d ", KvEntry<{name}>::bytes({dim}));' for name, dim in cases)
    emulator = Path(__file__).parent.parent / "support/emulator"
    command = ["g++", "-std=c++17", "-mf16c", "-w", f"-I{emulator}", f"-I{compiler.SOURCES}", "-xc++", "-"]
    source = f'#include "kernels.cu"\nint main() {{ {prints} }}'
    subprocess.run([*command, "-o", tmp_path / "sizes"], input=source, text=True, check=True)
    printed = subprocess.check_output([tmp_path / "sizes"], text=True)
    assert list(map(int, printed.split())) == [cached_bytes(QUANTS[name], dim) for name, dim in cases]


def test_the_stub_describes_todays_structs():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/struct_stubs.py"))
    assert script["STUB"].read_text() == script["stub"](), "Run scripts/struct_stubs.py."


@pytest.mark.parametrize(
    ("fields", "named"), [({"source": 1, "target": 2}, "bytes"), ({"source": 1, "target": 2, "bytes": 3, "n": 4}, "n")]
)
def test_a_forgotten_or_unknown_field_is_an_error(fields, named):
    with pytest.raises(TypeError, match=f"Copy are missing or unknown: {named}$"):
        structs.Copy(**fields)


def test_a_record_has_the_bytes_of_its_struct_in_any_order_of_names():
    fields = {"masked": 1, "top_k": 40, "key": 2**63 + 5, "min_p": 0.25, "adjusted": 3, "top_p": 0.5, "temperature": 2}
    records = np.array([args.record(structs.Sampler, **fields)], structs.Sampler.dtype)
    assert records.tobytes() == bytes(structs.Sampler(**fields))


def test_a_kernel_refuses_other_arguments_and_formats():
    with pytest.raises(TypeError, match="move does not take a Copy"):
        Launch(table.MOVE, structs.Copy(source=1, target=2, bytes=3), (1,))
    with pytest.raises(ValueError, match="sparse_attention does not take F32"):
        table.SPARSE_ATTENTION.of(QUANTS["F32"], 64)


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [
        (CpuBackend(cpu_capabilities(1)), table.SUM_SPLITS),
        (CudaBackend(cuda_capabilities()), table.CPU_MATMUL),
        (CudaBackend(cuda_capabilities(architecture=61)), table.GEMM_FP16),
    ],
)
def test_a_kernel_is_not_recorded_for_a_device_that_lacks_what_it_needs(backend, kernel):
    emitter = backend.emitter(1, Region(), Constants(Region()), deterministic=False)
    arguments = structs.Matmul(**dict.fromkeys(field.name for field in args.declared_structs()["Matmul"]))
    with pytest.raises(ValueError, match=f"{kernel.name} cannot run"):
        emitter.emit(kernel, arguments, (1,))
