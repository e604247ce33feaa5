"""Reads a schema's choices and keys in the spelling that Claude Code shows its model.

That is Unicode's form NFKC, without invisible and private-use characters.
"""

import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from evalenv_common.text import show

Schema = dict[str, Any]


class Spellings:
    """Restores the schema's own spelling of a choice or a key.

    Gives `m2` back as `m²`, where the schema has that choice or key, and no other that is shown alike.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._is_affected = any(
            _as_shown(word) != word for part in _objects(schema) for word in (*part, *_choices(part))
        )

    def restore(self, args: dict[str, Any]) -> Any:
        return self._restore(args, [self._schema]) if self._is_affected else args

    def _restore(self, value: Any, schemas: list[Any]) -> Any:
        parts = self._alternatives(schemas)
        if isinstance(value, str):
            choices = [_choices(part) for part in parts if "enum" in part or "const" in part]
            # Beside free text, as in a choice of "m² or any other unit", what was sent may be meant as it is.
            is_free = any(part.get("type") == "string" and not _choices(part) for part in parts[1:])
            return value if is_free else _meant(value, {word for words in choices for word in words})
        if isinstance(value, list):
            return [self._restore(item, [_item(part, at) for part in parts]) for at, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        known, restored = {key for part in parts for key in part.get("properties", ())}, {}
        for sent, item in value.items():
            key = sent if (meant := _meant(sent, known)) in value or meant in restored else meant
            inner = [part.get("properties", {}).get(key, part.get("additionalProperties")) for part in parts]
            restored[key] = self._restore(item, inner)
        return restored

    def _alternatives(self, schemas: list[Any]) -> list[Schema]:
        """These, and all that they refer to or combine."""
        found: dict[int, Schema] = {}
        waiting = list(schemas)
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += [part for word in ("anyOf", "oneOf", "allOf") for part in schema.get(word, ())]
                waiting += [schema.get("then"), schema.get("else"), self._target(schema.get("$ref", ""))]
        return list(found.values())

    def _target(self, reference: str) -> Any:
        target: Any = self._schema if reference.startswith("#") else None
        for key in reference.split("/")[1:]:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


def lost_in_respelling(schema: Schema) -> str | None:
    """What a model could not know from the respelled schema, if anything."""
    for part in _objects(schema):
        if isinstance(pattern := part.get("pattern"), str) and _as_shown(pattern) != pattern:
            return f"its model would see another pattern than {show(pattern)}"
        for words in (part, _choices(part)):
            by_form: dict[str, str] = {}
            for word in words:
                if (other := by_form.setdefault(_as_shown(word), word)) != word:
                    return f"its model could not tell {show(other)} from {show(word)}"
    return None


def _objects(part: Any) -> Iterator[Schema]:
    if isinstance(part, dict):
        yield part
    if isinstance(part, dict | list):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _objects(inner)


def _choices(schema: Schema) -> list[str]:
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    return [choice for choice in listed if isinstance(choice, str)]


def _item(schema: Schema, at: int) -> Any:
    leading = schema["items"] if isinstance(schema.get("items"), list) else schema.get("prefixItems", ())
    return leading[at] if at < len(leading) else schema.get("items")


def _meant(sent: str, words: Collection[str]) -> str:
    if sent in words or not words:
        return sent
    shown = _as_shown(sent)
    alike = [word for word in words if _as_shown(word) == shown]
    return alike[0] if len(alike) == 1 else sent


def _as_shown(text: str) -> str:
    if text.isascii():
        return text
    return "".join(c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) not in ("Cf", "Co"))
