"""A loaded model with its tokenizer and template: what `Engine`, the server and the commands all stand on."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Real
from operator import index
from pathlib import Path
from typing import Any, TypedDict, Unpack

from outcrop.api.generation import Generation
from outcrop.chat.conversation import Constraint, Conversation
from outcrop.chat.realign import realign
from outcrop.chat.template import Template
from outcrop.chat.tokenizer import Tokenizer
from outcrop.chat.turns import Turns
from outcrop.config import Config
from outcrop.engine.request import Request, Sampling
from outcrop.errors import ModelError, OutcropError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.files.locate import locate

MAX_STOPS, MAX_STOP_LENGTH = 256, 1024  # every token is compared with them, while the engine waits for the GIL

# Our name for each `general.sampling.*` key, its type, and the least value that has a meaning.
FILE_SAMPLING = {
    "temp": ("temperature", float, 0),
    "top_k": ("top_k", int, 0),
    "top_p": ("top_p", float, 0),
    "min_p": ("min_p", float, 0),
    "penalty_repeat": ("repeat_penalty", float, 0),
    "penalty_last_n": ("repeat_last_n", int, -1),
}


class AnswerOptions(TypedDict, total=False):
    """What a request can choose. None, like leaving an option out, takes the model file's value or the default."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    cache_prompt: bool | None


class TextIds(list[int]):
    """Ids that stand for a text, so that other ids with the same bytes would do. A caller's own are never changed."""


def _file_sampling(metadata: Mapping[str, Any]) -> Sampling:
    found = {}
    for key, (name, kind, least) in FILE_SAMPLING.items():
        if isinstance(value := metadata.get(f"general.sampling.{key}"), Real) and math.isfinite(value):
            found[name] = kind(max(round(float(value), 6), least))  # files hold 0.95 as 0.949999988
    return Sampling(**found)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


class Runtime:
    def __init__(
        self, model: str | os.PathLike[str], config: Config, progress: Callable[[str, int, int], None] | None = None
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"The model must be a path or owner/repo[:quant], not {type(model).__name__}.")
        with ExitStack() as opened:
            file = ModelFile(locate(os.fspath(model), progress))
            opened.callback(file.close)
            with _naming(file.path):
                self.tokenizer = Tokenizer(file.metadata)
            from outcrop.engine.scheduler import Scheduler  # late, so that a bad file is reported without delay

            self.scheduler = Scheduler(file, config, progress)
            opened.callback(self.scheduler.close)
            with _naming(file.path):
                self.tokenizer.wait()
            source = file.metadata.get("tokenizer.chat_template")
            self.template = Template(source, self.tokenizer) if isinstance(source, str) and source else None
            self.name, self.sampling = file.path.name, _file_sampling(file.metadata)
            self.config, self._turns = config, Turns(self.template, self.tokenizer)
            self._opened: ExitStack | None = opened.pop_all()

    def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            opened.close()

    def encode(
        self, prompt: str | Sequence[int | str], *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """Text, token ids or a mixture. Only a prompt that starts with text gets the model's BOS token."""
        if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
            raise RequestError(f"A prompt is text or a list of token ids, not {type(prompt).__name__}.")
        parts = [prompt] if isinstance(prompt, str) else list(prompt)
        ids = TextIds() if all(isinstance(part, str) for part in parts) else list[int]()
        for place, part in enumerate(parts):
            if isinstance(part, str):
                ids += self.tokenizer.encode(part, add_special=add_special and place == 0, parse_special=parse_special)
            elif hasattr(part, "__index__") and not getattr(part, "ndim", 0):
                ids.append(index(part))
            else:
                raise RequestError(f"A prompt is text or token ids, not {type(part).__name__}. Messages go to chat().")
        return ids

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        if not self.template:
            raise RequestError(
                f"{self.name} has no chat template, so it can only continue text. Use an instruct model."
            )
        messages = list(messages) if isinstance(messages, Iterable) else []  # checking would use up an iterator
        if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise RequestError('Messages must be a list like [{"role": "user", "content": "Hello"}].')
        if not isinstance(variables, Mapping | None):
            raise RequestError('chat_template_kwargs must be a mapping like {"enable_thinking": False}.')
        return TextIds(self.template.encode(messages, variables))

    def render(self, conversation: Conversation) -> str:
        """The prompt for the assistant's next turn."""
        assert self.template
        return self.template.render(conversation.messages, conversation.variables).text

    def count(self, conversation: Conversation) -> int:
        """The tokens in that prompt."""
        return len(self.encode_chat(conversation.messages, conversation.variables))

    def encode_infill(
        self, prefix: str, suffix: str, middle: str = "", extra: Sequence[tuple[str, str]] = ()
    ) -> list[int]:
        """A prompt to `prepare` that fills a gap, which begins with `middle`. `extra` is other files' names and texts."""
        raise RequestError(f"{self.name} has no fill-in-the-middle tokens. Use a model that was trained for it.")

    def prepare_chat(
        self, conversation: Conversation, n_probs: int = 0, slot: int | None = None, /, **options: Unpack[AnswerOptions]
    ) -> Generation:
        """Like `prepare`, with reasoning and tool calls parsed. It may compile a grammar, so call it on a worker thread.

        For several answers, call it for each: the repeats are cheap.
        """
        return self.prepare(self.encode_chat(conversation.messages, conversation.variables), n_probs, slot, **options)

    def prepare(
        self,
        prompt: Sequence[int],
        n_probs: int = 0,
        slot: int | None = None,
        constraint: Constraint | None = None,
        score_prompt: bool = False,
        /,
        **options: Unpack[AnswerOptions],
    ) -> Generation:
        """A generation that has not started. The engine checks the ranges of its values when it does."""
        if not self._opened:
            raise OutcropError("This engine has been closed. Make a new one.")
        known = AnswerOptions.__annotations__
        if unknown := sorted(options.keys() - known.keys()):
            raise RequestError(f"There is no option {unknown[0]!r}. The options are {', '.join(known)}.")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        limit, stop, ends = given.pop("max_tokens", None), given.pop("stop", ()), self.tokenizer.end_tokens
        stops = [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else list(stop)
        if limit is not None and (not hasattr(limit, "__index__") or limit < 0):
            raise RequestError(f"max_tokens must be a whole number of at least 0, or left out, not {limit!r}.")
        if len(stops) > MAX_STOPS or not all(isinstance(s, str) and len(s) <= MAX_STOP_LENGTH for s in stops):
            raise RequestError(f"stop takes at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters.")
        if given.pop("ignore_eos", False) and isinstance(given.get("logit_bias", {}), Mapping):
            given["logit_bias"] = {**given.get("logit_bias", {}), **dict.fromkeys(ends, -math.inf)}
        if (cached := given.pop("cache_prompt", True)) not in (True, False):
            raise RequestError(f"cache_prompt must be True or False, not {cached!r}.")
        if cached and isinstance(prompt, TextIds):
            prompt = realign(prompt, self.scheduler.known(), self.tokenizer)
        root, turns = self._turns.find(prompt) if cached else (0, [])
        request = Request(prompt, limit, replace(self.sampling, **given), ends, n_probs, cached, slot, root, turns)
        return Generation(replace(request, score_prompt=score_prompt), stops, self.tokenizer, self.scheduler.submit)
