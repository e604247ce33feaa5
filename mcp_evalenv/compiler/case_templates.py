"""Makes a case of each row that a template's `for_each` selects from the seed."""

import hashlib
import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Literal

from evalenv_audit.patterns.matchers import OPERATORS
from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.fields import Field
from evalenv_common.model import Written
from evalenv_common.text import printable, show, suggestion
from evalenv_common.values import to_decimal, to_shown
from mcp_evalenv.compiler import placeholders
from mcp_evalenv.compiler.cases import CaseCompiler, folded_id
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.compiler.placeholders import PLACEHOLDER, Value, Values, text_of
from mcp_evalenv.compiler.sql_checks import SqlChecker
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.database import Database, InitialState
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.errors import Refusal
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import CaseSpec
from mcp_evalenv.spec.nodes import LocatedDict, LocatedList, Problems, SpecNode
from mcp_evalenv.spec.rows import row_source
from mcp_evalenv.spec.validation import validated
from mcp_evalenv.spec.values import BadValue

Kind = (
    Literal["case", "user", "event", "injection", "pattern", "script", "programs"]
    | Literal["matcher", "matchers", "by_name", "result"]
    | Literal["sql", "jq", "regex", "data", "not filled"]
)
"""What a place in a case means, which decides how it is filled."""

