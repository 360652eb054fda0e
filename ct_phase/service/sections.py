"""The base class and the validators for the TOML tables of the configuration."""

from collections.abc import Callable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, PlainValidator

from ct_phase.service.peers import Destination


class ConfigSection(BaseModel):
    """An immutable TOML table. Unknown keys are rejected, because a misspelled key could disable access control."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def create_string_validator(parse: Callable[[str], object]) -> PlainValidator:
    """Return a pydantic validator that rejects non-string values, and converts strings with `parse`."""

    def validate_string(value: object) -> object:
        if not isinstance(value, str):
            raise ValueError(f"expected a quoted string; got {type(value).__name__}")
        return parse(value)

    return PlainValidator(validate_string)


def wrap_string_in_list(value: object) -> object:
    """Return `[value]` if `value` is a string, and `value` otherwise."""
    return [value] if isinstance(value, str) else value


DestinationField = Annotated[Destination, create_string_validator(Destination.from_string)]
