"""Finds out which levels of reasoning effort a template has."""

from outcrop.chat.prompt.abilities import NEEDLE, QUESTION, probe
from outcrop.chat.prompt.template import Template

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
EFFORTS = ("none", *LEVELS)


def _own_levels(template: Template) -> list[str]:
    """A template refuses a level that it lacks, or silently takes it for its default, which may be the highest."""

    def rendered(level: str) -> str:
        return probe(template, [QUESTION], enable_thinking=True, reasoning_effort=level)

    def is_named(level: str) -> bool:
        return f"'{level}'" in template.source or f'"{level}"' in template.source

    default = rendered(NEEDLE)
    prompts = {level: rendered(level) for level in LEVELS}
    own = [level for level, prompt in prompts.items() if prompt and (prompt != default or is_named(level))]
    if own and default and default not in [prompts[level] for level in own]:
        return [*LEVELS[: LEVELS.index(own[0])], *own]  # A default without a name lies below the named levels.
    return own or list(LEVELS)


def nearest_levels(template: Template) -> dict[str, str]:
    """For each level, the next higher that the template has, or else its highest."""
    own = _own_levels(template)
    nearest = {}
    for rank, level in enumerate(LEVELS):
        nearest[level] = next((higher for higher in LEVELS[rank:] if higher in own), own[-1])
    return nearest
