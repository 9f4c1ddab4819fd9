"""Shares out what the segments of a model have in common: the RAM, and the experts that an option allows in VRAM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from outcrop.config import Config
from outcrop.memory.plan.arrange import arrange
from outcrop.memory.plan.needs import ENDLESS_RAM, GIB, Hardware, Needs
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.ram import headroom


class _Wishes(NamedTuple):
    """The bytes of RAM that a segment takes if that is no limit, with the most urgent kind first."""

    buffers: int
    lacking_experts: int
    lent_copies: int
    other_copies: int


def share_out(needs: Sequence[Needs], hardware: Sequence[Hardware], config: Config) -> list[Hardware]:
    """Returns each segment's hardware with its shares.

    As with one GPU, RAM goes first to buffers, then to the experts that VRAM lacks, then to copies of the frames that
    are lent, and then to copies of the others. No segment gets any of one kind until all have the kind before it.
    """
    if len(needs) == 1:
        return list(hardware)
    all_frames = sum(each.all_frames for each in needs) or 1
    shared = [replace(gpu, expert_share=own.all_frames / all_frames) for own, gpu in zip(needs, hardware, strict=True)]

    unlimited = replace(config, resident_budget_gib=None, cache_ram=None)
    pairs = zip(needs, shared, strict=True)
    wishes = [_wishes(arrange(own, replace(gpu, ram=ENDLESS_RAM, ram_share=1), unlimited)) for own, gpu in pairs]
    buffers = sum(wish.buffers for wish in wishes)
    free = hardware[0].ram
    room = free - headroom(free, config) - config.cache_ram_bytes
    if config.resident_budget_gib is not None:
        room = min(room, buffers + int(config.resident_budget_gib * GIB))

    granted = _grant(wishes, max(room, buffers))
    for_experts = [total - wish.buffers for total, wish in zip(granted, wishes, strict=True)]
    return [
        replace(gpu, ram_share=total / sum(granted), budget_share=_share(experts, sum(for_experts), gpu.expert_share))
        for gpu, total, experts in zip(shared, granted, for_experts, strict=True)
    ]


def _wishes(plan: Plan) -> _Wishes:
    needs = plan.needs
    lacking = needs.bytes_between(plan.cache_frames, needs.all_frames)
    lent = needs.bytes_between(plan.kept_frames, plan.cache_frames)
    return _Wishes(plan.ram_besides_experts, lacking, lent, plan.ram_experts - lacking - lent)


def _grant(wishes: Sequence[_Wishes], room: float) -> list[float]:
    """Returns each segment's bytes. The first kind of wish that does not fit is granted to all in proportion."""
    granted = [0.0] * len(wishes)
    for of_one_kind in zip(*wishes, strict=True):
        part = min(_share(room, sum(of_one_kind), default=1), 1)
        granted = [total + part * wish for total, wish in zip(granted, of_one_kind, strict=True)]
        room -= part * sum(of_one_kind)
    return granted


def _share(part: float, whole: float, default: float) -> float:
    return part / whole if whole > 0 else default
