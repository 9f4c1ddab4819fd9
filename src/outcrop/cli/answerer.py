"""What answers in `run` and `chat`: a local server that has the model already, or else a copy in this process."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from typing import Any, Protocol

from outcrop.api.generation import Chunk
from outcrop.api.runtime import Runtime
from outcrop.api.stream import Stream
from outcrop.chat.conversation import Conversation, Json
from outcrop.cli import flags
from outcrop.cli.loading import load
from outcrop.cli.remote import find_server
from outcrop.cli.terminal import say
from outcrop.config import Config
from outcrop.engine.request import Progress

Prompt = str | Sequence[Json]  # Text is continued, and messages are answered.


class Answerer(Protocol):
    @property
    def has_template(self) -> bool: ...

    def check(self, messages: Sequence[Json]) -> None:
        """Raises if the model cannot answer messages of that shape."""

    def answer(
        self, prompt: Prompt, options: dict[str, Any], on_progress: Callable[[Progress], None]
    ) -> AbstractContextManager[Iterator[Chunk]]:
        """A context that gives the chunks, and cancels the answer when it is left."""


class OwnCopy:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.has_template = runtime.template is not None

    def check(self, messages: Sequence[Json]) -> None:
        self._runtime.render(Conversation(messages=messages))

    def answer(
        self, prompt: Prompt, options: dict[str, Any], on_progress: Callable[[Progress], None]
    ) -> AbstractContextManager[Iterator[Chunk]]:
        runtime = self._runtime
        if isinstance(prompt, str):
            generation = runtime.prepare(runtime.encode(prompt), **options)
        else:
            generation = runtime.prepare_chat(Conversation(messages=prompt), **options)
        return closing(Stream(generation, on_progress))


@contextmanager
def open_answerer(args: Namespace, *, one_answer: bool) -> Iterator[Answerer]:
    config = flags.options(Config, args)
    server = find_server(args.model, config)
    if server:
        say(f"Using the server at {server.url}, which has this model.")
        yield server
        return
    if one_answer:  # A prompt cache would take RAM, and time to pin.
        config = replace(config, prompt_cache=0)
    with load(args.model, config, show_plan=False) as runtime:
        yield OwnCopy(runtime)
