"""What a model's file says about it, without loading it."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Self

from outcrop.chat.prompt.prompter import Prompter
from outcrop.chat.prompt.template import Template, read_template
from outcrop.chat.tokenizer import Tokenizer
from outcrop.config import Config
from outcrop.files.gguf import ModelFile
from outcrop.files.locate import towers_beside
from outcrop.files.names import quant_name
from outcrop.library import Pulled

REMEMBERED_MODELS = 256


@dataclass(frozen=True)
class Description:
    architecture: str
    parameters: int
    quant: str
    numbers: dict[str, object]  # These are the architecture's keys whose values are whole numbers.


@dataclass(frozen=True)
class Abilities:
    template: str
    tools: bool
    reasoning: bool
    images: bool

    @classmethod
    def of(cls, template: Template | None, prompter: Prompter | None, images: bool) -> Self:
        if not template or not prompter:
            return cls("", tools=False, reasoning=False, images=False)
        dialect = prompter.dialect
        return cls(template.source, dialect.calls is not None, dialect.reasoning is not None, images)


@lru_cache(REMEMBERED_MODELS)
def describe(model: Pulled) -> Description:
    with ModelFile(model.path) as file:
        by_type = Counter[str]()
        for tensor in file.tensors.values():
            by_type[tensor.quant.name] += math.prod(tensor.shape)
        own = {key: value for key, value in file.metadata.items() if key.startswith(f"{file.architecture}.")}
        return Description(
            architecture=file.architecture,
            parameters=by_type.total(),
            quant=quant_name(model.path.name) or max(by_type, key=by_type.__getitem__, default=""),
            numbers={key: int(value) for key, value in own.items() if isinstance(value, Integral)},
        )


def abilities(model: Pulled, config: Config) -> Abilities:
    """What the model could do if it were loaded with these options."""
    source = read_template(config.chat_template_file) if config.chat_template_file else None
    return _abilities(model, source, config.wants_own_tower and bool(towers_beside(model.path)))


@lru_cache(REMEMBERED_MODELS)
def _abilities(model: Pulled, source: str | None, images: bool) -> Abilities:
    with ModelFile(model.path) as file:
        source = source or file.metadata.get("tokenizer.chat_template")
        if not isinstance(source, str) or not source:
            return Abilities.of(None, None, images)
        tokenizer = Tokenizer(file.metadata)
        tokenizer.wait()
        template = Template(source, tokenizer)
        return Abilities.of(template, Prompter(template, tokenizer, {}, -1), images)
