"""Outcrop from Python. Everything here is promised to stay; docs/python.md describes it."""

import atexit
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel

from outcrop.api.runtime import Runtime
from outcrop.api.stream import Stream
from outcrop.chat.conversation import Constraint, Conversation
from outcrop.config import Config
from outcrop.errors import RequestError


def _schema_of(kind: type) -> Mapping[str, Any]:
    if not issubclass(kind, BaseModel):
        raise RequestError(f"json_schema must be a schema or a class derived from pydantic.BaseModel, not {kind}.")
    return kind.model_json_schema()


class Engine:
    """A loaded model. Any number of threads may generate from it at once.

    `model` is a GGUF file, a folder, or `owner/repo[:quant]` on Hugging Face. `options` are the command line's, with
    underscores: `Engine("model.gguf", vram_budget_gib=16)`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: object) -> None:
        self._runtime = Runtime(model, Config.load(**options))
        # At exit, not on collection: an answer may outlive the last reference to its engine.
        atexit.register(self.close)

    def generate(self, prompt: str | Sequence[int], **options: object) -> Stream:
        """Continues a text or a list of token ids. Closing or dropping the stream cancels the answer."""
        return Stream(self._runtime.prepare(self._runtime.encode(prompt), **options))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        json_schema: Mapping[str, Any] | type[BaseModel] | None = None,
        reasoning_effort: str | None = None,
        reasoning_budget: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: object,
    ) -> Stream:
        """The assistant's next turn, for messages and tools in the shapes of OpenAI's API. Else like `generate`."""
        schema_class = None
        if isinstance(json_schema, type):
            schema_class = json_schema
            json_schema = _schema_of(schema_class)
        conversation = Conversation(
            messages=messages,
            tools=tools or (),
            tool_choice=tool_choice,
            constraint=None if json_schema is None else Constraint("json_schema", json_schema),
            reasoning_effort=reasoning_effort,
            reasoning_budget=reasoning_budget,
            variables=chat_template_kwargs or {},
        )
        return Stream(self._runtime.prepare_chat(conversation, **options), schema=schema_class)

    def count_tokens(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """The length of the prompt that `generate` makes of a text, or that `chat` makes of messages."""
        if isinstance(prompt, str):
            return len(self._runtime.tokenize(prompt))
        variables = chat_template_kwargs or {}
        conversation = Conversation(
            messages=prompt, tools=tools or (), reasoning_effort=reasoning_effort, variables=variables
        )
        return self._runtime.count(conversation)

    @property
    def context(self) -> int:
        """A prompt and its answer may have this many tokens together."""
        return self._runtime.status().context

    def close(self) -> None:
        """Ends running answers and frees the model's memory."""
        atexit.unregister(self.close)
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
