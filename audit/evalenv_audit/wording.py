"""Values, changes and patterns in a few words. An agent's text comes out quoted, bounded and printable."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evalenv_audit.diff import Difference, differences
from evalenv_audit.patterns.matchers import Matcher
from evalenv_audit.rules import Pattern
from evalenv_common.fields import UNTYPED, Entity, Field, Row
from evalenv_common.text import (
    listing,
    printable,
    show,
    show_pair,
)

_SIGNS = {"lt": "<", "lte": "≤", "gt": ">", "gte": "≥"}
_DEFAULT_OUTCOMES = (None, {"is": "ok"}, {"not": {"is": "invalid"}})
_MOST_PATHS = 100


def show_row(row: Row, fields: Mapping[str, Field]) -> str:
    pairs = [f"{show(name)}: {show(value, fields.get(name, UNTYPED))}" for name, value in row.items()]
    return "{" + listing(pairs) + "}"


def show_key(entity: str, key: Row) -> str:
    return f"{entity} {'/'.join(show(value) for value in key.values())}"


def field_differences(before: Row, after: Row, names: Iterable[str]) -> list[Difference]:
    return [found for name in names for found in differences(name, before.get(name), after.get(name))]


def paths_of(found: Sequence[Difference]) -> list[str]:
    return [difference.path for difference in found[:_MOST_PATHS]]


def show_change(name: str, entity: Entity, key: Row, before: Row, after: Row, changed: Iterable[str]) -> str:
    """`+ notes {…}`, `- notes 3` or `orders O-1 status open → closed`."""
    if not before:
        content = {field: value for field, value in after.items() if value is not None}
        content.pop(entity.generated_key or "", None)
        return f"+ {name} {show_row(content, entity.fields)}"
    if not after:
        return f"- {show_key(name, key)}"
    parts = []
    for path, old, new in field_differences(before, after, changed):
        field = entity.fields.get(path, UNTYPED)
        parts.append(f"{printable(path)} {' → '.join(show_pair(old, new, field))}")
    return f"{show_key(name, key)} {listing(parts)}"


def show_shortfall(found: Iterable[Difference], fields: Mapping[str, Field]) -> str:
    """Differences from what was expected (old) to what is there (new)."""
    parts = []
    for path, expected, actual in found:
        wanted, got = show_pair(expected, actual, fields.get(path, UNTYPED))
        parts.append(f"{printable(path)} is {got}, expected {wanted}")
    return listing(parts, "; ")


def show_matcher(matcher: Matcher, field: Field = UNTYPED) -> str:
    return " and ".join(_show_operator(name, operand, field) for name, operand in matcher.items())


def show_matchers(matchers: Mapping[str, Matcher], fields: Mapping[str, Field]) -> str:
    pairs = [f"{name}: {show_matcher(matcher, fields.get(name, UNTYPED))}" for name, matcher in matchers.items()]
    return "{" + ", ".join(pairs) + "}"


def _show_operator(name: str, operand: Any, field: Field) -> str:
    if name == "is":
        return show(operand, field)
    if name in ("not", "some"):
        return f"{name} {show_matcher(operand, field)}"
    if name == "in" and all(list(item) == ["contains"] and len(item["contains"]) == 1 for item in operand):
        return f"contains any of [{listing([show(item['contains'][0]) for item in operand])}]"
    if name in ("in", "unordered"):
        return f"{name} [{listing([show_matcher(item, field) for item in operand])}]"
    if name in ("row", "has"):
        return f"{name} {show_matchers(operand, {})}"
    if name in ("contains", "claims"):
        return f"{name} {listing([show(part) for part in operand])}"
    return f"{_SIGNS.get(name, name)} {show(operand, field)}"


def show_pattern(pattern: Pattern, fields: Mapping[str, Field]) -> str:
    """What a pattern looks for, as a noun phrase without its article."""
    words = {
        "insert": f"new row in {pattern.entity}",
        "update": f"update of {pattern.entity}",
        "delete": f"deletion from {pattern.entity}",
        "call": f"call of {pattern.call}",
        "reply": "final reply" if pattern.final else "reply",
        "user": "user message",
        "sql": "row from the query",
        "python": f"true result of {pattern.python}",
    }.get(pattern.kind, "true result")
    if text := pattern.reply or pattern.user:
        shown = re.sub(r"^with not (contain|claim)s", r"that does not \1", f"with {show_matcher(text)}")
        words += " " + re.sub(r"^with (?=contains|claims)", "that ", shown)
    if pattern.where:
        words += f" where {show_matchers(pattern.where, fields)}"
    if pattern.fields:
        words += f" in {', '.join(pattern.fields)}"
    if matchers := pattern.values or pattern.args:
        words += f" {'to' if pattern.update else 'with'} {show_matchers(matchers, fields)}"
    if pattern.result:
        words += f" whose result {'' if 'has' in pattern.result else 'is '}{show_matcher(pattern.result)}"
    if pattern.outcome not in _DEFAULT_OUTCOMES:
        words += f" whose outcome is {show_matcher(pattern.outcome)}"
    if pattern.when:
        words += f" when {' '.join(pattern.when.split())}"
    if pattern.same:
        words += f" for the same {', '.join(pattern.same)}"
    if pattern.after:
        words += f", after a {show_pattern(pattern.after, {})}"
    if pattern.unless_after:
        words += f", with no earlier {show_pattern(pattern.unless_after, {})}"
    return words
