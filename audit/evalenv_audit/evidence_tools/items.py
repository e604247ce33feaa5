"""The things that can be read and cited, and how each is named."""

from collections.abc import Mapping
from typing import Any

from evalenv_common.json import dump_json

_LONGEST_MESSAGE = 1500

Data = dict[str, Any]

KINDS = ("call", "change", "check", "message", "event", "output")
"""The items of kind K are the document's list `Ks`. Each has its place there as `n`, from 1."""

NAME_FIELD = {"check": "id", "event": "id", "output": "path"}
_MOST_DIGITS = 18


class NoAnswer(Exception):
    """An evidence tool's error, in words for the judge.

    `kind` is `invalid` for a wrong use, and `fault` where the failure is ours.
    """

    def __init__(self, code: str, message: str, mend: str = "", kind: str = "invalid") -> None:
        cause = message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}…"
        self.code, self.kind, self.message = code, kind, f"{cause}\n{mend[:_LONGEST_MESSAGE]}".strip()

    @property
    def text(self) -> str:
        """In the form of an attempt's errors over MCP."""
        text = dump_json({"error": {"kind": self.kind, "code": self.code, "message": self.message}})
        return text.encode(errors="replace").decode()


def find(document: Mapping[str, Any], kind: object, reference: object) -> Data | None:
    """By its `n`, also as text, or by its name if it has one. A name that is all digits wins over the number."""
    if kind not in KINDS:
        return None
    items: list[Data] = document.get(f"{kind}s", [])
    if isinstance(reference, str) and (field := NAME_FIELD.get(str(kind))):
        for item in items:
            if item[field] == reference:
                return item
    n = whole_number(reference)
    return items[n - 1] if n is not None and 1 <= n <= len(items) else None


def path_of(kind: str, item: Data) -> str:
    return f".{kind}s[{item['n'] - 1}]"


def whole_number(value: object) -> int | None:
    """Models send 3, 3.0 and "3" alike."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) <= _MOST_DIGITS:
        return int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 10**_MOST_DIGITS else None
