"""A class for each struct of common/args.h. `scripts/struct_stubs.py` describes them to mypy in structs.pyi."""

from outcrop.kernels.args import struct_classes

globals().update(struct_classes())
