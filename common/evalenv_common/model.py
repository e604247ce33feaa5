"""The base of everything that an author writes down."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Written(float):
    """A decimal number that remembers its spelling, so that `1.10` in a text field stays "1.10"."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def as_written(value: Any) -> Any:
    """Turn a number or a boolean back into the text that spelled it; leave the rest alone."""
    if isinstance(value, Written):
        return value.text
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, int | float) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Text = Annotated[str, BeforeValidator(as_written)]
Names = Annotated[list[Text], BeforeValidator(as_list, json_schema_input_type=str | list[str])]


class Model(BaseModel):
    """A pydantic model that refuses unknown keys."""

    # Building on first use keeps commands that need few of the models quick to start.
    model_config = ConfigDict(extra="forbid", defer_build=True, use_attribute_docstrings=False, allow_inf_nan=False)
