"""Copies a case template with one row's values in it. What a place in the case means decides how it is filled."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from evalenv_audit.patterns.matchers import OPERATORS
from mcp_evalenv.compiler.placeholders import (
    PLACEHOLDER,
    Filler,
    Unfillable,
    Values,
    fill_jq,
    fill_regex,
    fill_sql,
    fill_text,
)
from mcp_evalenv.spec.nodes import LocatedDict, LocatedList, Site

Kind = Literal["case", "event", "pattern", "matcher", "matchers", "by_name", "result", "sql", "jq", "regex", "data"]

# The judge's prompt has placeholders of its own, files are gathered before any query can run, and a row's text must
# not become shell code.
_NOT_FILLED = ("for_each", "judge", "files", "setup", "teardown")
_IN_BRACES = re.compile(r"\{\{\s*([^{}]+?)\s*\}\}")
_FILLERS: dict[Kind, Filler] = {"sql": fill_sql, "jq": fill_jq, "regex": fill_regex}
_KIND_UNDER: dict[Kind, dict[str, Kind]] = {
    "case": {"goal": "pattern", "allow": "pattern", "forbid": "pattern", "events": "event"},
    "event": {"after": "pattern", "do": "sql"},
    "pattern": {
        **dict.fromkeys(("any", "after", "unless_after"), "pattern"),
        **dict.fromkeys(("where", "values", "args"), "by_name"),
        **dict.fromkeys(("reply", "user", "count", "outcome"), "matcher"),
        **dict.fromkeys(("sql", "when"), "sql"),
        "jq": "jq",
        "result": "result",
    },
    "matcher": {
        **dict.fromkeys(("not", "some"), "matcher"),
        **dict.fromkeys(("in", "unordered"), "matchers"),
        **dict.fromkeys(("has", "row"), "by_name"),
        "regex": "regex",
    },
}


def placeholders_in(template: Site) -> Iterator[tuple[str, Site]]:
    """Whatever stands in double braces, also where it is no plain name and so would not be filled."""
    for key in template.value:
        if key not in _NOT_FILLED:
            yield from _placeholders(template / key)


def filled_case(template: Site, values: Values) -> Site:
    """It keeps the template's lines. What cannot be filled is reported."""
    case = template.without("for_each")
    for key in case.value:
        if key not in _NOT_FILLED:
            case.value[key] = _fill(template / key, _kind_under("case", template.value, key), values)
    return case


def _placeholders(site: Site) -> Iterator[tuple[str, Site]]:
    if isinstance(site.value, str):
        yield from ((found[1], site.at_offset(found.start())) for found in _IN_BRACES.finditer(site.value))
    elif isinstance(site.value, list):
        for index in range(len(site.value)):
            yield from _placeholders(site / index)
    elif isinstance(site.value, dict):
        for key in site.value:
            if PLACEHOLDER.search(key):
                (site / key).error("a placeholder cannot stand in a key", "Write a template for each key.")
            yield from _placeholders(site / key)


def _kind_under(kind: Kind, mapping: dict[str, Any], key: str) -> Kind:
    if kind == "result":
        kind = "matcher" if set(mapping) <= set(OPERATORS) else "by_name"
    return "matcher" if kind == "by_name" else _KIND_UNDER.get(kind, {}).get(key, "data")


def _fill(site: Site, kind: Kind, values: Values) -> Any:
    value = site.value
    if isinstance(value, LocatedDict):
        mapping = LocatedDict()
        mapping.update({key: _fill(site / key, _kind_under(kind, value, key), values) for key in value})
        mapping.places = value.places
        return mapping
    if isinstance(value, LocatedList):
        # Where one matcher stands, a list is a literal.
        inner: Kind = "matcher" if kind == "matchers" else "data" if kind in ("matcher", "result") else kind
        items = LocatedList()
        items.extend(_fill(site / index, inner, values) for index in range(len(value)))
        items.places = value.places
        return items
    if not isinstance(value, str) or "{{" not in value:
        return value
    if kind not in _FILLERS and (whole := PLACEHOLDER.fullmatch(value)):
        return _as_literal(values[whole["name"]].shown, kind)
    try:
        return _FILLERS.get(kind, fill_text)(value, values)
    except Unfillable as error:
        site.error(*error.args)
        return value


def _as_literal(value: Any, kind: Kind) -> Any:
    """In a matcher's place, the keys of an object would be read as operators."""
    if kind == "matchers" and isinstance(value, list):
        return [_as_literal(item, "matcher") for item in value]
    if kind == "by_name" and isinstance(value, dict):
        return {name: _as_literal(part, "matcher") for name, part in value.items()}
    return {"is": value} if kind in ("matcher", "result") and isinstance(value, dict) else value
