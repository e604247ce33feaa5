"""Picks values out of a bot's answers."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from evalenv_audit.patterns.jq_program import JqError, compile_jq, first_outputs
from mcp_evalenv.agents.base import AgentError
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.spec.nodes import Site

_MOST_RESULTS = 100_000
_DEEPEST_BLOCK = 10
_SPOKEN_TYPES = (None, "text", "output_text", "markdown", "message", "refusal")
_SPOKEN_FIELDS = ("text", "content", "parts", "refusal", "value")


class Picker:
    """A jq program, which sees the given values as `$name`."""

    def __init__(self, program: str, names: Collection[str], site: Site) -> None:
        self._path = site.path
        self._names = [name for name in names if f"${name}" in program]
        bindings = "".join(f".values.{name} as ${name} | " for name in self._names)
        self._program = f"{bindings}.data | (\n{program}\n)"
        try:
            compile_jq(self._program)
        except JqError as error:
            site.error(f"not valid jq: {error}", "For example: .choices[0].text")

    def all(self, data: Any, values: Mapping[str, Any]) -> list[Any]:
        given = {"data": data, "values": {name: values.get(name) for name in self._names}}
        try:
            return first_outputs(self._program, given, _MOST_RESULTS)
        except JqError as error:
            raise self.misfit(f"failed: {Redactor()(str(error))[:200]}") from None

    def one(self, data: Any, values: Mapping[str, Any]) -> Any:
        """None if it gives nothing."""
        results = self.all(data, values)
        if len(results) > 1:
            raise self.misfit("gave several results, and must give one")
        return results[0] if results else None

    def holds(self, data: Any, values: Mapping[str, Any]) -> bool:
        result = self.one(data, values)
        # To jq, "pending" is true.
        if not isinstance(result, bool | None):
            raise self.misfit("must give true or false")
        return bool(result)

    def text(self, data: Any, values: Mapping[str, Any]) -> str | None:
        content = self.one(data, values)
        try:
            return None if content is None else text_of(content)
        except ValueError:
            raise self.misfit("gave neither text nor content blocks") from None

    def misfit(self, cause: str) -> AgentError:
        return AgentError(f"{self._path} {cause}", retry=False)


def text_of(content: Any, depth: int = 0) -> str:
    """What the user would read: no thinking, tool calls or images. Raises `ValueError` for an unknown shape."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, bool) or depth > _DEEPEST_BLOCK:
        raise ValueError
    if isinstance(content, list):
        return "\n".join(filter(None, (text_of(block, depth + 1) for block in content)))
    if not isinstance(content, dict):
        return json.dumps(content)
    kind = content.get("type")
    if content.get("thought") is True or _is_unspoken(kind):
        return ""
    fields = [content[name] for name in _SPOKEN_FIELDS if name in content]
    if not fields and kind in _SPOKEN_TYPES and not (depth and kind is None):
        raise ValueError
    return next(filter(None, (text_of(field, depth + 1) for field in fields)), "")


def _is_unspoken(kind: Any) -> bool:
    """A block of an unknown type is read, since leaving it out could hide a forbidden word."""
    words = ("thinking", "reasoning", "tool", "function", "image", "audio")
    return isinstance(kind, str) and any(word in kind for word in words)
