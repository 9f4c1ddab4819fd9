"""Fits a model to a machine: deals its layers to the GPUs, and settles the options that were left open."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from outcrop.config import Config
from outcrop.errors import ModelError, OutcropError
from outcrop.kernels.backend import Backend
from outcrop.memory.capacity import MAX_CONTEXT
from outcrop.memory.layout import Layout
from outcrop.memory.plan.arrange import arrange
from outcrop.memory.plan.context import costs_little, longer_contexts
from outcrop.memory.plan.cost import gpu_flops
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.memory.plan.needs import Hardware
from outcrop.memory.plan.plan import Plan
from outcrop.memory.plan.shares import share_out
from outcrop.memory.plan.split import LayerSize, Room, split_layers
from outcrop.memory.plan.thrift import economize, exceeds_vram, room_for_layers
from outcrop.memory.plan.worth import is_better
from outcrop.runner.recorder import Declared, Recorder

# A GPU's strength is its VRAM times its speed. Only one with less than this share of the strongest's counts as weak.
PEER_STRENGTH = 0.75


class Site(NamedTuple):
    """A device that may hold a segment. It need not exist."""

    backend: Backend
    hardware: Hardware


class FittedSegment(NamedTuple):
    recorder: Recorder
    hardware: Hardware  # It has the segment's shares of what all have in common.


@dataclass(frozen=True)
class Fitted:
    whole: Declared
    segments: list[FittedSegment]

    @property
    def config(self) -> Config:
        return self.whole.config

    @property
    def pool_tokens(self) -> int:
        return self.whole.layout.capacity.pool_tokens

    def rough_plans(self) -> list[Plan]:
        """Each segment's, with neither the prompt cache nor warnings."""
        return [arrange(recorder.needs, hardware, self.config) for recorder, hardware in self.segments]


def fit(declared: Declared, sites: Sequence[Site], samples: int | None = None) -> Fitted:
    """The model as it is to be loaded. A step samples up to `samples` tokens, by default as many as it may need to.

    Unless the options name it, a weak GPU is used only if it makes the model faster without shortening its context.
    """
    config = declared.config
    if config.deterministic:
        sites = _with_repeatable_split(sites, config)
    fitted = _fit_to_all(declared, sites, samples)
    if _all_are_named(config) or len(fitted.segments) == 1:
        return fitted

    places = {hardware.place for _, hardware in fitted.segments}
    used = [site for site in sites if site.hardware.place in places]
    weakest, *_, strongest = sorted(used, key=_strength)
    if _strength(weakest) >= PEER_STRENGTH * _strength(strongest):
        return fitted
    fewer = fit(declared, [site for site in used if site is not weakest], samples)
    if fewer.pool_tokens > fitted.pool_tokens:
        fitted = _fit_to_all(declared.under(replace(config, max_context=fewer.pool_tokens)), used, samples)
    return fitted if is_better(ModelPlan.of(fitted.rough_plans()), ModelPlan.of(fewer.rough_plans())) else fewer


def _all_are_named(config: Config) -> bool:
    return bool(config.cards or config.vram_budgets)


def _strength(site: Site) -> float:
    return site.hardware.vram * gpu_flops(site.hardware.device)


def _with_repeatable_split(sites: Sequence[Site], config: Config) -> Sequence[Site]:
    """Cards of different kinds may round differently, so their layers must not follow the VRAM that is free."""
    fastest = sites[-1].hardware.name
    alike = [site for site in sites if site.hardware.name == fastest]
    if not _all_are_named(config):
        return alike
    if len(alike) < len(sites) and not config.vram_budgets:
        raise OutcropError(
            "With --deterministic, cards of different kinds must get the same layers at every start. "
            "Give each a budget, like --vram-budget-gib 12,16."
        )
    return sites


