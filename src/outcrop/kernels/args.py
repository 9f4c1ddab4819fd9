"""Reads the constants and structs of common/args.h, so that they are written down once. `structs` has the classes."""

import ctypes
import re
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, ParamSpec, Self, cast

import numpy as np

from outcrop.kernels.memory import Array

P = ParamSpec("P")

_SOURCE = re.sub(r"//.*", "", (Path(__file__).parent / "common/args.h").read_text(encoding="utf-8"))
_SCALARS: dict[str, type[Any]] = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
}


def constant(name: str) -> int:
    """The value of a `constexpr` that is a plain number."""
    (value,) = re.findall(rf"\b{name} = (\d+)[,;]", _SOURCE)
    return int(value)


PAGE = constant("PAGE")


class Field(NamedTuple):
    name: str
    kind: str  # A scalar's or a struct's name in C++, or "pointer".
    length: int | None  # It is None unless the field is an array.


def declared_structs() -> dict[str, list[Field]]:
    """A struct comes after those that it contains. Lines with parentheses are methods, and are skipped."""
    structs: dict[str, list[Field]] = {}
    for struct, body in re.findall(r"^struct (\w+) \{(.*?)^\};", _SOURCE, re.DOTALL | re.MULTILINE):
        structs[struct] = [
            Field(name, "pointer" if star else kind, int(length) if length else None)
            for kind, declarators in re.findall(r"^    (?:const )?(\w+)([^(\n]*);", body, re.MULTILINE)
            for star, name, length in re.findall(r"(\*?) *(\w+)(?:\[(\d+)\])?", declarators)
        ]
    return structs


class Struct(ctypes.Structure):
    """Every field must be given, by name. An `Array` fills a pointer or a `View`, and None makes a field zero."""

    dtype: ClassVar[np.dtype[np.void]]
    _types: ClassVar[dict[str, type[Any]]]
    in_order: ClassVar[Any]  # It picks the fields' values from a dict.

    def __init__(self, **fields: object) -> None:
        if fields.keys() != self._types.keys():
            wrong = ", ".join(sorted(fields.keys() ^ self._types.keys()))
            raise TypeError(f"These fields of {type(self).__name__} are missing or unknown: {wrong}")
        super().__init__(**fields)

    def __setattr__(self, name: str, value: object) -> None:
        field_type = self._types[name]
        if value is None:
            value = field_type.from_buffer_copy(bytes(ctypes.sizeof(field_type)))
        elif isinstance(value, Array) and issubclass(field_type, Struct):
            value = field_type(data=value.address, stride=value.stride or value.region.stride)
        elif isinstance(value, Array):
            value = value.address
        super().__setattr__(name, value)

    @classmethod
    def offset_of(cls, field: str) -> int:
        return int(getattr(cls, field).offset)

    def clone(self) -> Self:
        return type(self).from_buffer_copy(self)


def record(struct: Callable[P, Struct], /, *_: P.args, **fields: P.kwargs) -> tuple[Any, ...]:
    """Plain numbers, given by name, as an element for a numpy array of the struct's `dtype`.

    It is several times faster than making the struct, which matters between steps.
    """
    values: tuple[Any, ...] = cast(type[Struct], struct).in_order(fields)
    return values


def struct_classes() -> dict[str, type[Struct]]:
    types = _SCALARS | {"pointer": ctypes.c_uint64}
    classes: dict[str, type[Struct]] = {}
    for name, fields in declared_structs().items():
        field_types = {
            field.name: types[field.kind] * field.length if field.length else types[field.kind] for field in fields
        }
        made: type[Struct] = type(name, (Struct,), {"_fields_": list(field_types.items()), "_types": field_types})
        made.in_order = itemgetter(*field_types)
        made.dtype = np.dtype(made)
        types[name] = made
        classes[name] = made
    return classes
