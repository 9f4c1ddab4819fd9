"""Outcrop from Python. Everything here is promised to stay; docs/python.md describes it."""

import atexit
import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

from outcrop.api.generation import Chunk
from outcrop.api.runtime import Runtime
from outcrop.chat.conversation import Constraint, Conversation
from outcrop.config import Config


class Engine:
    """A loaded model. Any number of threads may generate from it at once.

    `model` is a GGUF file, a folder, or `owner/repo[:quant]` on Hugging Face. `options` are the command line's, with
    underscores: `Engine("model.gguf", vram_budget_gib=16)`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: object) -> None:
        self._runtime = Runtime(model, Config.load(**options))
        # At exit, not on collection: an answer may outlive the last reference to its engine.
        atexit.register(self.close)

    def generate(self, prompt: str | Sequence[int], **options: object) -> Generator[Chunk, None, None]:
        """Continues a text or a list of token ids. Closing or dropping the iterator cancels the answer."""
        return self._runtime.prepare(self._runtime.encode(prompt), **options).follow()

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        json_schema: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        reasoning_budget: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: object,
    ) -> Generator[Chunk, None, None]:
        """The assistant's next turn, for messages and tools in the shapes of OpenAI's API. Else like `generate`."""
        conversation = Conversation(
            messages=messages,
            tools=tools or (),
            tool_choice=tool_choice,
            constraint=None if json_schema is None else Constraint("json_schema", json_schema),
            reasoning_effort=reasoning_effort,
            reasoning_budget=reasoning_budget,
            variables=chat_template_kwargs or {},
        )
        return self._runtime.prepare_chat(conversation, **options).follow()

    def close(self) -> None:
        """Ends running answers and frees the model's memory."""
        atexit.unregister(self.close)
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
