"""Brings a matcher into its canonical form: a mapping of operators, with literals read by the field's type."""

from collections.abc import Mapping
from typing import Any

from evalenv_audit.patterns.matchers import CLAIM_KEYS, MESSAGE_OPERATORS, OPERATORS, ORDERINGS, Matcher
from evalenv_common.fields import UNTYPED, Entity, Field
from evalenv_common.model import as_list, as_written
from evalenv_common.text import show, suggestion
from evalenv_common.values import JSON_TYPES, is_number, same_value
from mcp_evalenv.compiler.fields import check_regex, report
from mcp_evalenv.spec.nodes import SpecNode
from mcp_evalenv.spec.validation import describe
from mcp_evalenv.spec.values import BadValue, check_constraints, plain, read_typed

TEXT = Field()
_NUMBER = Field(type="number")
_STRUCTURED = (*JSON_TYPES, "any")
# Misspelt in a `result`, these would read as a field that it never has. Keyed by their letters, sorted.
_MISSPELT = {"".join(sorted(name)): name for name in ("contains", "regex", "unordered")}
_MISSPELT |= {"".join(sorted("contain")): "contains", "".join(sorted("regexp")): "regex"}


class MatcherCompiler:
    """Each method reads its site's value."""

    def __init__(self, entities: Mapping[str, Entity]) -> None:
        self._entities = entities

    def by_name(self, site: SpecNode, fields: Mapping[str, Field] | None, noun: str = "field") -> dict[str, Matcher]:
        """Matchers for the fields of a row. With no fields given, any name goes."""
        if not isinstance(site.value, dict):
            if site.value is not None:
                site.error(f"expected a mapping of {noun}s to matchers, found {describe(site.value)}")
            return {}
        matchers = {}
        for name in site.value:
            if fields is None or name in fields:
                matchers[name] = self.matcher(site / name, UNTYPED if fields is None else fields[name])
            else:
                (site / name).error(f"unknown {noun} {show(name)}", suggestion(name, fields, f"{noun.title()}s"))
        return matchers

    def matcher(self, site: SpecNode, field: Field) -> Matcher:
        if not isinstance(site.value, dict):
            return {"is": self._literal(site, field)}
        if not site.value:
            site.error("an empty mapping would match anything", "For an empty object, write {is: {}}.")
        return {name: self._operand(name, site / name, field) for name in site.value}

    def message(self, site: SpecNode) -> Matcher:
        """For `reply` and `user`, where plain text means `contains`, also under `not` and `in`."""
        if is_number(site.value):
            return {"number": plain(site.value)}
        if not isinstance(site.value, dict):
            return {"contains": self._parts(site, TEXT)}
        if not site.value:
            return self.matcher(site, TEXT)
        for name in CLAIM_KEYS:
            if name in site.value and "claims" not in site.value:
                (site / name).error(f"{name} narrows `claims`, and there is none beside it")
        return {name: self._message_operand(name, site / name) for name in site.value}

    def _message_operand(self, name: str, site: SpecNode) -> Any:
        if name in CLAIM_KEYS:
            return self._parts(site, TEXT)
        if name == "not":
            return self.message(site)
        if name == "in" and isinstance(site.value, list) and site.value:
            return [self.message(site / index) for index in range(len(site.value))]
        if name not in OPERATORS:
            site.error(f"unknown operator {show(name)}", suggestion(name, MESSAGE_OPERATORS, "Operators"))
            return None
        return self._operand(name, site, TEXT)

    def result(self, site: SpecNode) -> Matcher:
        """A call's result has no declared type. A mapping of other keys than operators names its fields."""
        if not isinstance(site.value, dict) or not site.value:
            return self.matcher(site, UNTYPED)
        if not set(site.value) <= set(OPERATORS):
            for name in site.value:
                if name not in OPERATORS and (meant := _MISSPELT.get("".join(sorted(str(name))))):
                    mend = f"Did you mean {meant}? For a field of this name, write {{has: {{{name}: …}}}}."
                    (site / name).error(f"unknown operator {show(name)}", mend)
            return {"has": self.by_name(site, None)}
        if list(site.value) == ["number"]:
            return {"in": [self.matcher(site, UNTYPED), {"has": self.by_name(site, None)}]}
        return self.matcher(site, UNTYPED)

    def _operand(self, name: str, site: SpecNode, field: Field) -> Any:
        match name:
            case "is":
                return self._literal(site, field)
            case "not" if site.value is None and not site.place.empty:
                if not field.optional and field.type not in _STRUCTURED:
                    site.warn("this is never null, so the matcher always holds", "Give a value, or leave it out.")
                return {"is": None}
            case "not":
                return self.matcher(site, field)
            case "in":
                return self._each(site, field, at_least=1)
            case "contains":
                return self._parts(site, field)
            case "claims":
                site.error(
                    "claims reads a message, so it goes only in `reply` and `user`", "For a value, use contains."
                )
                return None
            case "number":
                return self._literal(site, _NUMBER, nullable=False)
            case "regex":
                pattern = self._literal(site, TEXT, nullable=False)
                return pattern if pattern is not None and check_regex(pattern, site) else ""
            case "row":
                if field.references is None:
                    site.error("row needs a field that `references` an entity")
                    return {}
                return self.by_name(site, self._entities[field.references].fields)
            case "unordered" | "some" | "has":
                return self._inside(name, site, field)
        if name in ORDERINGS:
            return self._bound(site, field)
        mend = suggestion(name, OPERATORS, "Operators") + ". A literal object needs `is`, and a part of one `has`."
        site.error(f"unknown operator {show(name)}", mend)
        return None

    def _inside(self, name: str, site: SpecNode, field: Field) -> Any:
        if field.type not in _STRUCTURED:
            site.error(f"{name} is for JSON values, and this field is {field.type}")
            return None
        if name == "has":
            return self.by_name(site, field.fields)
        items = field.items or UNTYPED
        return self.matcher(site, items) if name == "some" else self._each(site, items, at_least=0)

    def _each(self, site: SpecNode, field: Field, at_least: int) -> list[Matcher]:
        if not isinstance(site.value, list) or len(site.value) < at_least:
            site.error(f"expected a list{' of one value or more' if at_least else ''}, found {describe(site.value)}")
            return []
        return [self.matcher(site / index, field) for index in range(len(site.value))]

    def _parts(self, site: SpecNode, field: Field) -> list[Any]:
        structured = field.type in _STRUCTURED
        parts = [plain(part) if structured else as_written(part) for part in as_list(site.value)]
        if not parts or any(part in ("", None) or not (structured or isinstance(part, str)) for part in parts):
            site.error("expected text to look for, or a list of such texts", "An empty one would match anything.")
        return parts

    def _bound(self, site: SpecNode, field: Field) -> Any:
        if field.type == "boolean" or not (is_number(site.value) or isinstance(site.value, str)):
            site.error(f"only numbers, dates and text have an order, and this compares with {describe(site.value)}")
            return None
        numeric = field.type in ("integer", "id", "number", "money")
        return self._literal(
            site, _NUMBER if numeric else UNTYPED if field.type in _STRUCTURED else Field(type=field.type)
        )

    def _literal(self, site: SpecNode, field: Field, *, nullable: bool = True) -> Any:
        if site.value is None and nullable:
            if not field.optional and field.type not in _STRUCTURED:
                site.error("this is never null, so the matcher cannot do its job", "Give a value.")
            return None
        try:
            value = read_typed(field, site.value, lenient=True)
            if field.enum is not None and not any(same_value(value, choice) for choice in field.enum):
                check_constraints(field, value)
        except BadValue as error:
            hint = "For one of several values, write {in: […]}." if isinstance(site.value, list) else ""
            error.mend = error.mend or hint
            report(error, site)
            return None
        return value