def _fit_to_all(declared: Declared, sites: Sequence[Site], samples: int | None) -> Fitted:
    """If a dense model does not fit even with thrifty options, its networks become experts, and RAM holds the rest."""
    fitted = _deal(declared, sites, samples)
    config = declared.config
    for recorder, hardware in fitted.segments:
        config = economize(recorder.needs, hardware, config)
    if config != declared.config:
        fitted = _deal(declared.under(config), sites, samples)
    is_dense = not fitted.whole.layout.experts
    if is_dense and any(exceeds_vram(recorder.needs, hardware, config) for recorder, hardware in fitted.segments):
        fitted = _deal(fitted.whole.with_tiered_networks(), sites, samples)
    return fitted if config.max_context is not None else _with_longer_context(fitted, samples)


def _with_longer_context(fitted: Fitted, samples: int | None) -> Fitted:
    """Takes the longest context that costs little on every segment. The layers stay where they are."""
    longest = fitted.whole.layout.settings.count("context_length", most=MAX_CONTEXT)
    if fitted.pool_tokens >= longest:
        return fitted
    bases = fitted.rough_plans()
    dealt = [(Site(recorder.backend, hardware), recorder.layout.own_layers) for recorder, hardware in fitted.segments]
    for longer in longer_contexts(bases[0], fitted.config, longest):
        with suppress(ModelError):  # A model whose sliding window is not applied refuses a longer context.
            # The first test leaves the buffers as they are, and so saves recording the steps for most contexts.
            if all(costs_little(base, base.needs.under(longer), base.hardware, longer) for base in bases):
                candidate = _segmented(fitted.whole.under(longer), dealt, samples)
                pairs = zip(bases, candidate.segments, strict=True)
                if all(costs_little(base, recorder.needs, hardware, longer) for base, (recorder, hardware) in pairs):
                    return candidate
    return fitted


def _deal(whole: Declared, sites: Sequence[Site], samples: int | None) -> Fitted:
    """A GPU that would slow the model down gets no layers, unless the options name it."""
    config = whole.config
    layers = whole.layout.layers
    if len(sites) == 1:
        return _segmented(whole, [(sites[0], range(layers))], samples)
    last_layers = whole.layout.last_layers
    units = [*(range(layer, layer + 1) for layer in range(last_layers.start)), last_layers]
    if _all_are_named(config) and len(units) < len(sites):
        raise OutcropError(f"This model's {layers} layers cannot be dealt to {len(sites)} cards. Name fewer cards.")

    sizes = [_size_of(whole.part(unit).layout) for unit in units]
    needs = Recorder(whole, sites[-1].backend, sites[-1].hardware.threads, whole.step_samples).needs
    gpus = [site.hardware for site in sites]
    if config.deterministic and config.vram_budgets:  # Only the budgets are the same at every start.
        gpus = [replace(gpu, imagined=True, driver=0) for gpu in gpus]
    rooms = [Room(room_for_layers(needs, gpu, config), gpu.device.processors) for gpu in gpus]
    runs = split_layers(sizes, rooms, may_leave_out=not _all_are_named(config))
    dealt = [(site, range(run.start, units[run[-1]].stop)) for site, run in zip(sites, runs, strict=True) if run]
    return _segmented(whole, dealt, samples)


def _size_of(layout: Layout) -> LayerSize:
    return LayerSize(
        weights=layout.weights.size,
        caches=layout.kv.size + layout.kv_mirror.size + layout.state.size,
        experts=sum(layer.count * layer.nbytes for layer in layout.experts),
        experts_per_token=sum(layer.top_k * layer.nbytes for layer in layout.experts),
    )


def _segmented(whole: Declared, dealt: Sequence[tuple[Site, range]], samples: int | None) -> Fitted:
    samples = samples or whole.step_samples
    recorders = [Recorder(whole.part(run), site.backend, site.hardware.threads, samples) for site, run in dealt]
    hardware = share_out([each.needs for each in recorders], [site.hardware for site, _ in dealt], whole.config)
    return Fitted(whole, list(map(FittedSegment, recorders, hardware)))
