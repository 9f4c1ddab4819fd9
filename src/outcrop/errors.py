"""Errors that a user can act on. Each message names the cause and the remedy, and is shown without a traceback."""


class OutcropError(Exception):
    """The base of every error that Outcrop raises on purpose."""


class ModelError(OutcropError):
    """A model cannot be found, fetched, converted or read."""


class UnrunnableModelError(ModelError):
    """A model's tensors or metadata are not what its architecture needs. `problem` says how, and names no file."""

    def __init__(self, message: str, problem: str) -> None:
        super().__init__(message)
        self.problem = problem


class TemplateError(ModelError):
    """A model's chat template is broken or unsafe. The engine is unharmed."""


class RequestError(OutcropError):
    """One request is invalid. The engine is unharmed."""


class ContextOverflowError(RequestError):
    """A prompt leaves no room for an answer."""

    def __init__(self, prompt_tokens: int, context: int, trained: bool = False) -> None:
        """`trained` says that the context is the longest that the model was trained for."""
        remedy = "Shorten the prompt or raise --max-context."
        if trained:
            remedy = "The model was trained for no more, so shorten the prompt."
        super().__init__(
            f"request ({prompt_tokens} tokens) exceeds the available context size; maximum context length is "
            f"{context} tokens. {remedy}"
        )
        self.prompt_tokens = prompt_tokens
        self.context = context
