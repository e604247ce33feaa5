"""What an author can say about a file of rows."""

import codecs
from typing import Literal

import pydantic

from evalenv_common.model import Model, Text
from evalenv_common.text import show

_DELIMITERS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";"}


class RowFile(Model):
    """A data file of rows, with its options. An option is needed only where the file itself leaves a doubt."""

    file: Text = pydantic.Field(
        description="A CSV, TSV, JSON, JSON Lines, YAML or xlsx file inside the environment's folder."
    )
    encoding: Text | None = pydantic.Field(
        default=None, description="The text encoding, such as windows-1252, gbk or shift_jis. Default: UTF-8."
    )
    delimiter: Text | None = pydantic.Field(
        default=None, description="The character between the cells of a CSV or TSV file, or `tab`."
    )
    sheet: Text | None = pydantic.Field(default=None, description="The name of the xlsx sheet to read.")
    columns: dict[str, Text | None] = pydantic.Field(
        default_factory=dict, description="Maps a column's heading to its field, or to null to skip the column."
    )
    decimal: Literal[".", ","] | None = pydantic.Field(
        default=None, description="The decimal mark. It settles whether 1,234 is above a thousand or below two."
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = pydantic.Field(
        default=None, description="The order of day, month and year in 03/04/2026 and 03/04/26."
    )
    totals: Literal["skip", "keep"] | None = pydantic.Field(
        default=None, description="Whether a row that looks like a total is left out, or read as data."
    )
    mixed_currencies: bool = pydantic.Field(
        default=False, description="Lets one column hold several currencies. Their signs are dropped."
    )

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            if name is None or ("a".encode(name) and codecs.lookup(name).name not in ("idna", "punycode")):
                return name
        except (LookupError, ValueError):
            pass
        raise ValueError(f"unknown encoding {show(name)}\nFor example: utf-8, utf-16, windows-1252, gbk")

    @pydantic.field_validator("delimiter")
    @classmethod
    def _one_character(cls, written: str | None) -> str | None:
        mark = written and _DELIMITERS.get(written, written)
        if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
            raise ValueError(f'{show(written)} cannot be a delimiter\nGive one character, such as ";", or tab.')
        return mark

    @pydantic.field_validator("decimal", mode="before")
    @classmethod
    def _decimal_mark(cls, written: object) -> object:
        mark = {"point": ".", "comma": ","}.get(written, written) if isinstance(written, str) else written
        if mark not in (".", ",", None):
            raise ValueError(f'{show(written)} is no decimal mark\nWrite "." or ",", in quotes.')
        return mark
