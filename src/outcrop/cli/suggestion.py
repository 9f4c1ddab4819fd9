"""Which file of each large model suits a machine. It goes by size alone, so that it needs no network."""

import math
from dataclasses import dataclass

from outcrop.memory.plan.needs import GIB

ISTA = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF"
UNSLOTH = "unsloth/Qwen3.8-Flash-Next-GGUF"
DEEPSEEK = "antirez/deepseek-v4-gguf:DeepSeek-V4-Flash"
GLM = "unsloth/GLM-5.3-Flash-GGUF"

# What the planner wants besides the weights, at its shortest default context. With a card it agrees within 1 GiB.
WORKING_BYTES = 3.5 * GIB
GLM_WORKING_BYTES = 5 * GIB  # GLM-5.3 has a large recurrent state. This overstates its needs by up to 3 GiB.
GIANT_CPU_WORKING_BYTES = 8.2 * GIB  # This is for DeepSeek V4 and GLM-5.3 on a PC without a card.
LEAST_WORKING_VRAM = 1.4 * GIB  # A card that cannot hold this and the dense weights is of no use.
LONG_CONTEXT_RAM = 8 * GIB  # With about this much to spare, the default context is 131,072 tokens or more.
USABLE_RAM_SHARE = 0.9  # The planner leaves the rest to other programs.


@dataclass(frozen=True)
class Published:
    """Sizes are in bytes. The rest of the download is tables, which stay on the disk."""

    name: str
    download: float
    dense: float
    experts: float
    working: float = WORKING_BYTES
    cpu_working: float = WORKING_BYTES  # This takes the place of `working` on a PC without a card.

    def ram(self, vram: int) -> float:
        """The free RAM with which it fits beside that much VRAM."""
        working = self.working if vram else self.cpu_working
        return (self.dense + self.experts + working - vram) / USABLE_RAM_SHARE

    def suits_card(self, vram: int) -> bool:
        return self.dense + LEAST_WORKING_VRAM <= vram


# The smallest comes first.
FILES = (
    Published(f"{ISTA}:Q2_0", 66.4e9, 3.37e9, 33.97e9),
    Published(f"{ISTA}:IQ2_XS", 68.0e9, 3.42e9, 35.45e9),
    Published(f"{ISTA}:IQ3_XXS", 75.8e9, 3.84e9, 42.91e9),
    Published(f"{ISTA}:IQ3_S", 83.6e9, 4.18e9, 50.29e9),
    Published(f"{UNSLOTH}:UD-IQ4_XS", 93.7e9, 4.68e9, 59.52e9),
    Published(f"{UNSLOTH}:UD-Q4_K_XL", 111.3e9, 4.83e9, 77.02e9),
)
DEEPSEEK_FILES = tuple(
    Published(f"{DEEPSEEK}-{name}-0731.gguf", download, 7.74e9, experts, WORKING_BYTES, GIANT_CPU_WORKING_BYTES)
    for name, download, experts in (
        ("IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8-chat-v2-imatrix", 86.7e9, 77.91e9),
        ("MXFP4Experts-F16HC-F16Compressor-F16Indexer-Q8Attn-Q8Shared-Q8Out-chat-v2-mxfp4", 156.0e9, 147.17e9),
    )
)
GLM_FILES = (
    Published(f"{GLM}:UD-IQ2_XXS", 101.9e9, 6.34e9, 95.16e9, GLM_WORKING_BYTES, GIANT_CPU_WORKING_BYTES),
    Published(f"{GLM}:UD-IQ3_XXS", 120.4e9, 7.35e9, 112.49e9, GLM_WORKING_BYTES, GIANT_CPU_WORKING_BYTES),
    Published(f"{GLM}:UD-IQ4_XS", 156.8e9, 9.01e9, 147.13e9, GLM_WORKING_BYTES, GIANT_CPU_WORKING_BYTES),
)


@dataclass(frozen=True)
class Family:
    label: str
    files: tuple[Published, ...]
    keeps_kv_in_ram: bool = False  # Spare RAM then lengthens the default context.


FLASH_NEXT = Family("Flash-Next", FILES, keeps_kv_in_ram=True)
FAMILIES = (FLASH_NEXT, Family("DeepSeek-V4", DEEPSEEK_FILES), Family("GLM-5.3", GLM_FILES))


def suggest(free_ram: int, vram_budget: int, free_disk: int | None, family: Family = FLASH_NEXT) -> str:
    """Names the largest file that fits, or else the smallest. `free_disk` is None for another PC."""
    for_card = [file for file in family.files if file.suits_card(vram_budget)]
    vram = vram_budget if for_card else 0
    fitting = [file for file in for_card or family.files if file.ram(vram) <= free_ram]
    file = fitting[-1] if fitting else family.files[0]
    lines = [f"{file.name} ({file.download / 1e9:.1f} GB)"]
    if vram_budget and not for_card:
        lines.append("The card is too small for any of the files, so give --device cpu.")
    if fitting:
        lines.append("It fits, and is the largest file that does.")
        roomy = [each for each in fitting if each.ram(vram) + LONG_CONTEXT_RAM <= free_ram]
        if family.keeps_kv_in_ram and roomy and roomy[-1] is not file:
            lines.append(f"For a coding agent, {roomy[-1].name} leaves room for a longer context.")
    else:
        missing_gib = math.ceil((file.ram(vram) - free_ram) / GIB)
        lines.append(
            f"Even this smallest file wants about {missing_gib} GiB more RAM. "
            "Without that it leaves experts on the disk, which is slower."
        )
    if free_disk is not None and file.download > free_disk:
        lines.append(f"The disk lacks {(file.download - free_disk) / 1e9:.1f} GB for it. Make room, or set HF_HOME.")
    return "\n".join(lines)
