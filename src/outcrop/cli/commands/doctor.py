"""`outcrop doctor`: what this machine has, whether it works, and which file of each large model suits it."""

import os
import shutil
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import constants

from outcrop import system
from outcrop.cli import selftest
from outcrop.cli.bench import PROBE_BYTES, read_speed
from outcrop.cli.suggestion import FAMILIES, Family, suggest
from outcrop.cli.terminal import plain
from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.experts.disk import READERS
from outcrop.files.disk import nearest
from outcrop.kernels import table
from outcrop.kernels.capabilities import TURING
from outcrop.kernels.cpu.pool import INSTRUCTIONS, Pool
from outcrop.kernels.cuda import card, compiler
from outcrop.kernels.cuda.target import Target
from outcrop.kernels.device import Device
from outcrop.memory.plan.needs import GIB, MIB
from outcrop.memory.plan.vram import reserve_mib

DISK_PROBE_MIB = 256
LABEL_WIDTH = 17


def _disk_speed(folder: Path) -> str:
    """Reads a new file the way experts are read: in parallel, past the page cache."""
    with tempfile.NamedTemporaryFile(dir=folder) as probe, system.File.open(Path(probe.name)) as cached:
        direct = cached.direct()
        if direct is None:
            return "Its file system has no direct reads, so experts will pass through the page cache"
        with direct:
            probe.writelines(os.urandom(MIB) for _ in range(DISK_PROBE_MIB))  # Some disks compress.
            system.sync(probe)
            return f"Reads {_parallel_read_speed(direct) / 1e9:.1f} GB/s"


def _parallel_read_speed(file: system.File) -> float:
    """In bytes a second."""

    def read_share(reader: int) -> int:
        buffer = system.allocate(MIB)
        return sum(file.read_into(block * MIB, buffer) for block in range(reader, DISK_PROBE_MIB, READERS))

    start = time.perf_counter()
    with ThreadPoolExecutor(READERS) as readers:
        total_bytes = sum(readers.map(read_share, range(READERS)))
        return total_bytes / (time.perf_counter() - start)


def _print(label: str, finding: str) -> None:
    indented = finding.replace("\n", "\n" + " " * LABEL_WIDTH)
    print(plain(label.ljust(LABEL_WIDTH) + indented), flush=True)


