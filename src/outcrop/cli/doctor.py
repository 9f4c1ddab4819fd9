"""`outcrop doctor`: what this machine has, whether it works, and which Flash-Next file suits it."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from huggingface_hub import constants

from outcrop import system
from outcrop.cli import selftest
from outcrop.cli.bench import PROBE_BYTES, read_speed
from outcrop.cli.terminal import plain
from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.experts.disk import READERS
from outcrop.files.disk import nearest
from outcrop.kernels.cpu.pool import INSTRUCTIONS, Pool
from outcrop.kernels.cuda import card, compiler
from outcrop.kernels.device import Device, Gpu
from outcrop.memory.plan.needs import GIB, MIB

DISK_PROBE_MIB = 256
OLDEST_CARD = 75

ISTA, UNSLOTH = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF", "unsloth/Qwen3.8-Flash-Next-GGUF"
# Each download in bytes, the smallest first.
FLASH_NEXT = {
    f"{ISTA}:Q2_0": 66.4e9,
    f"{ISTA}:IQ2_XS": 68.0e9,
    f"{ISTA}:IQ3_XXS": 75.8e9,
    f"{ISTA}:IQ3_S": 83.6e9,
    f"{UNSLOTH}:UD-IQ4_XS": 93.7e9,
    f"{UNSLOTH}:UD-Q4_K_XL": 111.3e9,
}
TABLE = 28.8e9  # of each, the n-gram table, which stays on the disk
WORKING = 4 * GIB  # for the KV cache, state and buffers; the planner then agrees within 3 GiB at the default context


def suggest(ram: int, vram: int, disk: int) -> str:
    """The largest file whose weights fit in memory. It goes by size alone, so that it needs no network."""
    room = 0.9 * ram + max(vram - Config.vram_reserve_mib * MIB, 0) - WORKING  # the planner leaves a tenth of the RAM
    fitting = [name for name, size in FLASH_NEXT.items() if size - TABLE <= room]
    size = FLASH_NEXT[name := fitting[-1] if fitting else next(iter(FLASH_NEXT))]
    fit = "It is the largest whose weights fit in the free memory."
    if not fitting:
        fit = f"Even this smallest one leaves about {(size - TABLE - max(room, 0)) / 1e9:.0f} GB of weights on the disk"
        fit += ", which is slower."
    space = f"The disk lacks {(size - disk) / 1e9:.1f} GB for it. Make room, or set HF_HOME.\n" * (size > disk)
    return f"{name} ({size / 1e9:.1f} GB)\n{fit}\n{space}`outcrop plan -m` with that name gives the exact plan."


def _disk_speed(folder: Path) -> str:
    """Reads a new file the way experts are read: in parallel, past the page cache."""
    with tempfile.TemporaryFile(dir=folder) as file, ExitStack() as opened:
        if (direct := system.open_direct(file.fileno())) < 0:
            return "Its file system has no direct reads, so experts will pass through the page cache"
        opened.callback(os.close, direct)
        file.writelines(os.urandom(MIB) for _ in range(DISK_PROBE_MIB))  # some disks compress
        file.flush()
        os.fsync(file.fileno())

        def read(first: int) -> int:
            buffer = system.allocate(MIB).data
            return sum(os.preadv(direct, [buffer], at * MIB) for at in range(first, DISK_PROBE_MIB, READERS))

        start = time.perf_counter()
        with ThreadPoolExecutor(READERS) as readers:
            return f"Reads {sum(readers.map(read, range(READERS))) / (time.perf_counter() - start) / 1e9:.1f} GB/s"


class Doctor:
    """Each check returns its finding, or raises if something is broken."""

    def __init__(self, opened: ExitStack) -> None:
        self.opened, self.problems = opened, list[str]()
        self.gpu: Gpu | None = None
        self.ram, self.vram = system.available_ram(), 0
        self.models = Path(constants.HF_HUB_CACHE)
        self.space = shutil.disk_usage(nearest(self.models)).free
        opened.callback((pool := Pool(system.usable_cores())).close)
        self.pool, self.probe = pool, system.allocate(min(PROBE_BYTES, self.ram // 4))
        self.probe[:] = 7

    def show(self, label: str, check: Callable[[], str]) -> None:
        try:
            finding = check()
        except OutcropError as error:
            self.problems.append(label)
            finding = f"PROBLEM: {error}"
        print(plain(f"{label:<15}{finding}".replace("\n", "\n" + " " * 15)), flush=True)

    def cpu(self) -> str:
        slow = "\nWithout AVX2, experts on the CPU are much slower." * (self.pool.instructions == INSTRUCTIONS[0])
        return f"{self.pool.threads} usable cores, {self.pool.instructions} kernels{slow}"

    def memory(self) -> str:
        speed = read_speed(self.pool, self.probe.ctypes.data, self.probe.size, 16 * self.pool.threads)
        limit = system.ram_limit()
        limited = f", under a control group's limit of {limit / GIB:.1f} GiB" if limit else ""
        pages = "\nTransparent huge pages are off. Set them to madvise." * (not system.has_huge_pages())
        return f"{self.ram / GIB:.1f} GiB free{limited}. Reads {speed:.1f} GB/s{pages}"

    def disk(self) -> str:
        try:
            speed = _disk_speed(nearest(self.models))
        except OSError as error:
            raise OutcropError(f"Cannot write to {self.models}: {error.strerror}. Point HF_HOME elsewhere.") from None
        return f"{self.space / 1e9:.1f} GB free for {self.models}. {speed}"

    def card(self) -> str:
        try:
            self.gpu = card.Card()
        except card.NoCardError as error:
            return f"{error} Models will run on the CPU."
        self.opened.callback(self.gpu.close)
        self.vram = sum(self.gpu.memory())
        return f"{self.gpu.name}, {self.vram / GIB:.1f} GiB free, driver {system.nvidia_driver() or 'version unknown'}"

    def nvrtc(self) -> str:
        from cuda.bindings import nvrtc

        architecture = getattr(self.gpu, "architecture", OLDEST_CARD)
        try:
            _, major, minor = nvrtc.nvrtcVersion()
        except (RuntimeError, OSError):
            if not self.gpu:
                return "It does not load, but only a GPU needs it."
            raise OutcropError(
                "It does not load. Run `pip install --force-reinstall 'nvidia-cuda-nvrtc<13.1'`."
            ) from None
        compiler.build(compiler.Kernel("probe", "Copy", 256), architecture)
        return f"{major}.{minor}, and it compiles for sm_{architecture}"

    def pcie(self, gpu: Gpu) -> str:
        if not gpu.pin(self.probe):
            return "The system will not pin RAM, so the CPU will compute every expert that VRAM lacks."
        speed = read_speed(gpu, self.probe.ctypes.data, self.probe.size, 8 * gpu.processors)
        return f"Pinned {self.probe.size / GIB:.1f} GiB of RAM, which the card reads at {speed:.1f} GB/s"

    def agrees(self, device: Device) -> str:
        found = f"{device.name} differs from the portable CPU kernels by {(error := selftest.difference(device)):.0e}"
        if np.isnan(error) or error > selftest.TOLERANCE:
            remedy = "Upgrade the driver, or use --device cpu." if device is self.gpu else "Install Outcrop again."
            raise OutcropError(f"{found}, so its answers would be wrong. {remedy}")
        return f"Passed: {found}"


def examine() -> None:
    with ExitStack() as opened:
        doctor = Doctor(opened)
        doctor.show("CPU", doctor.cpu)
        doctor.show("RAM", doctor.memory)
        doctor.show("Disk", doctor.disk)
        doctor.show("GPU", doctor.card)
        doctor.show("NVRTC", doctor.nvrtc)
        doctor.show("CPU self-test", lambda: doctor.agrees(doctor.pool))
        if (gpu := doctor.gpu) and "NVRTC" not in doctor.problems:
            doctor.show("PCIe", lambda: doctor.pcie(gpu))
            doctor.show("GPU self-test", lambda: doctor.agrees(gpu))
        doctor.show("Flash-Next", lambda: suggest(doctor.ram, doctor.vram, doctor.space))
    if doctor.problems:
        raise OutcropError(f"These checks found a problem: {', '.join(doctor.problems)}.")
