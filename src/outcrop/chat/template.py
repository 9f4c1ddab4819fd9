"""A model's chat template, rendered as transformers renders it. A template is a stranger's code, so it is sandboxed."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from outcrop.chat.stream import unfinished
from outcrop.chat.tokenizer import Tokenizer, any_of
from outcrop.errors import ModelError, RequestError

# Put before each control token that a message quotes, and taken out after rendering. Digits pass unchanged through
# whatever a template does to text (JSON, repr, changes of case), and no message can guess them.
MARK = f"{secrets.randbits(128):039}"


@dataclass(frozen=True)
class Prompt:
    text: str
    quoted: frozenset[int]  # offsets at which a control token's text came from a message, and is only text


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._tokenizer = source, tokenizer
        self._find_control = any_of(tokenizer.controls)
        self._longest = max(map(len, tokenizer.controls), default=1)
        names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
        self._tokens = {names[name]: tokenizer.decode([i]) for name, i in tokenizer.named.items() if name in names}

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """Compiled on first use, so that a model with a broken template can still continue text."""
        extensions = [_Generation, loopcontrols]
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = _tojson
        helpers = {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
        return sandbox.from_string(self.source, helpers | self._tokens)

    def _mark(self, value: Any) -> Any:
        if isinstance(value, str):
            # Templates trim and join strings, so the start of a control token at the end of one is marked too.
            tail = (body := value.rstrip())[-self._longest :]
            if (start := unfinished(tail, self._tokenizer.controls)) < len(tail):
                start += len(body) - len(tail)
                value = value[:start] + MARK + value[start:]
            return self._find_control.sub(lambda match: MARK + match[0], value)
        if isinstance(value, Mapping):
            return {self._mark(key): self._mark(item) for key, item in value.items()}
        return [self._mark(item) for item in value] if isinstance(value, list | tuple) else value

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None) -> Prompt:
        """The prompt for the assistant's next turn. `variables` are the template's own, like `enable_thinking`."""
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **(variables or {})}
        try:
            parts = self._compiled.render(self._mark(given | {"messages": messages})).split(MARK)
        except (jinja2.TemplateSyntaxError, SecurityError) as error:
            raise ModelError(f"The model's chat template is broken or unsafe ({error}). Use another file.") from error
        except Exception as error:  # a template can fail in any way on messages that it did not expect
            reason = str(error).replace(MARK, "")
            raise RequestError(f"The model's chat template does not accept these messages: {reason}") from error
        return Prompt("".join(parts), frozenset(accumulate(map(len, parts[:-1]))))

    def encode(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None) -> list[int]:
        prompt = self.render(messages, variables)
        return self._tokenizer.encode(prompt.text, quoted=prompt.quoted)
