"""A loaded model with its tokenizer and template: what `Engine`, the server and the commands all stand on."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from outcrop.api.generation import Generation
from outcrop.api.idle import IdleUnloader
from outcrop.api.options import AnswerOptions, apply, file_sampling
from outcrop.chat import infill
from outcrop.chat.conversation import Constraint, Conversation
from outcrop.chat.guide import guide
from outcrop.chat.prompter import AnswerFormat, Prompter
from outcrop.chat.realign import realign
from outcrop.chat.template import Prompt, Template, read_template
from outcrop.chat.tokenizer import Tokenizer, Tokens
from outcrop.chat.turns import Turns
from outcrop.config import Config
from outcrop.engine.request import Request
from outcrop.errors import ContextOverflowError, ModelError, OutcropError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.files.head import attach
from outcrop.files.locate import locate

if TYPE_CHECKING:
    from outcrop.chat.grammar import Grammars
    from outcrop.engine.scheduler import Scheduler


class TextIds(list[int]):
    """Ids that stand for a text, so that other ids with the same bytes would do. A caller's own are never changed."""


class InfillIds(list[int]):
    """A prompt whose answer also ends where another file would begin."""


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
        source = read_template(config.chat_template_file) if config.chat_template_file else None
        with ExitStack() as opened:
            self.file = file = ModelFile(locate(os.fspath(model), progress))
            opened.callback(file.close)
            attach(file, config, progress)
            with _naming(file.path):
                self.tokenizer = Tokenizer(file.metadata)
            from outcrop.engine.scheduler import Scheduler  # late, so that a bad file is reported without delay

            scheduler = Scheduler(file, config, progress)
            # After unloading, `auto` would take a full card for none, and leave a busy server on the CPU for good.
            again = replace(config, device="cuda") if scheduler.on_gpu else config
            self.unloader = IdleUnloader(scheduler, partial(Scheduler, file, again))
            opened.callback(self.unloader.close)
            with _naming(file.path):
                self.tokenizer.wait()
            source = source or file.metadata.get("tokenizer.chat_template")
            self.template = Template(source, self.tokenizer) if isinstance(source, str) and source else None
            defaults = config.chat_template_kwargs or {}, config.reasoning_budget
            self.prompter = self.template and Prompter(self.template, self.tokenizer, *defaults)
            self.name, self.sampling = file.path.name, file_sampling(file.metadata)
            self.config, self._turns = config, Turns(self.template, self.tokenizer)
            self._opened: ExitStack | None = opened.pop_all()

    @property
    def scheduler(self) -> "Scheduler":
        return self.unloader.scheduler

    @cached_property
    def _grammars(self) -> "Grammars":
        from outcrop.chat.grammar import Grammars  # so that llguidance loads only when something is enforced

        return Grammars(self.tokenizer)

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

    def _render(self, conversation: Conversation) -> tuple[Prompt, AnswerFormat]:
        if not self.prompter:
            raise RequestError(
                f"{self.name} has no chat template, so it can only continue text. Use an instruct model, or give "
                "--chat-template-file."
            )
        return self.prompter.render(conversation)

    def render(self, conversation: Conversation) -> str:
        """The prompt for the assistant's next turn."""
        return self._render(conversation)[0].text

    def count(self, conversation: Conversation) -> int:
        """The tokens in that prompt."""
        return len(self._render(conversation)[0].encode(self.tokenizer))

    def encode_infill(
        self, prefix: str, suffix: str, middle: str = "", extra: Sequence[tuple[str, str]] = ()
    ) -> list[int]:
        """A prompt that fills a gap, which begins with `middle`. `extra` is other files' names and texts."""
        return InfillIds(infill.encode(self.tokenizer, prefix, suffix, middle, extra))

    def prepare_chat(
        self, conversation: Conversation, n_probs: int = 0, slot: int | None = None, /, **options: Unpack[AnswerOptions]
    ) -> Generation:
        """Like `prepare`, with reasoning and tool calls parsed."""
        return self.prepare_chats(conversation, n_probs, slot, [options])[0]

    def prepare_chats(
        self, conversation: Conversation, n_probs: int, slot: int | None, choices: Sequence[AnswerOptions]
    ) -> list[Generation]:
        """An answer for each set of options. The template is rendered only once."""
        prompt, expected = self._render(conversation)
        text, request = prompt.encode(self.tokenizer), Request((), n_probs=n_probs, slot=slot)
        return [self._prepare(text, request, expected, options) for options in choices]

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
        """A generation that has not started. The engine checks the ranges of its values when it does.

        It may compile a grammar, so an event loop should call it on another thread. The arguments before `options`
        are positional, so that the keywords of the public `Engine` cannot reach them.
        """
        request = Request(prompt, n_probs=n_probs, slot=slot, score_prompt=score_prompt)
        text = np.array(prompt, np.int32) if isinstance(prompt, TextIds) else None
        return self._prepare(text, request, AnswerFormat(constraint=constraint), options)

    def _prepare(
        self, text: Tokens | None, request: Request, expected: AnswerFormat, options: AnswerOptions
    ) -> Generation:
        """`text` is a prompt that may be respelled, and replaces the request's."""
        if not self._opened:
            raise OutcropError("This engine has been closed. Make a new one.")
        ends = self.tokenizer.end_tokens
        if isinstance(request.prompt, InfillIds):
            ends |= infill.endings(self.tokenizer)
        request, stops = apply(options, replace(request, end_tokens=ends), self.sampling)
        if request.cache_prompt and text is not None:
            text = realign(text, self.scheduler.known(), self.tokenizer)
        ids = request.prompt if text is None else text
        if len(ids) >= self.scheduler.context:  # before a grammar is compiled
            raise ContextOverflowError(len(ids), self.scheduler.context)
        root, turns = self._turns.find(ids) if request.cache_prompt else (0, [])
        request = replace(
            request,
            prompt=request.prompt if text is None else text.tolist(),
            root=root,
            turns=turns,
            guide=guide(expected, lambda: self._grammars, self.tokenizer),
        )
        return Generation(request, stops, self.tokenizer, self.unloader.submit, expected)
