"""Keeps keys out of the form for an agent: those in its file are not shown, and none can be typed in."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.errors import EvalEnvError

KEY_OPTION = "api_key_env"

_KEY_NAME = r"(?:(?<![a-z])key|apikey|token|secret|password|passwd|authorization|(?<=\w-)auth|cookie)"
_KEY_FIELD = re.compile(rf"(?!key$).*{_KEY_NAME}", re.IGNORECASE)
# In each, the group is the key. A value that starts with { or $ names a variable.
_WRITTEN_KEYS = [
    re.compile(rf"""(?:{_KEY_NAME}=|(?<!\S)--[\w-]*{_KEY_NAME} +)["']?([^\s"'&{{$-][^\s"'&]*)""", re.IGNORECASE),
    re.compile(r"""\bBearer +([^\s"'{$][^\s"']{7,})"""),
    re.compile(r"://([^/\s]+)@"),
    re.compile(r"(?<![\w-])((?:sk[-_]|gh[pousr]_|xox[a-z]-|hf_|AIza|AKIA|eyJ)(?=[\w.-]*[\dA-Z])[\w.-]{16,})"),
]
_RANDOM_WORD = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16,}", re.IGNORECASE)
_COMMAND_WORD = re.compile(r"""[^\s="']{8,}""")
_PLAIN_WORD = re.compile(r"--[a-z-]+|[\w./-]+\.(py|js|mjs|ts|sh|json|ya?ml|toml|txt|md)|/.*/python[\d.]*")
_VARIABLE = re.compile(r"[A-Z_][A-Z\d_]*")
_STAND_IN = re.compile(r"\[hidden-(\d{1,6})\]")


class HiddenKeys:
    """Puts `[hidden-1]` and so on for whatever in an agent's settings may be a key, and the values back for those."""

    def __init__(self) -> None:
        self._values: list[str] = []

    def hide(self, settings: Any) -> Any:
        return _each_text(settings, self._hide)

    def reveal(self, settings: Any) -> Any:
        """Raises `EvalEnvError` if a key was typed in."""
        return _each_text(settings, self._reveal)

    def _hide(self, text: str, field: str) -> str:
        values = [*_keys_in(text, field), *_RANDOM_WORD.findall(text)]
        if field in ("setup", "teardown") or text.startswith("command:"):
            # A command line may hold a key in any form.
            words = _COMMAND_WORD.findall(text.removeprefix("command:"))
            values += [word for word in words if not _PLAIN_WORD.fullmatch(word)]
        longest_first = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
        return re.sub(longest_first, self._stand_in, text) if values else text

    def _stand_in(self, found: re.Match[str]) -> str:
        self._values.append(found[0])
        return f"[hidden-{len(self._values)}]"

    def _reveal(self, text: str, field: str) -> str:
        if any(not _STAND_IN.fullmatch(key) for key in _keys_in(text, field)):
            if field in ("env", KEY_OPTION):
                raise EvalEnvError("give the name of a variable, such as OUR_API_KEY, and never its value")
            mend = "Put it in a variable, and give that variable's name. A chat target takes {{env.NAME}}."
            raise EvalEnvError(f"nothing was saved, as `{field}` seems to hold a key\n  {mend}")
        return _STAND_IN.sub(self._value, text)

    def _value(self, found: re.Match[str]) -> str:
        if not 0 < int(found[1]) <= len(self._values):
            raise EvalEnvError(f"{found[0]} stands for nothing in this agent")
        return self._values[int(found[1]) - 1]


def _keys_in(text: str, field: str) -> Iterator[str]:
    if field in ("env", KEY_OPTION):
        if text not in os.environ and (not _VARIABLE.fullmatch(text) or _RANDOM_WORD.fullmatch(text)):
            yield text
    elif _KEY_FIELD.fullmatch(field) and text and "{{" not in text and not text.startswith((".", "$")):
        # What starts with a dot is jq, which picks a token from a bot's answer.
        yield text
    yield from (key for pattern in _WRITTEN_KEYS for key in pattern.findall(text))
    yield from Redactor().values_in(text)


def _each_text(data: Any, change: Callable[[str, str], str], field: str = "") -> Any:
    if isinstance(data, dict):
        return {key: _each_text(value, change, str(key)) for key, value in data.items()}
    if isinstance(data, list):
        return [_each_text(item, change, field) for item in data]
    is_digits = type(data) is int and data > 99_999 and _KEY_FIELD.fullmatch(field)
    return change(str(data), field) if data and (is_digits or isinstance(data, str)) else data
