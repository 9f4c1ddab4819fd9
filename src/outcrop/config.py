"""Every option of the engine."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Config:
    device: Literal["auto", "cuda", "cpu"] = "auto"
    threads: int | None = None  # None: the physical cores that this process may use
    max_context: int | None = None  # tokens, shared by all sequences. None: the model's, up to 32,768; 0: the model's
    parallel: int = 4
    deterministic: bool = False
    vram_budget_gib: float | None = None  # None: what is free, less the reserve
    vram_reserve_mib: int = 512
    expert_cache: int | None = None  # slots. None: as many as fit
    pcie_frac: float | None = None  # share of misses pulled over PCIe. None: follows live timings
    prefill: int | None = None  # tokens per chunk. None: the planner's choice
    kv: Literal["fp16", "f32"] = "fp16"
