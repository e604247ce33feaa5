"""Reads a schema's choices and keys in the spelling that Claude Code shows its model, which is Unicode's form NFKC."""

import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

Schema = dict[str, Any]


class Spellings:
    """Gives `m2` back as `m²`, where the schema has that choice or key, and no other with the same NFKC form."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._is_affected = any(_nfkc(word) != word for words in _word_lists(schema) for word in words)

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


def lookalikes(schema: Schema) -> list[str]:
    """Choices or keys that a model cannot tell apart in the form NFKC, if there are any."""
    for words in _word_lists(schema):
        by_form: dict[str, list[str]] = {}
        for word in dict.fromkeys(words):
            by_form.setdefault(_nfkc(word), []).append(word)
        if alike := next((group for group in by_form.values() if len(group) > 1), None):
            return alike
    return []


def _word_lists(part: Any) -> Iterator[list[str]]:
    if isinstance(part, dict):
        yield list(part)
        yield _choices(part)
    if isinstance(part, dict | list):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _word_lists(inner)


def _choices(schema: Schema) -> list[str]:
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    return [choice for choice in listed if isinstance(choice, str)]


def _item(schema: Schema, at: int) -> Any:
    leading = schema["items"] if isinstance(schema.get("items"), list) else schema.get("prefixItems", ())
    return leading[at] if at < len(leading) else schema.get("items")


def _meant(sent: str, words: Collection[str]) -> str:
    alike = [] if sent in words else [word for word in words if _nfkc(word) == _nfkc(sent)]
    return alike[0] if len(alike) == 1 else sent


def _nfkc(text: str) -> str:
    return unicodedata.normalize("NFKC", text)
