"""The tensor types that Outcrop reads. Their decoders are in kernels/common/formats.h."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quant:
    """A GGUF stores the type as `id`. Each `block` values take `size` bytes."""

    name: str
    id: int
    block: int
    size: int

    def nbytes(self, values: int) -> int:
        return values // self.block * self.size


QUANTS = {
    quant.name: quant
    for quant in (
        Quant("F32", 0, 1, 4),
        Quant("F16", 1, 1, 2),
        Quant("BF16", 30, 1, 2),
        Quant("Q2_0", 42, 64, 18),
        Quant("Q4_0", 2, 32, 18),
        Quant("Q4_1", 3, 32, 20),
        Quant("Q5_0", 6, 32, 22),
        Quant("Q5_1", 7, 32, 24),
        Quant("Q8_0", 8, 32, 34),
        Quant("Q2_K", 10, 256, 84),
        Quant("Q3_K", 11, 256, 110),
        Quant("Q4_K", 12, 256, 144),
        Quant("Q5_K", 13, 256, 176),
        Quant("Q6_K", 14, 256, 210),
        Quant("IQ1_S", 19, 256, 50),
        Quant("IQ1_M", 29, 256, 56),
        Quant("IQ2_XXS", 16, 256, 66),
        Quant("IQ2_XS", 17, 256, 74),
        Quant("IQ2_S", 22, 256, 82),
        Quant("IQ3_XXS", 18, 256, 98),
        Quant("IQ3_S", 21, 256, 110),
        Quant("IQ4_NL", 20, 32, 18),
        Quant("IQ4_XS", 23, 256, 136),
        Quant("MXFP4", 39, 32, 17),
        Quant("NVFP4", 40, 64, 36),
    )
}
I32 = Quant("I32", 26, 1, 4)  # It is for tables of ids, and never for weights.


def type_name(number: int) -> str:
    """The name of any of ggml's types, for a message. One that the `gguf` package does not know keeps its number."""
    from gguf import GGMLQuantizationType  # It is slow to import.

    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    return names.get(number, str(number))
