"""Gives up what the options leave open, where it would crowd the experts or a dense model's layers out of VRAM."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from outcrop.config import Config
from outcrop.memory.plan.arrange import arrange, wanted_chunk
from outcrop.memory.plan.needs import MAX_PREDICTED_ROWS, Hardware, Needs
from outcrop.memory.plan.vram import CODE_BYTES, MAX_BUCKETS, graph_bytes, vram_budget

MIN_FAIR_CHUNK = 128
MIN_GAIN = 1.1  # Nothing is given up unless the expert cache grows by this factor.


class Saving(NamedTuple):
    options: Mapping[str, Any]
    below_share: float
    """It is made only while VRAM holds less than this share of the experts."""


# The first costs a user nothing but some copying. With so few experts in VRAM, each further row of a step costs nearly
# as much as the first, so neither more sequences nor drafts would gain much.
SAVINGS = (
    Saving({"kv_resident": 16384}, 1 / 8),
    Saving({"parallel": 2}, 1 / 16),
    Saving({"parallel": 1, "spec": 0}, 1 / 16),
)

# Each slot has its own sliding windows. These are the numbers of slots to try, each with the share by which the room
# that the windows give up must enlarge the expert cache.
FEWER_WINDOWS = {2: 0.05, 1: 0.1}


def economize(needs: Needs, hardware: Hardware, config: Config) -> Config:
    """Returns the options to load with. Only those that are `auto` may differ."""
    if not hardware.device.has_vram or config.expert_cache is not None:
        return config
    chosen = _with_fewer_windows(needs, hardware, config)
    room = _room(needs if chosen is config else needs.under(chosen), hardware, chosen)
    for saving in SAVINGS:
        if room >= saving.below_share * needs.frame_bytes(needs.all_frames):
            break
        open_options = {name: value for name, value in saving.options.items() if getattr(config, name) is None}
        if config.mtp:  # The user has asked for drafts.
            open_options.pop("spec", None)
        tried = replace(chosen, **open_options)
        larger_room = _room(needs.under(tried), hardware, tried)
        if larger_room > room * (MIN_GAIN if room > 0 else 1):
            chosen = tried
            room = larger_room
    return chosen


def _with_fewer_windows(needs: Needs, hardware: Hardware, config: Config) -> Config:
    """Gives up slots whose sliding windows would displace any dense layer, or many experts."""
    if not needs.sliding_kv or config.parallel is not None:
        return config
    for parallel, min_share in FEWER_WINDOWS.items():
        tried = replace(config, parallel=parallel)
        smaller = needs.under(tried)
        if needs.layers:
            room = _room(needs, hardware, config)
            lacks_experts = room < needs.frame_bytes(needs.all_frames)
            pays = lacks_experts and needs.sliding_kv - smaller.sliding_kv > min_share * room
        else:
            pays = exceeds_vram(needs, hardware, config)
        if not pays:
            break
        config = tried
        needs = smaller
    return config


def exceeds_vram(needs: Needs, hardware: Hardware, config: Config) -> bool:
    """Whether the model is over the budget before any expert, or leaves no room to read prompts at a fair speed."""
    if not hardware.device.has_vram:
        return False
    plan = arrange(needs, hardware, config)
    return plan.vram > plan.vram_budget or plan.chunk < min(wanted_chunk(needs, hardware, config), MIN_FAIR_CHUNK)


def room_for_layers(needs: Needs, hardware: Hardware, config: Config) -> int:
    """About the VRAM that a GPU could give to some of the layers of a model with those needs, and their experts."""
    buffers = max(needs.buffers(MAX_PREDICTED_ROWS), needs.buffers(MIN_FAIR_CHUNK))
    own = hardware.driver + graph_bytes(needs, MAX_BUCKETS) + buffers
    return vram_budget(hardware, config) - own


def _room(needs: Needs, hardware: Hardware, config: Config) -> int:
    """About the VRAM that is left for experts. It is negative if the rest is over the budget."""
    return vram_budget(hardware, config) - hardware.driver - CODE_BYTES - needs.weights - needs.kv - needs.state
