"""What a sequence asks of the prompt cache."""

from collections.abc import Mapping, Sequence

from outcrop.cache.identity import NO_TOKENS, Namespace, Tokens, position_ids


class Query:
    """A sequence's tokens, and how they may be cached.

    Make one when the sequence starts to wait, and keep it until the sequence runs: it remembers a refusal, so that
    asking again costs nothing. Only `refused_at` changes, and only on the engine's thread.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        prompt_length: int,
        scope: str = "",
        root: int = 0,
        turns: Sequence[int] = (),
        slot: int | None = None,
        use_cache: bool = True,
        adapters: str = "",
        media: Mapping[range, bytes] | None = None,
    ) -> None:
        """The model generated the tokens after `prompt_length`, before the sequence had to give way to another."""
        self.length = len(tokens)
        self.prompt_length = prompt_length
        self.ids: Tokens = position_ids(tokens, media or {}) if use_cache else NO_TOKENS
        self.namespace = Namespace(scope, adapters)
        self.root = root
        self.turns = [position for position in turns if 0 < position < prompt_length]
        self.slot = slot
        self.refused_at: int | None = None
