"""Errors that a user can act on. Each message names the cause and the remedy, and is shown without a traceback."""


class OutcropError(Exception):
    """The base of every error that Outcrop raises on purpose."""


class ModelError(OutcropError):
    """A model cannot be found, fetched, converted or read."""


class RequestError(OutcropError):
    """One request is invalid. The engine is unharmed."""


class ContextOverflowError(RequestError):
    """A prompt leaves no room for an answer."""

    def __init__(self, prompt_tokens: int, context: int) -> None:
        super().__init__(
            f"request ({prompt_tokens} tokens) exceeds the available context size; maximum context length is "
            f"{context} tokens. Shorten the prompt or raise --max-context."
        )
        self.prompt_tokens, self.context = prompt_tokens, context
