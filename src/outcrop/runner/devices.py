"""Opens the devices that the options ask for, and describes them to the planner."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from outcrop import system
from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.files.gguf import ModelFile
from outcrop.kernels.backend import Backend
from outcrop.kernels.capabilities import cpu_capabilities, cuda_capabilities
from outcrop.kernels.cpu.backend import CpuBackend
from outcrop.kernels.cuda.backend import CudaBackend
from outcrop.kernels.device import Device, Vram
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.memory.plan.needs import GIB, MIB, Hardware
from outcrop.memory.plan.planner import make_plan
from outcrop.runner.fitting import Site, fit
from outcrop.runner.recorder import declare

log = logging.getLogger("outcrop")
IMAGINED_DRIVER_BYTES = 300 * MIB


class Gpu(NamedTuple):
    card: int  # its number in --device
    device: Device


def open_gpus(config: Config) -> list[Gpu]:
    """Returns none if the model is to run on the CPU. Only `--device auto` lets a missing card pass."""
    if config.device == "cpu":
        return []
    from outcrop.kernels.cuda.card import NoCardError, card_count  # The driver's bindings are slow to import.

    try:
        count = card_count()
        named = _named_cards(config, count)
        return _open_all(named, config) if named else _open_usable(count, config)
    except NoCardError as error:
        if config.device != "auto":
            raise OutcropError(f"{error} Use --device cpu.") from None
    except OutcropError as error:
        if config.device != "auto" or len(config.vram_budgets) > 1:
            raise
        log.warning("Running on the CPU. %s", error)
    return []


def _named_cards(config: Config, count: int) -> tuple[int, ...]:
    """Several budgets of VRAM are for the first cards, unless `--device` names others."""
    budgets = len(config.vram_budgets)
    if config.cards or budgets <= 1:
        return config.cards
    if budgets > count:
        listed = "1 card" if count == 1 else f"{count} cards"
        raise OutcropError(
            f"--vram-budget-gib has {budgets} budgets, and the NVIDIA driver lists {listed}. "
            "Give one budget for each card."
        )
    return tuple(range(budgets))


def _open_all(cards: tuple[int, ...], config: Config) -> list[Gpu]:
    gpus = []
    with ExitStack() as opened:
        for card in cards:
            gpus.append(_open(card, config))
            opened.callback(gpus[-1].device.close)
        opened.pop_all()
    return gpus


def _open_usable(count: int, config: Config) -> list[Gpu]:
    """One budget of VRAM is for the first card that opens.

    The fastest comes last, since the last segment has the output matrix, the MTP head and the vision tower.
    """
    gpus = []
    refusals = {}
    for card in range(count):
        try:
            gpus.append(_open(card, config))
        except OutcropError as error:
            refusals[card] = error
        if gpus and config.vram_budgets:
            break
    if not gpus:
        raise refusals[0]
    for card, refusal in refusals.items():
        log.warning("Leaving out cuda:%d. %s", card, refusal)
    return sorted(gpus, key=lambda gpu: gpu.device.capabilities.processors)


def _open(card: int, config: Config) -> Gpu:
    from outcrop.kernels.cuda.card import Card

    return Gpu(card, Card(card, config.gpu_kernels))


def close_gpus(gpus: list[Gpu]) -> None:
    with ExitStack() as closing:  # Each is closed even if another raises.
        for gpu in gpus:
            closing.callback(gpu.device.close)


def pool_threads(config: Config, beside_gpu: bool) -> int:
    """Beside a GPU, one thread only launches steps and waits for them."""
    threads = config.threads or system.usable_cores()
    return max(threads - 1, 1) if beside_gpu else threads


def survey(gpus: list[Gpu], config: Config) -> list[Site]:
    """Returns a site for each GPU, or one for the CPU if there is none."""
    host = _host(pool_threads(config, beside_gpu=bool(gpus)))
    if not gpus:
        return [Site(CpuBackend(host.device), host)]
    sites = []
    for place, (card, device) in enumerate(gpus):
        hardware = _with_gpu(host, device.backend, _own_vram(gpus, place, config))
        sites.append(Site(device.backend, replace(hardware, card=card, name=device.name, place=place)))
    return sites


def _own_vram(gpus: list[Gpu], place: int, config: Config) -> Vram:
    """A card that is named twice is shared out by the budgets, or else evenly. The driver's part counts once."""
    card, device = gpus[place]
    weights = {other: config.vram_budget_of(other) or 1 for other, gpu in enumerate(gpus) if gpu.card == card}
    first = min(weights)
    driver = gpus[first].device.memory().driver
    own = int((device.memory().free + driver) * weights[place] / sum(weights.values()))
    return Vram(own - driver, driver) if place == first else Vram(own, 0)


def _host(threads: int) -> Hardware:
    """The machine without its GPUs. Its free RAM changes all the time, so all segments must start from one reading."""
    return Hardware(
        device=cpu_capabilities(threads),
        ram=system.available_ram(),
        threads=threads,
        vram=0,
        driver=0,
        process=system.resident_bytes(),
    )


def _with_gpu(host: Hardware, backend: Backend, vram: Vram) -> Hardware:
    return replace(host, device=backend.capabilities, vram=vram.free + vram.driver, driver=vram.driver)


def imagine_gpus(config: Config) -> list[Site]:
    """Returns a site for each budget of VRAM, or for each card that is named."""
    backend = CudaBackend(cuda_capabilities())
    host = _host(pool_threads(config, beside_gpu=True))
    sites = []
    for place, card in enumerate(config.cards or range(len(config.vram_budgets))):
        budget = int((config.vram_budget_of(place) or 0) * GIB)
        hardware = _with_gpu(host, backend, Vram(budget - IMAGINED_DRIVER_BYTES, IMAGINED_DRIVER_BYTES))
        sites.append(Site(backend, replace(hardware, imagined=True, card=card, place=place)))
    return sites


def plan_only(file: ModelFile, config: Config, ram_gib: float | None = None) -> ModelPlan:
    """The plan that an engine would follow now, or on a PC that has `ram_gib` of free RAM.

    Budgets of VRAM stand for imagined cards if this machine has too few, or if the RAM is imagined too.
    """
    declared = declare(file, config)
    sites = _look_at_machine(config, another_pc=ram_gib is not None)
    if ram_gib is not None:
        ram = int(ram_gib * GIB)
        sites = [Site(backend, replace(hardware, ram=ram, imagined_ram=True)) for backend, hardware in sites]
    fitted = fit(declared, sites)
    return ModelPlan.of([make_plan(each.recorder.needs, each.hardware, fitted.config) for each in fitted.segments])


def _look_at_machine(config: Config, another_pc: bool) -> list[Site]:
    has_budgets = config.device != "cpu" and bool(config.vram_budgets)
    if has_budgets and another_pc:
        return imagine_gpus(config)
    try:
        gpus = open_gpus(replace(config, device="cuda") if has_budgets and not config.cards else config)
    except OutcropError as error:
        if not has_budgets:
            raise OutcropError(f"{error} To plan for a card that is not here, give --vram-budget-gib.") from None
        return imagine_gpus(config)
    try:
        return survey(gpus, config)
    finally:
        close_gpus(gpus)
