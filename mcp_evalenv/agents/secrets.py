"""Keeps tokens and keys out of what is stored, even if an agent prints them."""

import json
import os
import re
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, TypeVar, cast
from urllib.parse import quote

from mcp_evalenv.runtime.log import storable

T = TypeVar("T")

_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)|CREDENTIALS?|_(PASS|PWD|PAT|COOKIE))S?(_?\d+)?$", re.IGNORECASE
)
_RANDOM_VALUE = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|[\da-f]{8}(-[\da-f]{4}){3}-", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:]*:([^/\s]+)@")
# A shorter value is a placeholder such as "dummy", and may well be a word of the reply.
_SHORTEST_SECRET = 8
KEY_FIELD = re.compile(
    r"(?:api[-_]?)?key|(?:(?:access|auth|api)[-_]?)?token|(?:client_)?secret|password", re.IGNORECASE
)
_KEY_IN_URL = re.compile(rf"(?<=://)[^/\s]+(?=@)|([?&](?:{KEY_FIELD.pattern})=)(?!\{{)[^&#\s]+", re.IGNORECASE)
_also_secret: set[str] = set()


def keep_secret(variable: str) -> None:
    """From now on this variable's value is redacted, whatever its name."""
    _also_secret.add(variable)


def keep_keys_among(variables: Iterable[str]) -> None:
    """Of those that an agent is given, each that holds something like a key, and is not the path of a file."""
    for name in variables:
        value = os.environ.get(name, "")
        if _RANDOM_VALUE.search(value) and not (value.startswith("/") and os.path.exists(value)):  # noqa: PTH110
            keep_secret(name)


def without_keys(text: str) -> str:
    """For showing settings and their errors. Also hides a key that is written out in a URL."""
    return hide_keys_in_urls(Redactor()(text))


def hide_keys_in_urls(text: str) -> str:
    return _KEY_IN_URL.sub(lambda found: f"{found[1] or ''}[hidden]", text)


class Redactor:
    """Replaces known secrets in text and in JSON values."""

    def __init__(self, *tokens: str) -> None:
        secret = (name for name in os.environ if name in _also_secret or _SECRET_NAME.search(name))
        known = {os.environ[name].strip(): name for name in secret}
        known |= {
            password: name
            for name, value in os.environ.items()
            if "@" in value
            for password in _PASSWORD_IN_URL.findall(value)
            if password not in known
        }
        known |= dict.fromkeys(tokens, "EVALENV_TOKEN")
        # As an error page would quote it from a URL or from JSON.
        for value, name in list(known.items()):
            if len(value) >= _SHORTEST_SECRET:
                known.setdefault(quote(value, safe="", errors="replace"), name)
                known.setdefault(json.dumps(value)[1:-1], name)
        longest_first = sorted(known, key=len, reverse=True)
        self._names = {value: known[value] for value in longest_first if len(value) >= _SHORTEST_SECRET}

    def __call__(self, data: T) -> T:
        """Text or JSON data, with each secret replaced by its variable's name."""
        return cast(T, self._clean(data))

    def names_in(self, text: str) -> list[str]:
        return list(dict.fromkeys(name for value, name in self._names.items() if value in text))

    def values_in(self, text: str) -> list[str]:
        return [value for value in self._names if value in text]

    def without_those_in(self, public: str) -> "Redactor":
        narrower = copy(self)
        narrower._names = {value: name for value, name in self._names.items() if value not in public}
        return narrower

    def replace(self, text: str, stand_in: Callable[[str], str]) -> str:
        for value in self._names:
            text = text.replace(value, stand_in(value))
        return storable(text)

    def _clean(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self._clean(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self._clean(item) for item in data]
        return self.replace(data, lambda value: f"[{self._names[value]}]") if isinstance(data, str) else data
