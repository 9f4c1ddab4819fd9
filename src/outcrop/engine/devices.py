"""Opens the devices that the options ask for."""

import logging

from outcrop import system
from outcrop.config import Config
from outcrop.errors import OutcropError
from outcrop.kernels.cpu.pool import Pool
from outcrop.kernels.device import Gpu

log = logging.getLogger("outcrop")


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


def open_pool(config: Config, beside_gpu: bool) -> Pool:
    """Beside a GPU, one of the threads is the one that launches steps and waits for them."""
    return Pool(max((config.threads or system.usable_cores()) - beside_gpu, 1))