class Doctor:
    """The checks. Each returns its finding, or raises `OutcropError` if something is broken.

    It holds the worker pool, the GPUs that `open_cards` finds, and a buffer for timing reads. `opened` closes them.
    `problems` has the label of each check that has failed. Only the main thread may use it.
    """

    def __init__(self, opened: ExitStack) -> None:
        self._opened = opened
        self.problems: list[str] = []
        self.gpus: dict[str, card.Card] = {}  # The keys are their labels.
        self.free_ram = system.available_ram()
        self.vram_budget = 0  # This is what a model would get of all the GPUs.
        self._models = Path(constants.HF_HUB_CACHE)
        self.free_disk = shutil.disk_usage(nearest(self._models)).free
        self.pool = Pool(system.usable_cores())
        opened.callback(self.pool.close)
        self._probe = system.allocate(min(PROBE_BYTES, self.free_ram // 4))
        self._probe[:] = 7  # Pages that were never written would all be one page of zeros.

    def show(self, label: str, check: Callable[[], str]) -> None:
        try:
            _print(label, check())
        except OutcropError as error:
            self._report_problem(label, error)

    def _report_problem(self, label: str, error: OutcropError) -> None:
        self.problems.append(label)
        _print(label, f"PROBLEM: {error}")

    def cpu(self) -> str:
        finding = f"{self.pool.threads} usable cores, {self.pool.instructions} kernels"
        if self.pool.instructions == INSTRUCTIONS[0]:
            finding += "\nWithout AVX2, experts on the CPU are much slower."
        return finding

    def memory(self) -> str:
        finding = f"{self.free_ram / GIB:.1f} GiB free"
        limit = system.ram_limit()
        if limit:
            finding += f", under a control group's limit of {limit / GIB:.1f} GiB"
        speed = read_speed(self.pool, self._probe.ctypes.data, self._probe.size, 16 * self.pool.threads)
        finding += f". Reads {speed:.1f} GB/s"
        return "\n".join([finding, *system.memory_advice()])

    def disk(self) -> str:
        try:
            speed = _disk_speed(nearest(self._models))
        except OSError as error:
            raise OutcropError(f"Cannot write to {self._models}: {error.strerror}. Point HF_HOME elsewhere.") from None
        finding = f"{self.free_disk / 1e9:.1f} GB free for {self._models}. {speed}"
        return "\n".join([finding, *system.disk_advice(self._models.resolve())])

    def open_cards(self) -> None:
        """Shows a line for each. One that is of no use is a problem only if no other can be used."""
        try:
            count = card.card_count()
        except card.NoCardError as error:
            _print("GPU", f"{error} Models will run on the CPU.")
            return
        refusals = {}
        for index in range(count):
            label = "GPU" if count == 1 else f"GPU {index}"
            try:
                gpu = card.Card(index)
            except OutcropError as error:
                refusals[label] = error
                continue
            self._opened.callback(gpu.close)
            self.gpus[label] = gpu
            self.show(label, partial(self._examine_card, gpu))
        for label, refusal in refusals.items():
            if self.gpus:
                _print(label, f"It is left out. {refusal}")
            else:
                self._report_problem(label, refusal)
        if len(self.gpus) > 1:
            _print("GPUs", "A model's layers are shared among those that make it faster. `outcrop plan` shows how.")

    def _examine_card(self, gpu: card.Card) -> str:
        """It also adds the card to `vram_budget`. That cannot wait, since the self-test takes some VRAM."""
        free = sum(gpu.memory())
        reserve = reserve_mib(gpu.capabilities, Config())
        self.vram_budget += max(free - reserve * MIB, 0)
        lines = [f"{gpu.name}, {free / GIB:.1f} GiB free, driver {system.nvidia_driver() or 'version unknown'}"]
        if not gpu.capabilities.matrix_cores:
            lines.append("It gets the kernels without tensor cores, which read prompts more slowly.")
        if gpu.capabilities.has_watchdog:
            lines.append(f"It may drive a display, so {reserve:,} MiB stay free. --vram-reserve-mib changes that.")
        return "\n".join(lines)

    def nvrtc(self) -> str:
        targets = {gpu.target for gpu in self.gpus.values()} or {Target(TURING)}
        findings = []
        for target in sorted(targets):
            try:
                version = compiler.compiler_version(target.architecture)
            except (RuntimeError, OSError):
                if not self.gpus:
                    return "It does not load, but only a GPU needs it."
                raise OutcropError(
                    "It does not load. Run `pip install --force-reinstall 'nvidia-cuda-nvrtc<13.1'`."
                ) from None
            compiler.build(compiler.EntryPoint(table.PROBE), *target)
            findings.append(f"{version}, and it compiles for sm_{target.architecture}")
        return "\n".join(findings)

    def pcie(self, gpu: Device) -> str:
        pinnable = gpu.pinnable()
        address = gpu.pin(self._probe)
        if address is None:
            return "The system will not pin RAM, so experts reach the card more slowly. Close other GPU programs."
        speed = read_speed(gpu, address, self._probe.size, 8 * gpu.capabilities.processors)
        finding = f"Pinned {self._probe.size / GIB:.1f} GiB of RAM, which the card reads at {speed:.1f} GB/s"
        if pinnable < self.free_ram:
            finding += f"\nThe driver pins up to {pinnable / GIB:.1f} GiB. Experts beyond that reach it more slowly."
        return finding

    def self_test(self, device: Device) -> str:
        error = selftest.difference(device)
        found = f"{device.name} differs from the portable CPU kernels by {error:.0e}"
        if np.isnan(error) or error > selftest.TOLERANCE:
            remedy = "Install Outcrop again." if device is self.pool else "Upgrade the driver, or use --device cpu."
            raise OutcropError(f"{found}, so its answers would be wrong. {remedy}")
        return f"Passed: {found}"


def _suggestion(doctor: Doctor, family: Family, ram_gib: float | None, vram_gib: float | None) -> str:
    """What is not imagined is as on this machine."""
    ram = doctor.free_ram if ram_gib is None else int(ram_gib * GIB)
    vram = doctor.vram_budget if vram_gib is None else int(vram_gib * GIB)
    if ram_gib is None and vram_gib is None:
        return suggest(ram, vram, doctor.free_disk, family)
    gpu = f"{vram / GIB:.3g} GiB of VRAM" if vram else "no card"
    return f"For a PC with {ram / GIB:.4g} GiB of free RAM and {gpu}:\n{suggest(ram, vram, None, family)}"


def main(args: Namespace) -> None:
    with ExitStack() as opened:
        doctor = Doctor(opened)
        doctor.show("CPU", doctor.cpu)
        doctor.show("RAM", doctor.memory)
        doctor.show("Disk", doctor.disk)
        doctor.open_cards()
        doctor.show("NVRTC", doctor.nvrtc)
        doctor.show("CPU self-test", lambda: doctor.self_test(doctor.pool))
        if "NVRTC" not in doctor.problems:
            for label, gpu in doctor.gpus.items():
                doctor.show(label.replace("GPU", "PCIe"), partial(doctor.pcie, gpu))
                doctor.show(f"{label} self-test", partial(doctor.self_test, gpu))
        for family in FAMILIES:
            doctor.show(family.label, partial(_suggestion, doctor, family, args.ram_gib, args.vram_budget_gib))
        print("`outcrop plan -m` with a file's name gives the exact plan.")
    if doctor.problems:
        raise OutcropError(f"These checks found a problem: {', '.join(doctor.problems)}.")
