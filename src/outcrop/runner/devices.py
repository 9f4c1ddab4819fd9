"""Opens the devices that the options ask for, and describes them to the planner."""

import logging
from contextlib import closing
from dataclasses import replace

from outcrop import system
from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.files.gguf import ModelFile
from outcrop.kernels.backend import Backend
from outcrop.kernels.capabilities import Capabilities, cpu_capabilities, cuda_capabilities
from outcrop.kernels.cpu.backend import CpuBackend
from outcrop.kernels.cuda.backend import CudaBackend
from outcrop.kernels.device import Device, Vram
from outcrop.memory.plan.needs import GIB, MIB, Hardware
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.planner import make_plan
from outcrop.runner.recorder import declare, fitted_recorder

log = logging.getLogger("outcrop")
IMAGINED_DRIVER_BYTES = 300 * MIB


def open_gpu(config: Config) -> Device | None:
    """Returns None if the model is to run on the CPU. Only `--device cuda` makes a missing card an error."""
    if config.device == "cpu":
        return None
    from outcrop.kernels.cuda.card import Card, NoCardError  # The driver's bindings are slow to import.

    try:
        return Card()
    except NoCardError as error:
        if config.device == "cuda":
            raise OutcropError(f"{error} Use --device cpu.") from None
    except OutcropError as error:
        if config.device == "cuda":
            raise
        log.warning("Running on the CPU. %s", error)
    return None


def pool_threads(config: Config, beside_gpu: bool) -> int:
    """Beside a GPU, one thread only launches steps and waits for them."""
    threads = config.threads or system.usable_cores()
    return max(threads - 1, 1) if beside_gpu else threads


def survey(device: Capabilities, vram: Vram, threads: int, imagined: bool = False) -> Hardware:
    return Hardware(
        device=device,
        ram=system.available_ram(),
        threads=threads,
        vram=vram.free + vram.driver,
        driver=vram.driver,
        imagined=imagined,
        process=system.resident_bytes(),
    )


def plan_only(file: ModelFile, config: Config, ram_gib: float | None = None) -> Plan:
    """The plan that an engine would follow now, or on a PC that has `ram_gib` of free RAM.

    A budget of VRAM stands for an imagined card if this machine has none, or if the RAM is imagined too.
    """
    declared = declare(file, config)
    backend, hardware = _look_at_machine(config, another_pc=ram_gib is not None)
    if ram_gib is not None:
        hardware = replace(hardware, ram=int(ram_gib * GIB), imagined_ram=True)
    recorder = fitted_recorder(declared, backend, hardware)
    return make_plan(recorder.needs, hardware, recorder.config)


def _look_at_machine(config: Config, another_pc: bool) -> tuple[Backend, Hardware]:
    vram_gib = None if config.device == "cpu" else config.vram_budget_gib
    if vram_gib and another_pc:
        return imagine_gpu(config, vram_gib)
    try:
        gpu = open_gpu(replace(config, device="cuda") if vram_gib else config)
    except OutcropError as error:
        if not vram_gib:
            raise OutcropError(f"{error} To plan for a card that is not here, give --vram-budget-gib.") from None
        return imagine_gpu(config, vram_gib)
    threads = pool_threads(config, beside_gpu=gpu is not None)
    if gpu is None:
        backend = CpuBackend(cpu_capabilities(threads))
        return backend, survey(backend.capabilities, Vram(free=0, driver=0), threads)
    with closing(gpu):
        return gpu.backend, survey(gpu.capabilities, gpu.memory(), threads)


def imagine_gpu(config: Config, vram_gib: float) -> tuple[Backend, Hardware]:
    backend = CudaBackend(cuda_capabilities())
    vram = Vram(free=int(vram_gib * GIB) - IMAGINED_DRIVER_BYTES, driver=IMAGINED_DRIVER_BYTES)
    return backend, survey(backend.capabilities, vram, pool_threads(config, beside_gpu=True), imagined=True)
