"""Opens the devices that the options ask for, and describes them to the planner."""

import logging

from outcrop import system
from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.files.gguf import ModelFile
from outcrop.kernels.capabilities import cpu_capabilities, cuda_capabilities
from outcrop.kernels.device import Gpu
from outcrop.memory.plan.needs import GIB, MIB, Hardware
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.planner import make_plan
from outcrop.runner.recorder import Recorder

log = logging.getLogger("outcrop")
IMAGINED_CARD, IMAGINED_DRIVER = {"processors": 64, "shared_limit": 99 << 10}, 300 * MIB


def open_gpu(config: Config) -> Gpu | None:
    if config.device == "cpu":
        return None
    from outcrop.kernels.cuda.card import Card, NoCardError  # late, since the bindings are slow to import

    try:
        return Card()
    except OutcropError as error:
        if config.device == "cuda":
            raise OutcropError(f"{error} Use --device cpu.") if isinstance(error, NoCardError) else error from None
        if not isinstance(error, NoCardError):
            log.warning("Running on the CPU. %s", error)
        return None


def survey(recorder: Recorder, gpu: Gpu | None, imagine: bool = False) -> Hardware:
    """Also tells the recorder what it records for. Beside a GPU, one thread only launches steps and waits."""
    config, vram, driver = recorder.config, 0, 0
    if gpu:
        recorder.card = {"processors": gpu.processors, "shared_limit": gpu.shared_limit}
        free, driver = gpu.memory()
        vram = free + driver
    elif imagine:
        recorder.card, vram, driver = IMAGINED_CARD, int((config.vram_budget_gib or 0) * GIB), IMAGINED_DRIVER
    recorder.threads = max((config.threads or system.usable_cores()) - bool(recorder.card), 1)
    device = cuda_capabilities() if recorder.card else cpu_capabilities(recorder.threads)
    return Hardware(device, system.available_ram(), recorder.threads, vram, driver, imagine, system.resident_bytes())


def plan_only(file: ModelFile, config: Config) -> Plan:
    """The plan that an engine would follow now. Given a budget, `cuda` need not be there."""
    recorder, gpu, imagine = Recorder(file, config), None, False
    try:
        gpu = open_gpu(config)
    except OutcropError as error:
        if not (imagine := config.vram_budget_gib is not None):
            raise OutcropError(f"{error} To plan for a card that is not here, give --vram-budget-gib.") from None
    try:
        hardware = survey(recorder, gpu, imagine)
    finally:
        if gpu:
            gpu.close()
    return make_plan(recorder.needs(), hardware, config)
