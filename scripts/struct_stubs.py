#!/usr/bin/env python3
"""Writes src/outcrop/kernels/structs.pyi from common/args.h. Run it after a change to a struct."""

from pathlib import Path

from outcrop.kernels import args

STUB = Path(args.__file__).with_name("structs.pyi")
HEADER = """\
# scripts/struct_stubs.py writes this file from common/args.h, which explains the fields.

from typing import Generic, TypeAlias, TypeVar, dataclass_transform

from outcrop.kernels.args import Struct
from outcrop.kernels.memory import Array

_Got = TypeVar("_Got")
_Given = TypeVar("_Given")

class _Field(Generic[_Got, _Given]):
    def __get__(self, instance: object, owner: type) -> _Got: ...
    def __set__(self, instance: object, value: _Given) -> None: ...

_Pointer: TypeAlias = _Field[int, Array | int | None]
_View: TypeAlias = _Field[View, View | Array | None]

@dataclass_transform(kw_only_default=True)
class _Struct(Struct): ...
"""
ANNOTATIONS = {"pointer": "_Pointer", "View": "_View", "float": "float"} | dict.fromkeys(
    ("int", "u32", "i64", "u64"), "int"
)


def stub() -> str:
    lines = [HEADER]
    for name, fields in args.declared_structs().items():
        lines.append(f"class {name}(_Struct):")
        for field in fields:
            annotation = ANNOTATIONS.get(field.kind, f"_Field[{field.kind}, {field.kind} | None]")
            lines.append(f"    {field.name}: {'None' if field.length else annotation}")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
