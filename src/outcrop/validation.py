"""What all sets of options share: their environment variables, and errors in the user's words instead of pydantic's."""

import difflib
import os
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args, get_origin

import pydantic
from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, ValidatorFunctionWrapHandler
from pydantic.fields import FieldInfo

from outcrop.errors import OutcropError

MAX_NUMBER = 2**31 - 1  # Kernels count in 32-bit integers.

# Marks a number that also takes the word "auto", which becomes None.
AUTO = BeforeValidator(lambda value: None if isinstance(value, str) and value == "auto" else value)


def number(description: str, *, ge: float, le: float = MAX_NUMBER) -> Any:
    return Field(description=description, ge=ge, le=le)


@dataclass(frozen=True)
class Form:
    """How an option's value is written. Numbers and choices need none, because `form_of` derives theirs."""

    placeholder: str  # This stands for the value in --help.
    expected: str  # This completes the sentence "The option must be...".
    repeatable: bool = False  # The flag may be given several times.
    refuses_empty: bool = False  # An empty variable is an error, where it otherwise counts as unset.
    secret: bool = False  # Errors do not show the value.


def form_of(field: FieldInfo) -> Form:
    for mark in field.metadata:
        if isinstance(mark, Form):
            return mark
    if get_origin(field.annotation) is Literal:
        choices = get_args(field.annotation)
        return Form("|".join(choices), " or ".join(choices))
    form = _number_form(field)
    if AUTO in field.metadata:
        return Form(f"auto|{form.placeholder}", f"auto or {form.expected}")
    return form


def _number_form(field: FieldInfo) -> Form:
    low = next((mark.ge for mark in field.metadata if hasattr(mark, "ge")), None)
    high = next((mark.le for mark in field.metadata if hasattr(mark, "le")), MAX_NUMBER)
    if low is None:
        span = ""
    elif high < MAX_NUMBER:
        span = f" from {low} to {high}"
    else:
        span = f" of at least {low}"
    if field.annotation in (int, int | None):
        return Form("N", f"a whole number{span}")
    return Form("F", f"a number{span}")


class OptionError(OutcropError):
    """A value that an option does not take. `source` is what the user wrote: a keyword, a flag or a variable."""

    def __init__(self, source: str, form: Form, value: object) -> None:
        self.source = source
        self.form = form
        self.value = value
        if form.refuses_empty and _has_blank(value):
            super().__init__(f"{source} is empty. Give {form.expected}, or leave it out altogether.")
        elif form.secret:
            super().__init__(f"{source} must be {form.expected}.")
        else:
            super().__init__(f"{source} must be {form.expected}, not {value!r}.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets the error cross from one process to another."""
        return type(self), (self.source, self.form, self.value)


def _has_blank(value: object) -> bool:
    entries = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(entry, str) and not entry.strip(", \t\r\n") for entry in entries)


def variable_of(name: str) -> str:
    return f"OUTCROP_{name.upper()}"


@pydantic.dataclasses.dataclass(frozen=True, config={"extra": "forbid"})
class Options:
    """A set of options, as a frozen dataclass. Making one, also by `dataclasses.replace`, checks every value."""

    @classmethod
    def declared(cls) -> dict[str, FieldInfo]:
        return cls.__pydantic_fields__  # type: ignore[attr-defined, no-any-return]

    @classmethod
    def load(cls, **given: object) -> Self:
        """What is given wins over the environment, and the environment over the defaults."""
        declared = cls.declared()
        unknown = sorted(given.keys() - declared.keys())
        if unknown:
            guesses = difflib.get_close_matches(unknown[0], declared, n=1, cutoff=0.7)
            remedy = f"Did you mean {guesses[0]}?" if guesses else f"The options are {', '.join(declared)}."
            raise OutcropError(f"There is no option {unknown[0]!r}. {remedy}")
        from_environment = {}
        for name in declared.keys() - given.keys():
            text = os.environ.get(variable_of(name))
            if text or (text == "" and form_of(declared[name]).refuses_empty):
                from_environment[name] = text
        try:
            return cls(**from_environment, **given)
        except OptionError as error:
            if error.source not in from_environment:
                raise
            raise OptionError(variable_of(error.source), error.form, error.value) from None

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _explain(cls, value: object, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        assert info.field_name
        field = cls.declared()[info.field_name]
        if isinstance(value, bool) and field.annotation is not bool:  # pydantic would take True for the number 1.
            raise OptionError(info.field_name, form_of(field), value)
        try:
            return validate(value)
        except (ValidationError, RecursionError):
            raise OptionError(info.field_name, form_of(field), value) from None
