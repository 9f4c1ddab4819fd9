"""A loaded model with its tokenizer and template: what `Engine`, the server and the commands all stand on."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from outcrop.api.adapters import AdapterControl
from outcrop.api.description import Abilities
from outcrop.api.generation import Generation
from outcrop.api.images import ImagePlacer
from outcrop.api.options import ServerOptions, answer_options, file_sampling
from outcrop.api.prompt import Prompt, checked_id, checked_parts, only_ids, packed
from outcrop.api.slots import SlotControl
from outcrop.api.status import Activity, Status
from outcrop.api.supervisor import OpenLoop, Supervisor
from outcrop.cache.handle import Handle
from outcrop.cache.identity import media_ids, position_ids
from outcrop.chat import infill
from outcrop.chat.answer.constraint import constrain
from outcrop.chat.answer.format import AnswerFormat
from outcrop.chat.conversation import Constraint, Conversation
from outcrop.chat.prompt.prompter import Prompter
from outcrop.chat.prompt.template import RenderedPrompt, Template, read_template
from outcrop.chat.realign import Realigner
from outcrop.chat.tokenizer import Tokenizer
from outcrop.chat.turns import Turns
from outcrop.config import Config
from outcrop.engine.request import Adaptation, Request
from outcrop.errors import ContextOverflowError, ModelError, OutcropError, RequestError
from outcrop.files.gguf import ModelFile
from outcrop.memory.plan.model_plan import ModelPlan
from outcrop.models.companions import attach_companions
from outcrop.opening import locate, with_converted_head
from outcrop.runner.images import ImageSpan, digests
from outcrop.runner.work import ImageLimits

if TYPE_CHECKING:
    from outcrop.chat.answer.grammar import Grammars
    from outcrop.engine.loop import EngineLoop

IN_PROCESS = ServerOptions()
MAX_COUNTED = 1 << 19  # `tokenize` and `count` encode this many tokens, or the context if that is more.


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


class Runtime:
    """Owns the model's file, its tokenizer and template, and the engine. Any thread may call it, several at once.

    An answer takes two steps: an `encode` method makes a `Prompt`, and `prepare` makes a `Generation` of that. Both can
    take a while, so an event loop should call them on another thread.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        config: Config,
        progress: Callable[[str, int, int], None] | None = None,
        *,
        idle_unload: float | None = None,
        open_loop: OpenLoop | None = None,
    ) -> None:
        """`idle_unload` is in seconds. `open_loop` loads the model, at first and whenever it is loaded again."""
        if not isinstance(model, str | os.PathLike):
            raise ModelError(f"The model must be a path or owner/repo[:quant], not {type(model).__name__}.")
        source = read_template(config.chat_template_file) if config.chat_template_file else None
        with ExitStack() as opened:
            self.file = file = ModelFile(locate(os.fspath(model), progress, config.wants_own_tower))
            opened.callback(file.close)
            attach_companions(file, with_converted_head(config, progress), progress)
            with _naming(file.path):
                self.tokenizer = Tokenizer(file.metadata)
            self.supervisor = Supervisor(file, config, progress, idle_unload, open_loop)
            opened.callback(self.supervisor.close)
            with _naming(file.path):
                self.tokenizer.wait()
            source = source or file.metadata.get("tokenizer.chat_template")
            self.template = Template(source, self.tokenizer) if isinstance(source, str) and source else None
            defaults = config.chat_template_kwargs or {}, config.reasoning_budget
            self.prompter = Prompter(self.template, self.tokenizer, *defaults) if self.template else None
            self.name = file.path.name
            self.config = config
            self.sampling = file_sampling(file.metadata)  # These are the defaults for every answer.
            self.slots = SlotControl(self.supervisor)
            self.adapters = AdapterControl(file, config)
            tower = self.loop.tower
            self._images = ImagePlacer(tower, self.tokenizer, self._image_limits.placeholder) if tower else None
            self._turns = Turns(self.template, self.tokenizer)
            self._realigner = Realigner(self.tokenizer, self._turns)
            self._opened: ExitStack | None = opened.pop_all()

    @property
    def loop(self) -> "EngineLoop":
        """The current one. While the model is unloaded it is closed."""
        return self.supervisor.loop

    @property
    def plan(self) -> ModelPlan:
        return self.loop.plan

    @property
    def sees_images(self) -> bool:
        return self._images is not None

    @property
    def _image_limits(self) -> ImageLimits:
        limits = self.loop.image_limits
        assert limits
        return limits

    @cached_property
    def _grammars(self) -> "Grammars":
        from outcrop.chat.answer.grammar import Grammars  # so that llguidance loads only when something is enforced

        return Grammars(self.tokenizer)

    def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            opened.close()

    def status(self) -> Status:
        loop = self.loop
        return Status(
            loaded=not self.supervisor.unloaded,
            failure=self.supervisor.failure,
            summary=loop.summary,
            context=loop.context,
            slots=loop.slot_count,
            vocab_size=loop.vocab_size,
        )

    def abilities(self) -> Abilities:
        return Abilities.of(self.template, self.prompter, self.sees_images)

    def activity(self, scope: str = "") -> Activity:
        """It may wait a moment for the engine to read its expert tables.

        Which experts are hot follows from everybody's prompts, so only the empty scope is shown them.
        """
        monitor = self.loop.monitor
        experts = None if scope or self.supervisor.unloaded else monitor.experts()
        samples = monitor.samples(scope)
        return Activity(plan=monitor.plan, experts=experts, samples=samples, requests=monitor.requests(scope))

    def _render(self, conversation: Conversation) -> tuple[RenderedPrompt, AnswerFormat]:
        if not self.prompter:
            raise RequestError(
                f"{self.name} has no chat template, so it can only continue text. Use an instruct model, or give "
                "--chat-template-file."
            )
        return self.prompter.render(conversation, self.sees_images)

    def _encode_rendered(self, rendered: RenderedPrompt, limit: int) -> tuple[Sequence[int], list[ImageSpan]]:
        if self._images and rendered.images:
            return self._images.encode(rendered, limit, self._image_limits.tokens)
        return packed(rendered.encode(self.tokenizer, limit)), []

    def render(self, conversation: Conversation) -> str:
        """The text of the prompt for the assistant's next turn."""
        rendered, _ = self._render(conversation)
        return rendered.shown

    def count(self, conversation: Conversation) -> int:
        """The number of tokens in that prompt. Far beyond the context it is an estimate."""
        rendered, _ = self._render(conversation)
        try:
            tokens, _ = self._encode_rendered(rendered, max(self.status().context, MAX_COUNTED))
        except ContextOverflowError as error:
            return error.prompt_tokens
        return len(tokens)

    def tokenize(
        self, content: str | Sequence[int | str], *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """Text, token ids or a mixture. Only content that starts with text gets the model's BOS token."""
        status = self.status()
        parts = checked_parts(content, status.vocab_size)
        limit = max(status.context, MAX_COUNTED)
        with suppress(ContextOverflowError):
            tokens = self.tokenizer.encode(parts, add_special=add_special, parse_special=parse_special, limit=limit)
            if len(tokens) <= limit:
                return tokens
        raise RequestError(f"The text has more than {limit:,} tokens. Send it in parts.")

    def detokenize(self, tokens: Sequence[int]) -> str:
        vocab_size = self.status().vocab_size
        return self.tokenizer.decode(checked_id(token, vocab_size) for token in tokens)

    @contextmanager
    def _within_context(self) -> Iterator[int]:
        """Gives the limit for a prompt. The tokenizer cannot know which remedy an overflow has, so this adds it."""
        try:
            yield self.loop.context
        except ContextOverflowError as error:
            raise self.loop.overflow(error.prompt_tokens) from None

    def encode(self, content: str | Sequence[int | str], constraint: Constraint | None = None) -> Prompt:
        """A prompt to be continued, from what `tokenize` takes."""
        status = self.status()
        answer_format = AnswerFormat(constraint=constraint)
        ids = only_ids(content, status.vocab_size)
        if ids:
            return Prompt(ids, answer_format=answer_format)
        parts = checked_parts(content, status.vocab_size)
        with self._within_context() as limit:
            tokens = self.tokenizer.encode(parts, add_special=True, limit=limit)
        return Prompt(tokens, from_text=all(isinstance(part, str) for part in parts), answer_format=answer_format)

    def encode_infill(self, gap: infill.Gap, constraint: Constraint | None = None) -> Prompt:
        """A prompt whose answer fills a gap in a file, and ends where another file would begin."""
        with self._within_context() as limit:
            tokens = infill.encode(self.tokenizer, gap, limit)
        return Prompt(
            tokens,
            answer_format=AnswerFormat(constraint=constraint),
            extra_end_tokens=infill.endings(self.tokenizer),
        )

    def encode_chat(self, conversation: Conversation) -> Prompt:
        """A prompt for the assistant's next turn, whose reasoning and tool calls will be parsed."""
        rendered, answer_format = self._render(conversation)
        with self._within_context() as limit:
            tokens, images = self._encode_rendered(rendered, limit)
        return Prompt(tokens, from_text=True, answer_format=answer_format, images=images)

    def handle(self, conversation: Conversation) -> str:
        """What `slots.erase_conversations` takes to erase every turn of this conversation from the prompt cache."""
        prompt = self.encode_chat(conversation)
        root, turns = self._turns.find(prompt.tokens)
        return str(Handle.of(position_ids(prompt.tokens, digests(prompt.images)), root, turns))

    def prepare_chat(self, conversation: Conversation, /, **options: object) -> Generation:
        return self.prepare(self.encode_chat(conversation), **options)

    def prepare(self, prompt: Prompt, server: ServerOptions = IN_PROCESS, /, **options: object) -> Generation:
        """A generation that has not started. `options` are the fields of `AnswerOptions`."""
        if not self._opened:
            raise OutcropError("This engine has been closed. Make a new one.")
        chosen = answer_options(self.sampling, options)
        if chosen.ignore_eos and prompt.enforced_by:
            raise RequestError(
                f"ignore_eos bans the end token, without which {prompt.enforced_by} cannot end. Remove one."
            )
        cache_prompt = chosen.cache_prompt and not server.score_prompt
        adaptation = self.adapters.adaptation(chosen.lora)
        # Under --deterministic, a text must have the same tokens whatever is cached.
        if cache_prompt and prompt.from_text and not self.config.deterministic:
            prompt = self._realigned(prompt, server.scope, adaptation)
        tokens = prompt.tokens
        context = self.status().context
        if len(tokens) >= context:  # The engine checks this too, but only after a grammar has been compiled.
            raise self.loop.overflow(len(tokens))
        if self._images:
            self._images.decode_new(prompt.images, server.scope, partial(self._is_stored, server.scope))
        root, turns = self._turns.find(tokens) if cache_prompt else (0, [])
        end_tokens = self.tokenizer.end_tokens | prompt.extra_end_tokens
        request = Request(
            prompt=tokens,
            max_tokens=chosen.max_tokens,
            sampling=chosen.sampling(end_tokens, self.tokenizer.suppressed),
            end_tokens=end_tokens,
            n_probs=server.n_probs,
            cache_prompt=cache_prompt,
            slot=server.slot,
            scope=server.scope,
            root=root,
            turns=turns,
            guide=constrain(prompt.answer_format, lambda: self._grammars, self.tokenizer),
            score_prompt=server.score_prompt,
            images=prompt.images,
            adaptation=adaptation,
        )
        return Generation(request, chosen.stop, self.tokenizer, self.supervisor.submit, prompt.answer_format)

    def _realigned(self, prompt: Prompt, scope: str, adaptation: Adaptation) -> Prompt:
        """The model's earlier answers get the tokens that it wrote them with."""
        nearest = partial(self.loop.nearest, scope=scope, adapters=adaptation.identity)
        realign = partial(self._realigner.realign, nearest=nearest)
        if not self._images or not prompt.images:
            return replace(prompt, tokens=packed(realign(np.array(prompt.tokens, np.int32))))
        tokens, images = self._images.respell(prompt.tokens, prompt.images, realign)
        return replace(prompt, tokens=tokens, images=images)

    def _is_stored(self, scope: str, span: ImageSpan) -> bool:
        store = self.loop.cache.embeddings
        return store is not None and store.has(media_ids(span.digest, span.tokens), scope)
