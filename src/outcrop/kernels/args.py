"""The structs of common/args.h as ctypes classes, so that they are written down once."""

import ctypes
import re
from pathlib import Path
from typing import Any

import numpy as np

from outcrop.kernels.memory import Array

_SOURCE = re.sub(r"//.*", "", (Path(__file__).parent / "common/args.h").read_text())


def _constant(name: str) -> int:
    return int(re.findall(rf"{name} = (\d+)", _SOURCE)[0])


PAGE, HYPER_DOWN_ROWS, HYPER_UP_COLS = _constant("PAGE"), _constant("HYPER_DOWN_ROWS"), _constant("HYPER_UP_COLS")


def _parse() -> dict[str, Any]:
    types: dict[str, Any] = {"int": ctypes.c_int32, "float": ctypes.c_float, "u32": ctypes.c_uint32}
    types |= {"i64": ctypes.c_int64, "u64": ctypes.c_uint64}
    for name, body in re.findall(r"^struct (\w+) \{(.*?)^\};", _SOURCE, re.DOTALL | re.MULTILINE):
        fields = []
        for kind, declared in re.findall(r"^ *(?:const )?(\w+)([^(\n]*);", body, re.MULTILINE):
            for star, field, length in re.findall(r"(\*?) *(\w+)(?:\[(\d+)\])?", declared):
                single = ctypes.c_uint64 if star else types[kind]
                fields.append((field, single * int(length) if length else single))
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": (), "types": dict(fields)})
    return types


_STRUCTS = _parse()
_STRUCTS["Terms"] = _STRUCTS["CacheState"]  # until runner/step_buffers.py has moved


def struct(name: str, /, **fields: object) -> Any:
    """An `Array` fills a pointer or a `View`. What is None or left out is zero."""
    made = _STRUCTS[name]()
    for field, value in fields.items():
        is_view = made.types[field] is _STRUCTS["View"]
        if isinstance(value, Array):
            value = (value.address, value.stride or value.region.stride) if is_view else value.address
        if value is not None:
            setattr(made, field, value)
    return made


def record(name: str) -> np.dtype[np.void]:
    """A struct as a numpy type."""
    dtype: np.dtype[np.void] = np.dtype(_STRUCTS[name])
    return dtype


def offset_of(name: str, field: str) -> int:
    return int(getattr(_STRUCTS[name], field).offset)
