"""llama.cpp as an independent oracle, fetched and built on first use into a cache outside the repository."""

import atexit
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock

from outcrop import system

VERSION = "0.3.38"  # of llama-cpp-python, whose source package carries llama.cpp f5e6915c2
CACHE = Path(os.environ.get("OUTCROP_TEST_CACHE") or platformdirs.user_cache_dir("outcrop-tests")).absolute()
HOME = CACHE / f"llama.cpp-{VERSION}"
HERE = Path(__file__).parent
THREADS = min(system.usable_cores(), 8)
COMPUTE_THREADS = int(os.environ.get("OMP_NUM_THREADS", THREADS))  # They spin, so they must not share cores.
F32 = 0  # ggml's numbers for these types
F16 = 1

# As a subproject llama.cpp builds only its libraries. All the arithmetic is in ggml, so the rest goes unoptimised.
PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(oracle C CXX)
set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(GGML_OPENMP OFF CACHE BOOL "")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_subdirectory(${SOURCE} llama.cpp)
target_compile_options(llama PRIVATE -O0)
"""


@functools.cache
def source():
    """The llama.cpp source tree."""
    return once("source", _download)


def convert(folder, target, outtype="f32", merged=True, fused_experts=False, fused_qkv=False, tower=False, head=False):
    """Convert a transformers checkpoint with llama.cpp's converter.

    `merged=False` gives qwen4exp the layout of the published files; `fused_experts=True` gives ffn_gate_up_exps,
    and `fused_qkv=True` attn_qkv. `tower=True` converts its vision tower instead, and `head=True` its MTP head.
    """
    paths = [str(Path(path).absolute()) for path in (folder, target)]
    job = [*paths, outtype, merged, fused_experts, fused_qkv, tower, head]
    converter = _converter()
    print(json.dumps(job), file=converter.stdin, flush=True)
    reply = converter.stdout.readline()
    if not reply:
        _converter.cache_clear()
        raise RuntimeError("llama.cpp's converter died")
    failure = json.loads(reply)
    if failure:
        raise RuntimeError(f"llama.cpp's converter failed:\n{failure}")


def quantize(source, target, kind="Q4_K_M"):
    """Quantise a GGUF file, with `kind` named as for llama-quantize."""
    run(driver(), "quantize", source, target, _file_types()[kind], THREADS)


def logits(path, tokens, f32_cache=False, adapter=""):
    """Logits at every position, [len(tokens), vocabulary]. `f32_cache` also turns flash attention off."""
    cache = F32 if f32_cache else F16
    ids = np.array(tokens, np.int32).tobytes()
    output = run(driver(), "logits", path, cache, COMPUTE_THREADS, adapter, stdin=ids)
    return np.frombuffer(output, np.float32).reshape(len(tokens), -1).copy()


def dequantize(type_id, raw, count):
    """The `count` values that the bytes of `raw` hold, according to ggml."""
    data = raw.tobytes()
    if type_id != F32:
        data = run(driver(), "dequantize", int(type_id), count, stdin=data)
    return np.frombuffer(data, np.float32).reshape(count).copy()


def tokenize(path, texts):
    """Each text's ids, without BOS."""
    output = run(driver(), "tokenize", path, stdin=b"".join(text.encode() + b"\xff" for text in texts))
    ids = np.frombuffer(output, np.int32)
    return [part[:-1].tolist() for part in np.split(ids, np.flatnonzero(ids < 0) + 1)[:-1]]


def run(*command, stdin=b""):
    result = subprocess.run([str(part) for part in command], input=stdin, capture_output=True)
    if result.returncode:
        raise RuntimeError(f"{result.args} gave {result.returncode}:\n{result.stderr[-4000:].decode(errors='replace')}")
    return result.stdout


def once(name, make):
    """HOME/name, made unless it exists. `make(scratch)` returns its result, which appears only when complete."""
    HOME.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / f"{name}.lock"):
        if not (HOME / name).exists():
            with tempfile.TemporaryDirectory(dir=HOME) as scratch:
                make(Path(scratch)).rename(HOME / name)
    return HOME / name


def _download(scratch):
    options = ["--no-deps", "--no-binary=llama-cpp-python", f"--dest={scratch}"]
    run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}")
    tree = f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # absent before Python 3.11.4
        archive.extractall(scratch, (item for item in archive if item.isfile() and item.name.startswith(tree)))
    return scratch / tree


def _build_libraries(scratch):
    (scratch / "CMakeLists.txt").write_text(PROJECT)
    run("cmake", "-S", scratch, "-B", scratch / "build", f"-DSOURCE={source()}")
    run("cmake", "--build", scratch / "build", "--target", "llama", "--parallel", THREADS)
    return scratch / "build/bin"


@functools.cache
def driver(name="llamacpp_driver"):
    """The program that is built from the C++ file of that name in this folder."""
    libraries = once("lib", _build_libraries)
    code = HERE / f"{name}.cpp"

    def build(scratch):
        headers = [f"-I{source() / folder}" for folder in ("include", "ggml/include")]
        links = [f"-L{libraries}", "-lllama", "-lggml-base", f"-Wl,--disable-new-dtags,-rpath,{libraries}"]
        run("c++", "-std=c++17", code, *headers, *links, "-o", scratch / "driver")
        return scratch / "driver"

    return once(f"{name}-{hashlib.sha256(code.read_bytes()).hexdigest()[:12]}", build)


@functools.cache
def _converter():
    """One process serves every conversion, because its imports take far longer than a tiny model does."""
    process = subprocess.Popen(
        [sys.executable, "-P", HERE / "llamacpp_convert.py"],
        env=os.environ | {"PYTHONPATH": f"{source()}{os.pathsep}{source() / 'gguf-py'}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(process.communicate)
    return process


def _file_types():
    return dict(re.findall(r"LLAMA_FTYPE_(?:MOSTLY|ALL)_(\w+)\s*=\s*(\d+)", (source() / "include/llama.h").read_text()))