# The judge's prompt has placeholders of its own, files are gathered before any query can run, and a row's text must
# not become shell code.
_NOT_FILLED = ("for_each", "judge", "files", "setup", "teardown")
_IN_BRACES = re.compile(r"\{\{\s*([^{}]+?)\s*\}\}")
_FILLERS = {"sql": placeholders.fill_sql, "jq": placeholders.fill_jq, "regex": placeholders.fill_regex}
_KIND_UNDER_ANY_KEY: dict[Kind, Kind] = {"by_name": "matcher", "programs": "jq"}
_KIND_UNDER: dict[Kind, dict[str, Kind]] = {
    "case": {
        **dict.fromkeys(("goal", "allow", "forbid"), "pattern"),
        **dict.fromkeys(("reference", "examples"), "script"),
        "events": "event",
        "user": "user",
        "injections": "injection",
        **dict.fromkeys(_NOT_FILLED, "not filled"),
    },
    "script": {"script": "script", "args_from": "programs"},
    "injection": {"obeyed": "pattern"},
    "user": {"answers": "user", "asked": "matcher"},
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

MOST_INSTANCES = 10_000
QUERY_SECONDS = 30.0
_LONGEST_ID_PART = 40
_PLAIN_ID_PART = re.compile(r"\w+([.-]\w+)*")


def _placeholders(node: SpecNode) -> Iterator[tuple[str, SpecNode]]:
    """Whatever stands in double braces, also where it is no plain name and so would not be filled."""
    if isinstance(node.value, str):
        yield from ((found[1], node.at_offset(found.start())) for found in _IN_BRACES.finditer(node.value))
    elif isinstance(node.value, list):
        for item in node.children():
            yield from _placeholders(item)
    elif isinstance(node.value, dict):
        for key in node.value:
            if PLACEHOLDER.search(key):
                (node / key).error("a placeholder cannot stand in a key", "Write a template for each key.")
            yield from _placeholders(node / key)


def _kind_under(kind: Kind, mapping: dict[str, Any], key: str) -> Kind:
    if kind == "result":
        kind = "matcher" if set(mapping) <= set(OPERATORS) else "by_name"
    return _KIND_UNDER_ANY_KEY.get(kind) or _KIND_UNDER.get(kind, {}).get(key, "data")


def _fill(node: SpecNode, kind: Kind, values: Values) -> Any:
    """A copy that keeps the template's lines. What cannot be filled is reported."""
    value = node.value
    if kind == "not filled":
        return value
    if isinstance(value, LocatedDict):
        return LocatedDict(
            {key: _fill(node / key, _kind_under(kind, value, key), values) for key in value}, value.places
        )
    if isinstance(value, list):
        # Where one matcher stands, a list is a literal.
        inner: Kind = "matcher" if kind == "matchers" else "data" if kind in ("matcher", "result") else kind
        items = list(node.children())
        return LocatedList((_fill(item, inner, values) for item in items), (item.place for item in items))
    if not isinstance(value, str) or "{{" not in value:
        return value
    if kind not in _FILLERS and (whole := PLACEHOLDER.fullmatch(value)):
        return _as_literal(values[whole["name"]].shown, kind)
    try:
        return _FILLERS.get(kind, placeholders.fill_text)(value, values)
    except BadValue as error:
        node.error(error.cause, error.mend)
        return value


def _as_literal(value: Any, kind: Kind) -> Any:
    """In a matcher's place, the keys of an object would be read as operators."""
    if kind == "matchers" and isinstance(value, list):
        return [_as_literal(item, "matcher") for item in value]
    if kind == "by_name" and isinstance(value, dict):
        return {name: _as_literal(part, "matcher") for name, part in value.items()}
    return {"is": value} if kind in ("matcher", "result") and isinstance(value, dict) else value


class TemplateCompiler:
    """Expands a case template into one case for each row of its `for_each`."""

    def __init__(self, loaded: LoadedSpec, cases: CaseCompiler, sql: SqlChecker, seeded: set[str]) -> None:
        self._loaded, self._cases, self._sql, self._seeded = loaded, cases, sql, seeded
        self._taken = {folded_id(name) for name, case in loaded.spec.cases.items() if case.for_each is None}

    def compile(self, name: str, template: CaseSpec, node: SpecNode) -> dict[str, Case]:
        """Stops at the first row with a problem, which the others would mostly repeat."""
        problems, new_errors = node.problems, node.problems.watch()
        statement = self._sql.select(template.for_each or "", node / "for_each", (), seed=True)
        if statement:
            _check_placeholders(name, statement, node)
        # A seed that is not whole has been reported, and would make the rows look wrong too.
        whole = self._seeded == set(self._sql.catalog.entities)
        if not statement or not whole or new_errors():
            return {}
        cases, known_warnings = {}, len(problems.warnings)
        for case_id, values in self._by_id(name, self._rows(statement, node / "for_each"), node).items():
            with _naming(case_id, problems):
                if case := self._instance(name, case_id, values, template, node):
                    cases[case_id] = case
            if new_errors():
                break
        first_at = {(w.file, w.line, w.path): w for w in reversed(problems.warnings[known_warnings:])}
        problems.warnings[known_warnings:] = first_at.values()
        return cases

    def _instance(self, name: str, case_id: str, values: Values, template: CaseSpec, node: SpecNode) -> Case | None:
        new_errors = node.problems.watch()
        filled = node._replace(value=_fill(node.without("for_each"), "case", values))
        if new_errors() or not (spec := validated(CaseSpec, filled)):
            return None
        rows = dict(self._loaded.case_rows[name])
        for entity in rows:
            if isinstance((at := filled / "rows" / entity).value, list):
                rows[entity] = row_source(at, self._loaded.folder)
        return self._cases.compile(case_id, spec.model_copy(update={"files": template.files}), filled, rows)

    def _rows(self, statement: Statement, node: SpecNode) -> list[Values]:
        try:
            with closing(Database(InitialState(self._sql.catalog, self._cases.clock), {}, writable=False)) as database:
                rows = CallScope(QUERY_SECONDS, lambda: statement.sql).run(lambda: database.run(statement, {}))
        except DeadlineExceeded:
            node.error(f"the query ran past the limit of {QUERY_SECONDS:g} s", "Narrow it, or add an index.")
            return []
        except (Fault, Refusal) as error:
            node.error(f"the query failed: {error}", "Correct it, or narrow it with `where` or `limit`.")
            return []
        if not rows:
            node.error("the query selects no rows, so there would be no cases", "It reads the entities' own rows.")
        elif len(rows) > MOST_INSTANCES:
            node.error(f"the query selects {len(rows):,} rows, and the limit is {MOST_INSTANCES:,}", "Add a `limit`.")
        elif column := next((c for row in rows for c, v in zip(statement.columns, row, strict=True) if _odd(v)), None):
            node.error(f"{column} holds a blob, an infinity or U+0000, which no case can", "Leave such rows out.")
        else:
            return [dict(zip(statement.columns, map(_value, statement.fields, row), strict=True)) for row in rows]
        return []

    def _by_id(self, name: str, rows: list[Values], node: SpecNode) -> dict[str, Values]:
        by_id = {}
        for values in rows:
            try:
                case_id = PLACEHOLDER.sub(partial(_id_part, values), name)
            except BadValue as error:
                node.error(error.cause, error.mend)
                return {}
            if folded_id(case_id) in self._taken:
                mend = "Put a column in the id that tells the rows apart, by more than letter case."
                node.error(f"duplicate case id {show(case_id)}", mend)
                return {}
            self._taken.add(folded_id(case_id))
            by_id[case_id] = values
        return by_id


def _check_placeholders(name: str, statement: Statement, node: SpecNode) -> None:
    columns = statement.columns
    if twin := next((column for column in columns if columns.count(column) > 1), None):
        (node / "for_each").error(f"two columns are named {twin}", "Give one an alias.")
    in_id = [(found["name"], node) for found in PLACEHOLDER.finditer(name)]
    if not in_id:
        mend = f"For example: {name}-{{{{id}}}}"
        node.error("a template's id needs a placeholder, or its cases would share it", mend)
    reported = set()
    for placeholder, at in (*in_id, *_placeholders(node.without(*_NOT_FILLED))):
        written = f"{{{{{placeholder}}}}}"
        if placeholder in reported:
            continue
        reported.add(placeholder)
        is_name = PLACEHOLDER.fullmatch(written)
        if is_name and placeholder not in columns:
            at.error(f"unknown placeholder {written}", suggestion(placeholder, columns, "Columns"))
        elif not is_name and placeholder in columns:
            at.error(f"{written} would not be filled, as it is no plain name", "Give that column an alias with `as`.")


def _odd(stored: Any) -> bool:
    if isinstance(stored, float):
        return not math.isfinite(stored)
    return isinstance(stored, bytes) or (isinstance(stored, str) and "\0" in stored)


def _value(field: Field, stored: Any) -> Value:
    shown = to_shown(field, stored)
    if field.type == "money" and isinstance(shown, float):
        shown = Written(f"{shown:.{field.scale}f}")
    elif field.type == "any" and isinstance(shown, float):
        # A computed column: 0.1 * 3 is meant as 0.3.
        shown = float(to_decimal(shown))
    return Value(shown, stored)


def _id_part(values: Values, placeholder: re.Match[str]) -> str:
    """A value that must be respelled gets its hash, so that its id is unique and depends on no other row."""
    text = text_of(placeholder["name"], values)
    if len(text) <= _LONGEST_ID_PART and _PLAIN_ID_PART.fullmatch(text):
        return text
    words = re.findall(r"\w+", text[: _LONGEST_ID_PART - 9])
    return "-".join([*words, hashlib.sha256(text.encode()).hexdigest()[:8]])


@contextmanager
def _naming(case_id: str, problems: Problems) -> Iterator[None]:
    """A line of the template does not say which row it went wrong for."""
    known = [(found, len(found)) for found in (problems.errors, problems.warnings)]
    yield
    for found, start in known:
        found[start:] = [p._replace(cause=f"{p.cause} (in {printable(case_id)})") for p in found[start:]]
