"""Brings a matcher into its canonical form: a mapping of operators, with literals read by the field's type."""

from collections.abc import Mapping
from typing import Any

from evalenv_audit.patterns.matchers import CLAIM_KEYS, MESSAGE_OPERATORS, OPERATORS, ORDERINGS, Matcher
from evalenv_common.fields import UNTYPED, Entity, Field
from evalenv_common.model import as_list, as_written
from evalenv_common.text import show, suggestion
from evalenv_common.values import JSON_TYPES, is_number, same_value
from mcp_evalenv.compiler.entities import check_regex, report
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.validation import describe
from mcp_evalenv.spec.values import NUMERIC, BadValue, check_constraints, plain, read_typed

TEXT = Field()
_NUMBER = Field(type="number")
_STRUCTURED = (*JSON_TYPES, "any")
# Misspelt in a `result`, these would read as a field that it never has. Keyed by their letters, sorted.
_MISSPELT = {"".join(sorted(name)): name for name in ("contains", "regex", "unordered")}
_MISSPELT |= {"".join(sorted("contain")): "contains", "".join(sorted("regexp")): "regex"}


class MatcherCompiler:
    """Checks matchers and gives their canonical form. Each method reads its node's value."""

    def __init__(self, entities: Mapping[str, Entity]) -> None:
        self._entities = entities

    def by_name(self, node: SpecNode, fields: Mapping[str, Field] | None, noun: str = "field") -> dict[str, Matcher]:
        """Matchers for the fields of a row. With no fields given, any name goes."""
        if not isinstance(node.value, dict):
            if node.value is not None:
                node.error(f"expected a mapping of {noun}s to matchers, found {describe(node.value)}")
            return {}
        matchers = {}
        for name in node.value:
            if fields is None or name in fields:
                matchers[name] = self.matcher(node / name, UNTYPED if fields is None else fields[name])
            else:
                (node / name).unknown(noun, name, fields, f"{noun.title()}s")
        return matchers

    def matcher(self, node: SpecNode, field: Field) -> Matcher:
        if not isinstance(node.value, dict):
            return {"is": self._literal(node, field)}
        if not node.value:
            node.error("an empty mapping would match anything", "For an empty object, write {is: {}}.")
        return {name: self._operand(name, node / name, field) for name in node.value}

    def message(self, node: SpecNode) -> Matcher:
        """For `reply` and `user`, where plain text means `contains`, also under `not` and `in`."""
        if is_number(node.value):
            return {"number": plain(node.value)}
        if not isinstance(node.value, dict):
            return {"contains": self._parts(node, TEXT)}
        if not node.value:
            return self.matcher(node, TEXT)
        for name in CLAIM_KEYS:
            if name in node.value and "claims" not in node.value:
                (node / name).error(f"{name} narrows `claims`, and there is none beside it")
        return {name: self._message_operand(name, node / name) for name in node.value}

    def _message_operand(self, name: str, node: SpecNode) -> Any:
        if name in CLAIM_KEYS:
            return self._parts(node, TEXT)
        if name == "not":
            return self.message(node)
        if name == "in" and isinstance(node.value, list) and node.value:
            return list(map(self.message, node.children()))
        if name not in OPERATORS:
            node.unknown("operator", name, MESSAGE_OPERATORS, "Operators")
            return None
        return self._operand(name, node, TEXT)

    def result(self, node: SpecNode) -> Matcher:
        """A call's result has no declared type. A mapping of other keys than operators names its fields."""
        if not isinstance(node.value, dict) or not node.value:
            return self.matcher(node, UNTYPED)
        if not set(node.value) <= set(OPERATORS):
            for name in node.value:
                if name not in OPERATORS and (meant := _MISSPELT.get("".join(sorted(str(name))))):
                    mend = f"Did you mean {meant}? For a field of this name, write {{has: {{{name}: …}}}}."
                    (node / name).error(f"unknown operator {show(name)}", mend)
            return {"has": self.by_name(node, None)}
        if list(node.value) == ["number"]:
            return {"in": [self.matcher(node, UNTYPED), {"has": self.by_name(node, None)}]}
        return self.matcher(node, UNTYPED)

    def _operand(self, name: str, node: SpecNode, field: Field) -> Any:
        match name:
            case "is":
                return self._literal(node, field)
            case "not" if node.value is None and not node.place.empty:
                if not field.optional and field.type not in _STRUCTURED:
                    node.warn("this is never null, so the matcher always holds", "Give a value, or leave it out.")
                return {"is": None}
            case "not":
                return self.matcher(node, field)
            case "in":
                return self._each(node, field, at_least=1)
            case "contains":
                return self._parts(node, field)
            case "claims":
                cause = "claims reads a message, so it goes only in `reply` and `user`"
                node.error(cause, "For a value, use contains.")
                return None
            case "number":
                return self._literal(node, _NUMBER, nullable=False)
            case "regex":
                pattern = self._literal(node, TEXT, nullable=False)
                return pattern if pattern is not None and check_regex(pattern, node) else ""
            case "row":
                if field.references is None:
                    node.error("row needs a field that `references` an entity")
                    return {}
                return self.by_name(node, self._entities[field.references].fields)
            case "unordered" | "some" | "has":
                return self._inside(name, node, field)
        if name in ORDERINGS:
            return self._bound(node, field)
        mend = suggestion(name, OPERATORS, "Operators") + ". A literal object needs `is`, and a part of one `has`."
        node.error(f"unknown operator {show(name)}", mend)
        return None

    def _inside(self, name: str, node: SpecNode, field: Field) -> Any:
        if field.type not in _STRUCTURED:
            node.error(f"{name} is for JSON values, and this field is {field.type}")
            return None
        if name == "has":
            return self.by_name(node, field.fields)
        items = field.items or UNTYPED
        return self.matcher(node, items) if name == "some" else self._each(node, items, at_least=0)

    def _each(self, node: SpecNode, field: Field, at_least: int) -> list[Matcher]:
        if not isinstance(node.value, list) or len(node.value) < at_least:
            node.error(f"expected a list{' of one value or more' if at_least else ''}, found {describe(node.value)}")
            return []
        return [self.matcher(item, field) for item in node.children()]

    def _parts(self, node: SpecNode, field: Field) -> list[Any]:
        structured = field.type in _STRUCTURED
        parts = [plain(part) if structured else as_written(part) for part in as_list(node.value)]
        if not parts or any(part in ("", None) or not (structured or isinstance(part, str)) for part in parts):
            node.error("expected text to look for, or a list of such texts", "An empty one would match anything.")
        return parts

    def _bound(self, node: SpecNode, field: Field) -> Any:
        if field.type == "boolean" or not (is_number(node.value) or isinstance(node.value, str)):
            node.error(f"only numbers, dates and text have an order, and this compares with {describe(node.value)}")
            return None
        kind = _NUMBER if field.type in NUMERIC else UNTYPED if field.type in _STRUCTURED else Field(type=field.type)
        return self._literal(node, kind)

    def _literal(self, node: SpecNode, field: Field, *, nullable: bool = True) -> Any:
        if node.value is None and nullable:
            if not field.optional and field.type not in _STRUCTURED:
                node.error("this is never null, so the matcher cannot do its job", "Give a value.")
            return None
        try:
            value = read_typed(field, node.value, lenient=True)
            if field.enum is not None and not any(same_value(value, choice) for choice in field.enum):
                check_constraints(field, value)
        except BadValue as error:
            hint = "For one of several values, write {in: […]}." if isinstance(node.value, list) else ""
            error.mend = error.mend or hint
            report(error, node)
            return None
        return value
