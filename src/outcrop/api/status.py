"""What a runtime says about itself. Asking neither loads an unloaded model nor keeps a loaded one in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outcrop.errors import OutcropError
from outcrop.memory.plan.model_plan import ModelPlan


@dataclass(frozen=True, kw_only=True)
class Status:
    loaded: bool  # It is false from an idle unload until the next request, and while a failed engine is replaced.
    failure: OutcropError | None  # This is why the engine has stopped for good, if it has.
    summary: str  # One line for people names the device, the threads and the context.
    context: int  # One sequence may have this many tokens.
    slots: int  # This many sequences run at once.
    vocab_size: int


@dataclass(frozen=True, kw_only=True)
class Activity:
    """The figures that the web page's monitor shows. `engine/monitor.py` describes each."""

    plan: ModelPlan
    experts: NDArray[np.uint8] | None
    samples: list[dict[str, float]]
    requests: list[dict[str, Any]]
