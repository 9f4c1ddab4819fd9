"""The parts that request bodies are declared with."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError

T = TypeVar("T")

Many = Annotated[list[T], Field(fail_fast=True)]  # It stops at the first bad entry, and does not list a million errors.
Int = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Count = Annotated[Int, Field(ge=0)]
TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
IdsAndText = Annotated[list[TokenId | str], Field(fail_fast=True)]
# A server with one model takes anything here.
ModelName = Annotated[str, BeforeValidator(lambda name: name if isinstance(name, str) else "")]


class Body(BaseModel):
    """Unknown fields are ignored, and null means the default."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: object) -> object:
        return {key: value for key, value in body.items() if value is not None} if isinstance(body, dict) else body


def either(wanted: str) -> WrapValidator:
    """Gives a union one message, instead of one for each alternative."""

    def check(value: object, validate: Any) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise PydanticCustomError("union", f"Input should be {wanted}") from None

    return WrapValidator(check)


def or_text(entries: Any, key: str = "text", **others: str) -> BeforeValidator:
    """For a list that may be given as a string. That becomes its one entry, `{key: string, **others}`."""

    def as_list(value: object) -> object:
        return [{**others, key: value}] if isinstance(value, str) else value

    return BeforeValidator(as_list, json_schema_input_type=str | entries)
