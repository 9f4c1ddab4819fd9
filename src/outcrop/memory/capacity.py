"""How much an engine holds at once. The options decide it, within what the model was trained for."""

from dataclasses import dataclass
from typing import Self

from outcrop.config import Config
from outcrop.kernels.args import PAGE
from outcrop.kernels.memory import ceil_div
from outcrop.memory.settings import Settings

DEFAULT_POOL_TOKENS = 32768  # The planner lengthens it as far as that costs little.
DEFAULT_SEQUENCES = 4
DEFAULT_KV_RESIDENT = 65536
MAX_CONTEXT = 1 << 30
MAX_MTP_ROWS = 4
CHECKPOINTS_IN_FLIGHT = 2

# The longest drafts under --spec auto. With recurrent state they are shorter, since each token needs a state buffer.
MAX_DRAFT = 28
MAX_RECURRENT_DRAFT = 4


def kv_resident(config: Config) -> int:
    return DEFAULT_KV_RESIDENT if config.kv_resident is None else config.kv_resident


@dataclass(frozen=True)
class Capacity:
    """The state buffers are numbered in one row: those of running sequences, of checkpoints, and then of drafts."""

    pool_tokens: int
    """The size of the KV pool, which all sequences share."""
    trained_tokens: int
    """The longest sequence that the model was trained for."""
    sequences: int
    """How many run at once."""
    mirror_pages: int
    """The pages of sparse attention's KV that a GPU has copies of, or 0 if all of that KV lies on the device."""
    keeps_checkpoints: bool
    asked_draft: int | None
    """The value of --spec, which is None for auto."""
    only_rings: bool = False
    """All recurrent state is the rings of sliding windows. Those are large, and a short step can append to them."""

    @classmethod
    def of(cls, config: Config, settings: Settings) -> Self:
        context_length = settings.count("context_length", most=MAX_CONTEXT)
        if config.max_context is None:
            pool_tokens = min(context_length, DEFAULT_POOL_TOKENS)
        else:
            pool_tokens = config.max_context or context_length
        mirror_pages = 0
        if kv_resident(config) < pool_tokens:
            mirror_pages = max(ceil_div(kv_resident(config), PAGE), 1)
        return cls(
            pool_tokens=pool_tokens,
            trained_tokens=_trained_tokens(settings, context_length),
            sequences=config.parallel or DEFAULT_SEQUENCES,
            mirror_pages=mirror_pages,
            keeps_checkpoints=bool(config.prompt_cache),
            asked_draft=config.spec,
        )

    @property
    def sequence_tokens(self) -> int:
        """The most tokens that one sequence may have, prompt and answer together."""
        return min(self.pool_tokens, self.trained_tokens)

    @property
    def pages(self) -> int:
        """The pool's pages. Each sequence may leave its last one part empty."""
        return ceil_div(self.pool_tokens, PAGE) + self.sequences - 1

    @property
    def running_states(self) -> int:
        """A step reads one buffer of each sequence and writes another. The last may be the `spare_state`."""
        return 2 * self.sequences + (0 if self.only_rings else 1)

    @property
    def spare_state(self) -> int | None:
        """The buffer for a prompt in pieces. Rings need none, since a piece can write the buffer that it reads."""
        return None if self.only_rings else self.running_states - 1

    @property
    def in_place_tokens(self) -> int:
        """A step of at most so many tokens writes the state buffer that it reads, and can still be taken back."""
        return PAGE if self.only_rings else 0

    @property
    def checkpoint_states(self) -> range:
        """Where checkpoints wait on their way to RAM. Rings go straight there, since their room is worth more."""
        count = CHECKPOINTS_IN_FLIGHT if self.keeps_checkpoints and not self.only_rings else 0
        return range(self.running_states, self.running_states + count)

    @property
    def draft_states(self) -> range:
        """Drafts need only these, since they also borrow the buffer that each idle sequence would write."""
        longest = self.max_draft(recurrent=True)
        count = max(longest - (self.sequences - 1), 1) if longest and not self.only_rings else 0
        first = self.checkpoint_states.stop
        return range(first, first + count)

    @property
    def all_states(self) -> int:
        return self.draft_states.stop

    @property
    def mtp_rows(self) -> int:
        """How many sequences the MTP head drafts for at once."""
        return min(self.sequences, MAX_MTP_ROWS)

    def max_draft(self, recurrent: bool) -> int:
        """The most draft tokens in a step."""
        if self.asked_draft is not None:
            return self.asked_draft
        return MAX_RECURRENT_DRAFT if recurrent and not self.only_rings else MAX_DRAFT


def _trained_tokens(settings: Settings, context_length: int) -> int:
    """YaRN stretches the context, and Qwen's instructions for turning it on leave `context_length` as it was."""
    if settings.choice("rope.scaling.type", "linear", "yarn", "none") != "yarn":
        return context_length
    original = settings.count("rope.scaling.original_context_length", most=MAX_CONTEXT)
    if context_length < original:  # It was lowered on purpose, as conversion does for a sliding window.
        return context_length
    return max(context_length, int(original * settings.real("rope.scaling.factor", 1, least=0)))
