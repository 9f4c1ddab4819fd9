"""What a sequence asks of the prompt cache."""

from collections.abc import Sequence

import numpy as np


class Query:
    """A sequence's tokens, and how they may be cached. Make one when it starts to wait, and keep it until it runs."""

    def __init__(
        self,
        tokens: Sequence[int],
        prompt_length: int,
        scope: str = "",
        root: int = 0,
        turns: Sequence[int] = (),
        slot: int | None = None,
        use_cache: bool = True,
    ) -> None:
        self.tokens = np.array(tokens, np.int32)
        self.prompt_length = prompt_length  # The model generated the tokens after these.
        self.scope = scope
        self.root = root
        self.turns = turns
        self.slot = slot
        self.use_cache = use_cache
