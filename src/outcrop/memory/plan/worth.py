"""Judges whether one more GPU is worth using. It speeds up decoding, but a small or slow one holds prompts back."""

from dataclasses import replace

from outcrop.kernels.capabilities import cuda_capabilities
from outcrop.memory.plan.cost import OVERLAP, gpu_flops, price
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.split import LayerSize, Room, token_seconds

ANSWER_TOKENS_PER_PROMPT = 4000  # An agent's turns are mostly cached, so it writes much between two long prompts.


def is_better(plan: ModelPlan, other: ModelPlan) -> bool:
    return (_vram_excess(plan), _seconds(plan)) < (_vram_excess(other), _seconds(other))


def _vram_excess(plan: ModelPlan) -> int:
    return sum(max(each.vram - each.vram_budget, 0) for each in plan.segments)


def _seconds(plan: ModelPlan) -> float:
    """The segments work on a prompt side by side, and on an answer in turn."""
    prompt = [_prompt_seconds(each, plan.window_tokens) for each in plan.segments]
    hidden = OVERLAP * (sum(prompt) - max(prompt))
    return sum(prompt) - hidden + ANSWER_TOKENS_PER_PROMPT * sum(map(_token_seconds, plan.segments))


def _prompt_seconds(plan: Plan, window_tokens: int) -> float:
    if plan.window:  # All segments take the shortest window of any.
        plan = replace(plan, window=replace(plan.window, tokens=window_tokens))
    return price(plan, gpu_flops(plan.hardware.device) / gpu_flops(cuda_capabilities()))


def _token_seconds(plan: Plan) -> float:
    needs = plan.needs
    size = LayerSize(
        weights=needs.weights,
        caches=0,
        experts=needs.frame_bytes(needs.all_frames),
        experts_per_token=needs.top_k * needs.frame_bytes(needs.layers),
    )
    return token_seconds(
        size, Room(needs.weights + needs.frame_bytes(plan.cache_frames), plan.hardware.device.processors)
    )
