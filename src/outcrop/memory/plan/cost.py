"""A rough price for a plan: the time to read the typical prompt and answer it. Only the order of prices matters."""

from outcrop.kernels.capabilities import Capabilities
from outcrop.kernels.memory import ceil_div
from outcrop.memory.plan.plan import Plan

# The speeds of a gaming PC, in bytes a second. Arithmetic is counted in the bytes of weights that a token meets.
PCIE_SPEED = 25e9
DISK_SPEED = 3e9
GPU_SPEED = 15e12
CORE_SPEED = 25e9

# These are low guesses for one of a GPU's processors.
MATRIX_CORE_FLOPS = 0.3e12
PLAIN_FLOPS = 0.08e12

UNPACKING_ROWS = 16  # Unpacking a matrix costs about as much as multiplying this many rows by it.
UNSTAGED_PENALTY = 3  # A kernel that reads an expert in place over PCIe is this much slower than a copy.
OVERLAP = 0.8  # With two stages, this share of the shorter of computing and copying is hidden.
ANSWER_TOKENS = 500
COLD_USE = 0.25  # An expert that is left on the disk is chosen about this often, relative to the average.

# A loan that RAM does not cover makes every prompt read from the disk, the short ones too. So a plan that spares the
# disk may be this much slower, and so may one that spares RAM by keeping every expert in VRAM.
DISK_PENALTY = 2
RESIDENT_BONUS = 1.1


def price(plan: Plan, relative_speed: float = 1) -> float:
    """`relative_speed` is that of the GPU's arithmetic. It matters only where plans for different GPUs are compared."""
    seconds = _seconds(plan, relative_speed)
    if plan.disk_bytes_per_prompt:
        seconds *= DISK_PENALTY
    if plan.kept_frames == plan.needs.all_frames:
        seconds /= RESIDENT_BONUS
    return seconds


def gpu_flops(device: Capabilities) -> float:
    return device.processors * (MATRIX_CORE_FLOPS if device.matrix_cores else PLAIN_FLOPS)


def window_seconds(plan: Plan) -> tuple[float, float]:
    """Returns the time to bring one window's experts, and the time to compute each of its tokens."""
    return _arrival_seconds(plan) / plan.passes, _compute_seconds(plan) / plan.prompt


def _seconds(plan: Plan, relative_speed: float) -> float:
    needs = plan.needs
    compute = _compute_seconds(plan) / relative_speed
    arrival = _arrival_seconds(plan)
    seconds = compute + arrival
    if plan.window and plan.window.stages == 2:
        seconds -= OVERLAP * min(compute, arrival)
    if plan.window and plan.window.in_ram:  # The residuals go to RAM and back at every layer.
        seconds += 2 * plan.prompt * needs.residual * needs.layers / PCIE_SPEED
    refill = needs.bytes_between(plan.kept_frames, plan.cache_frames) / PCIE_SPEED
    answer = ANSWER_TOKENS * COLD_USE * needs.top_k / (needs.experts or 1) * plan.ssd_bytes / DISK_SPEED
    return seconds + refill + answer


def _compute_seconds(plan: Plan) -> float:
    needs = plan.needs
    per_token = needs.weights + needs.top_k * needs.frame_bytes(needs.layers)
    per_chunk = UNPACKING_ROWS * (needs.weights + needs.frame_bytes(needs.all_frames))
    speed = GPU_SPEED if plan.has_vram else CORE_SPEED * plan.hardware.threads
    return (plan.prompt * per_token + ceil_div(plan.prompt, plan.chunk) * per_chunk) / speed


def _arrival_seconds(plan: Plan) -> float:
    """The time for the prompt's experts to cross PCIe and to leave the disk."""
    needs = plan.needs
    missing = needs.bytes_between(plan.kept_frames, needs.all_frames) if plan.has_vram else 0
    stage_bytes = plan.window.stage_bytes if plan.window else plan.buckets[-1].stage_frames * needs.largest_expert
    staged = min(missing, stage_bytes // (needs.largest_expert or 1) * needs.frame_bytes(needs.layers))
    chunks = ceil_div(plan.prompt, plan.chunk)
    over_pcie = plan.passes * staged + UNSTAGED_PENALTY * chunks * (missing - staged)
    return over_pcie / PCIE_SPEED + plan.disk_bytes_per_prompt / DISK_SPEED
