"""NVRTC 12, the last that compiles for Pascal and Volta. It is called directly, so that NVRTC 13 can be used too."""

import ctypes
from contextlib import suppress
from functools import cache
from importlib import metadata

from outcrop.errors import OutcropError

PACKAGE = "nvidia-cuda-nvrtc-cu12"
# The compiler loads its built-in functions by name, and finds them only if they are loaded already.
_BUILTINS = ("libnvrtc-builtins.so.12.9", "nvrtc-builtins64_129.dll")
_COMPILERS = ("libnvrtc.so.12", "nvrtc64_120_0.dll")


@cache
def _library() -> ctypes.CDLL:
    from cuda.bindings import nvrtc

    with suppress(RuntimeError, OSError):
        nvrtc.nvrtcVersion()  # The bindings take any NVRTC that is loaded already, so theirs must come first.
    try:
        files = metadata.files(PACKAGE) or []
        (builtins,) = (file.locate() for file in files if file.name in _BUILTINS)
        (compiler,) = (file.locate() for file in files if file.name in _COMPILERS)
        ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(compiler))
    except (metadata.PackageNotFoundError, ValueError, OSError):
        raise OutcropError(
            "The kernels for Pascal and Volta cards need NVRTC 12.9, which comes with Outcrop's extra `pascal`. "
            f'Install Outcrop again with `[pascal]` after its name, or run `pip install "{PACKAGE}==12.9.*"`. '
            "Or use --device cpu."
        ) from None


def version() -> str:
    """Raises an error that says how to install it, if it does not load."""
    _library()
    return metadata.version(PACKAGE)


def _strings(strings: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(strings))(*strings)


def run(source: bytes, headers: dict[bytes, bytes], options: list[bytes], output: str) -> tuple[bytes | None, bytes]:
    """Returns the output, which is "CUBIN" or "PTX", or None if there were errors. The log comes with it."""
    library = _library()
    program = ctypes.c_void_p()

    def get(what: str) -> bytes:
        size = ctypes.c_size_t()
        library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        out = ctypes.create_string_buffer(size.value)
        library[f"nvrtcGet{what}"](program, out)
        return out.raw

    texts = _strings(list(headers.values()))
    library.nvrtcCreateProgram(ctypes.byref(program), source, b"entry.cu", len(headers), texts, _strings(list(headers)))
    try:
        failure = library.nvrtcCompileProgram(program, len(options), _strings(options))
        return None if failure else get(output), get("ProgramLog")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
