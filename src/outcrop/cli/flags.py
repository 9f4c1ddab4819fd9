"""Turns declared options into flags, and parsed flags back into options."""

import argparse
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from outcrop.sampling import SamplingSettings
from outcrop.validation import OptionError, Options, form_of, number

T = TypeVar("T", bound=Options)

# These are llama.cpp's spellings.
SHORT_FLAGS = {"threads": "-t", "max_context": "-c", "parallel": "-np", "max_tokens": "-n"}

SAMPLING = SamplingSettings.model_fields
MAX_TOKENS = FieldInfo.from_annotation(
    Annotated[int, number("longest answer; without it, until the model ends or the context is full", ge=0)]  # type: ignore[arg-type]
)


def add(group: argparse._ArgumentGroup, fields: Mapping[str, FieldInfo], *, show_defaults: bool = True) -> None:
    """A flag that is not given is absent from the parsed arguments, so that its variable can count instead."""
    for name, field in fields.items():
        flag = "--" + name.replace("_", "-")
        spellings = [SHORT_FLAGS[name], flag] if name in SHORT_FLAGS else [flag]
        description = field.description
        if show_defaults and field.default and field.default != "auto":
            description = f"{description} (default: {field.default})"
        if field.annotation is bool:
            group.add_argument(*spellings, action="store_true", default=argparse.SUPPRESS, help=description)
            continue
        form = form_of(field)
        group.add_argument(
            *spellings,
            action="extend" if form.repeatable else "store",
            type=partial(_read, flag, field),
            metavar=form.placeholder,
            default=argparse.SUPPRESS,
            help=description,
        )


def _read(flag: str, field: FieldInfo, text: str) -> Any:
    try:
        return TypeAdapter(field.rebuild_annotation()).validate_python(text)
    except (ValidationError, RecursionError):
        raise OptionError(flag, form_of(field), text) from None


def given(fields: Mapping[str, FieldInfo], args: argparse.Namespace) -> dict[str, Any]:
    """The values of those fields whose flags are on the command line."""
    return {name: value for name, value in vars(args).items() if name in fields}


def options(kind: type[T], args: argparse.Namespace) -> T:
    return kind.load(**given(kind.declared(), args))


def answer_options(args: argparse.Namespace) -> dict[str, Any]:
    """What `run` and `chat` ask of each answer."""
    return {
        **given({**SAMPLING, "max_tokens": MAX_TOKENS}, args),
        "stop": args.stop,
        "logit_bias": dict(args.logit_bias),
    }
