"""Whether a value satisfies a matcher.

Matchers arrive compiled: always a mapping of operators, with literals already in their field's shown form.
"""

import operator
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from evalenv_audit.evidence import Undecidable
from evalenv_audit.patterns.bipartite import Matching
from evalenv_common.deadlines import search
from evalenv_common.fields import UNTYPED, Field, Row
from evalenv_common.json import dump_json
from evalenv_common.values import compare, is_number, same_value, to_decimal

Matcher = dict[str, Any]
# Finds the row of an entity by its key, and gives it with that entity's fields.
RowLookup = Callable[[str, Any], tuple[Row | None, Mapping[str, Field]]]

ORDERINGS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}
OPERATORS = ("is", "not", "in", *ORDERINGS, "contains", "regex", "unordered", "row", "number", "has", "some")
CLAIM_KEYS = ("claims", "about", "except")
MESSAGE_OPERATORS = (*OPERATORS, *CLAIM_KEYS)


def matches(matcher: Matcher, value: Any, field: Field = UNTYPED, lookup: RowLookup | None = None) -> bool:
    for name, operand in matcher.items():
        # Most values are a text, an outcome or a count.
        if name == "is":
            holds = operand == value and (type(value) is str or same_value(operand, value))
        elif name in ORDERINGS:
            order = value - operand if type(value) is type(operand) is int else compare(field, value, operand)
            holds = order is not None and ORDERINGS[name](order, 0)
        elif name == "not":
            holds = not matches(operand, value, field, lookup)
        else:
            holds = _holds(name, operand, value, field, lookup)
        if not holds:
            return False
    return True


def mismatches(
    matchers: Mapping[str, Matcher], row: Row, fields: Mapping[str, Field], lookup: RowLookup | None = None
) -> list[str]:
    """The names whose values in the row do not satisfy their matchers."""
    wrong = []
    for name, matcher in matchers.items():
        if not matches(matcher, row.get(name), fields.get(name, UNTYPED), lookup):
            wrong.append(name)
    return wrong


def _holds(name: str, operand: Any, value: Any, field: Field, lookup: RowLookup | None) -> bool:
    match name:
        case "in":
            return any(matches(option, value, field, lookup) for option in operand)
        case "contains":
            return all(_contains(value, part) for part in operand)
        case "regex":
            return any(_search(operand, text) for text in _texts(value))
        case "number":
            if is_number(value):
                return to_decimal(value) == to_decimal(operand)
            # Its word lists take a while to load.
            from evalenv_audit.reading.figures import stated_numbers

            return isinstance(value, str) and to_decimal(operand) in stated_numbers(value)
        case "unordered":
            return isinstance(value, list) and _pair_off(operand, value, field.items or UNTYPED, lookup)
        case "some":
            return isinstance(value, list) and any(
                matches(operand, item, field.items or UNTYPED, lookup) for item in value
            )
        case "has":
            return isinstance(value, dict) and not mismatches(operand, value, field.fields or {}, lookup)
        case "row":
            if value is None or lookup is None or field.references is None:
                return False
            row, fields = lookup(field.references, value)
            return row is not None and not mismatches(operand, row, fields, lookup)
    raise KeyError(name)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else dump_json(value)


def _contains(value: Any, part: Any) -> bool:
    if isinstance(value, list) and not isinstance(part, str):
        return any(same_value(item, part) for item in value)
    wanted = _folded(_as_text(part))
    return any(wanted in _folded(text) for text in _texts(value))


def _folded(text: str) -> str:
    """An accent may be one character or two, and a model's apostrophe and space are often typographic."""
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")


def _texts(value: Any) -> Iterator[str]:
    """A value as text, and then the texts inside it, whose quotes and line breaks JSON would escape."""
    if value is not None:
        yield _as_text(value)
    inside = [value] if isinstance(value, dict | list) else []
    for part in inside:
        if isinstance(part, str):
            yield part
        elif isinstance(part, dict | list):
            inside.extend(part.values() if isinstance(part, dict) else part)


def _search(pattern: str, text: str) -> bool:
    try:
        return search(pattern, text)
    except TimeoutError as error:
        raise Undecidable(f"its {error}") from None


def _pair_off(matchers: list[Matcher], items: list[Any], field: Field, lookup: RowLookup | None) -> bool:
    if len(matchers) != len(items):
        return False
    options = {
        position: [index for index, item in enumerate(items) if matches(matcher, item, field, lookup)]
        for position, matcher in enumerate(matchers)
    }
    matching = Matching(options)
    return all(matching.add(position) for position in options)
