"""Which Flash-Next file suits a machine. It goes by size alone, so that it needs no network."""

from outcrop.config import Config
from outcrop.memory.plan.needs import GIB, MIB

ISTA = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF"
UNSLOTH = "unsloth/Qwen3.8-Flash-Next-GGUF"
# The smallest comes first.
DOWNLOAD_BYTES = {
    f"{ISTA}:Q2_0": 66.4e9,
    f"{ISTA}:IQ2_XS": 68.0e9,
    f"{ISTA}:IQ3_XXS": 75.8e9,
    f"{ISTA}:IQ3_S": 83.6e9,
    f"{UNSLOTH}:UD-IQ4_XS": 93.7e9,
    f"{UNSLOTH}:UD-Q4_K_XL": 111.3e9,
}
NGRAM_TABLE_BYTES = 28.8e9  # This part of each file stays on the disk.
# This much goes to the KV cache, state and buffers. At the default context the planner then agrees within 3 GiB.
WORKING_BYTES = 4 * GIB
USABLE_RAM_SHARE = 0.9  # The planner leaves the rest to other programs.


def suggest(free_ram: int, free_vram: int, free_disk: int) -> str:
    """Names the largest file whose weights fit in memory, or else the smallest."""
    usable_vram = max(free_vram - Config().vram_reserve_mib * MIB, 0)
    room = max(USABLE_RAM_SHARE * free_ram + usable_vram - WORKING_BYTES, 0)
    fitting = [name for name, size in DOWNLOAD_BYTES.items() if size - NGRAM_TABLE_BYTES <= room]
    name = fitting[-1] if fitting else next(iter(DOWNLOAD_BYTES))
    size = DOWNLOAD_BYTES[name]
    lines = [f"{name} ({size / 1e9:.1f} GB)"]
    if fitting:
        lines.append("It is the largest whose weights fit in the free memory.")
    else:
        left_out_gb = (size - NGRAM_TABLE_BYTES - room) / 1e9
        lines.append(
            f"Even this smallest one leaves about {left_out_gb:.0f} GB of weights on the disk, which is slower."
        )
    if size > free_disk:
        lines.append(f"The disk lacks {(size - free_disk) / 1e9:.1f} GB for it. Make room, or set HF_HOME.")
    lines.append("`outcrop plan -m` with that name gives the exact plan.")
    return "\n".join(lines)
