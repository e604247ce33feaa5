"""Keeps tokens and keys out of what is stored, even if an agent prints them."""

import os
import re
from typing import Any, TypeVar, cast

from mcp_evalenv.runtime.log import storable

T = TypeVar("T")

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)$", re.IGNORECASE)
# A shorter value is a placeholder such as "dummy", and may well be a word of the reply.
_SHORTEST_SECRET = 8


class Redactor:
    def __init__(self, *tokens: str) -> None:
        known = {value: name for name, value in os.environ.items() if _SECRET_NAME.search(name)}
        known |= dict.fromkeys(tokens, "EVALENV_TOKEN")
        longest_first = sorted(known, key=len, reverse=True)
        self._names = {value: known[value] for value in longest_first if len(value) >= _SHORTEST_SECRET}

    def __call__(self, data: T) -> T:
        """Text or JSON data, with each secret replaced by its variable's name."""
        return cast(T, self._clean(data))

    def _clean(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self._clean(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self._clean(item) for item in data]
        if not isinstance(data, str):
            return data
        for value, name in self._names.items():
            data = data.replace(value, f"[{name}]")
        return storable(data)
