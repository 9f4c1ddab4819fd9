"""The calls of Windows 10 and later, under the names that linux.py documents."""

from outcrop.system.windows.dxgi import has_wddm, nvidia_driver, pinning_budget, vram_budget
from outcrop.system.windows.files import File, Watch, disk_advice, extend_sparsely, replace, touch, write_direct
from outcrop.system.windows.memory import (
    allocate,
    available_ram,
    limit_heaps,
    memory_advice,
    ram_limit,
    release_free_memory,
)
from outcrop.system.windows.private import create_partial, make_private_folder
from outcrop.system.windows.process import (
    CPU_LIBRARY,
    END_OF_INPUT_KEYS,
    EXIT_BROKEN_PIPE,
    NULL_DEVICE,
    bytes_read,
    is_broken_pipe,
    on_terminate,
    resident_bytes,
    take,
)
from outcrop.system.windows.processors import place_workers, run_at_full_speed, usable_cores
from outcrop.system.windows.sockets import EVENT_LOOP

__all__ = [
    "CPU_LIBRARY",
    "END_OF_INPUT_KEYS",
    "EVENT_LOOP",
    "EXIT_BROKEN_PIPE",
    "NULL_DEVICE",
    "File",
    "Watch",
    "allocate",
    "available_ram",
    "bytes_read",
    "create_partial",
    "disk_advice",
    "extend_sparsely",
    "has_wddm",
    "is_broken_pipe",
    "limit_heaps",
    "make_private_folder",
    "memory_advice",
    "nvidia_driver",
    "on_terminate",
    "pinning_budget",
    "place_workers",
    "ram_limit",
    "release_free_memory",
    "replace",
    "resident_bytes",
    "run_at_full_speed",
    "take",
    "touch",
    "usable_cores",
    "vram_budget",
    "write_direct",
]
