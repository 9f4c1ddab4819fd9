"""A model's chat template, rendered as transformers renders it. A template is a stranger's code, so it is sandboxed."""

import json
import re
import secrets
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from outcrop.chat.answer.stops import unfinished
from outcrop.chat.tokenizer import Tokenizer, Tokens, any_of
from outcrop.errors import OutcropError, RequestError, TemplateError
from outcrop.images import Image
from outcrop.text import read_text

# This is put before each control token that a message quotes, and taken out after rendering. Digits pass unchanged
# through whatever a template does to text (JSON, repr, changes of case), and no message can guess them.
MARK = f"{secrets.randbits(128):039}"
# An image stands in a message's text as this, and then its number.
IMAGE_MARK = f"{secrets.randbits(128):039}"
IMAGE_DIGITS = 4
SHOWN_IMAGE = "<__media__>"  # This is how llama-server shows one in a prompt's text.
_IMAGE = re.compile(rf"{IMAGE_MARK}(\d{{{IMAGE_DIGITS}}})")
BOS_SEARCH = 16  # A template's own BOS is looked for among this many tokens.
TOKEN_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def image_mark(number: int) -> str:
    return f"{IMAGE_MARK}{number:0{IMAGE_DIGITS}}"


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    quoted: frozenset[int]  # At these offsets, a control token's text came from a message, and is only text.
    images: Sequence[Image] = ()  # The text has `image_mark`s with their numbers.

    @property
    def shown(self) -> str:
        return _IMAGE.sub(SHOWN_IMAGE, self.text)

    def split_at_images(self) -> tuple["RenderedPrompt", list[tuple[Image, "RenderedPrompt"]]]:
        """The text before the first image, and then each image with the text that follows it."""
        marks = list(_IMAGE.finditer(self.text))
        quoted = sorted(self.quoted)

        def piece(start: int, end: int) -> RenderedPrompt:
            inside = quoted[bisect_left(quoted, start) : bisect_left(quoted, end)]
            return RenderedPrompt(self.text[start:end], frozenset(place - start for place in inside))

        first_end, *ends = [*(mark.start() for mark in marks), len(self.text)]
        pairs = zip(marks, ends, strict=True)
        return piece(0, first_end), [(self.images[int(mark[1])], piece(mark.end(), end)) for mark, end in pairs]

    def followed_by(self, marked: str) -> "RenderedPrompt":
        parts = marked.split(MARK)
        places = accumulate(map(len, parts[:-1]))
        return RenderedPrompt(self.text + "".join(parts), self.quoted | {len(self.text) + place for place in places})

    def encode(self, tokenizer: Tokenizer, limit: int | None = None) -> Tokens:
        """A model that asks for BOS gets exactly one, whether or not its template writes it."""
        tokens = tokenizer.encode_array(self.text, quoted=self.quoted, limit=limit)
        if not tokenizer.opening:
            return tokens
        bos = tokenizer.opening[0]
        first = 0  # This is the first token that is neither BOS nor white space before a BOS.
        for place, token in enumerate(tokens[:BOS_SEARCH].tolist()):
            if token == bos:
                first = place + 1
            elif tokenizer.piece(token).strip():
                break
        return np.insert(tokens[first:], 0, bos)


class Verbatim(str):
    """Text that stands in for the template's own, so its control tokens count. Its other parts must be `quote`d."""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys. It lists what `map` and its kin yield."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=list, **options)


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**message, "content": [{"type": "text", "text": message.get("content", "")}]}


def _with_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    return {"reasoning_content": "", **message} if message["role"] == "assistant" else message


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _sandbox() -> ImmutableSandboxedEnvironment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _tojson
    return sandbox


def read_template(name: str) -> str:
    try:
        source = read_text(name)
        if not source.strip():
            raise ValueError("it is empty")
        _sandbox().parse(source)
    except (OSError, ValueError, RecursionError, jinja2.TemplateError) as error:
        raise OutcropError(f"--chat-template-file {name} cannot be used ({error}). Give a Jinja template.") from None
    return source


class Template:
    """Owns one compiled template. Only the template's own text yields control tokens. Any thread may call it."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._controls = tokenizer.controls
        self._find_control = any_of(tokenizer.controls)
        self._initials = {control[0] for control in tokenizer.controls}
        self._longest = max(map(len, tokenizer.controls), default=1)
        self._tokens = {
            variable: tokenizer.decode([tokenizer.named[name]])
            for name, variable in TOKEN_VARIABLES.items()
            if name in tokenizer.named
        }

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """It is compiled on first use, so that a model with a broken template can still continue text."""
        helpers = {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
        return _sandbox().from_string(self.source, helpers | self._tokens)

    def _shows_mark(self, *messages: Mapping[str, Any]) -> bool:
        try:
            return MARK in self._compiled.render(messages=list(messages), add_generation_prompt=True)
        except Exception:
            return False

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of models that see take content only as a list of parts, and silently drop plain text."""
        question = {"role": "user", "content": MARK}
        return not self._shows_mark(question) and self._shows_mark(_with_parts(question))

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Some templates refuse an answer that lacks the field for its reasoning, which few clients send back."""
        question = {"role": "user", "content": "?"}
        answer = {"role": "assistant", "content": MARK}
        return not self._shows_mark(question, answer) and self._shows_mark(question, _with_reasoning(answer))

    def quote(self, text: str) -> str:
        """Templates trim and join strings, so the start of a control token at the end of one is marked too."""
        for initial in self._initials:  # Most text has none, and nothing finds that out faster.
            if initial in text:
                break
        else:
            return text
        body = text.rstrip()
        tail = body[-self._longest :]
        if not self._initials.isdisjoint(tail):
            start = len(body) - len(tail) + unfinished(tail, self._controls)
            if start < len(body):
                text = text[:start] + MARK + text[start:]
        return self._find_control.sub(lambda match: MARK + match[0], text)

    def _mark(self, whole: Any) -> Any:
        """A copy with every string quoted."""
        quote = self.quote

        def mark(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [mark(item) for item in value]
            if isinstance(value, (dict, Mapping)):  # The first is much quicker to test for.
                return {mark_key(key): quote(item) if type(item) is str else mark(item) for key, item in value.items()}
            return quote(value) if isinstance(value, str) and type(value) is not Verbatim else value

        mark_key = cache(lambda key: quote(key) if isinstance(key, str) else key)
        return mark(whole)

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> RenderedPrompt:
        """The prompt for the assistant's next turn. `variables` are the template's own, like `enable_thinking`."""
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **(variables or {})}
        if self._needs_reasoning:
            messages = [_with_reasoning(message) for message in messages]
        if self._needs_parts:
            messages = [_with_parts(message) for message in messages]
        try:
            marked = self._compiled.render(self._mark(given | {"messages": messages}))
        except (jinja2.TemplateSyntaxError, SecurityError) as error:
            raise TemplateError(
                f"The model's chat template is broken or unsafe ({error}). Give another with --chat-template-file."
            ) from error
        except Exception as error:  # A template can fail in any way on messages that it did not expect.
            reason = str(error).replace(MARK, "")
            raise RequestError(f"The model's chat template does not accept these messages: {reason}") from error
        return RenderedPrompt("", frozenset()).followed_by(marked)
