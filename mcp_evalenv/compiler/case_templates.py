"""Makes a case of each row that a template's `for_each` selects from the seed."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.fields import Field
from evalenv_common.model import Written
from evalenv_common.text import printable, show, suggestion
from evalenv_common.values import to_decimal, to_shown
from mcp_evalenv.compiler.case_filling import filled_case, placeholders_in
from mcp_evalenv.compiler.cases import CaseCompiler
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.compiler.placeholders import PLACEHOLDER, Unfillable, Value, Values, text_of
from mcp_evalenv.compiler.sql_checks import SqlChecker
from mcp_evalenv.engine.call_scope import Guard
from mcp_evalenv.engine.database import Database, World
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.errors import Problem, Refusal
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import CaseSpec
from mcp_evalenv.spec.nodes import Problems, Site
from mcp_evalenv.spec.rows import row_source
from mcp_evalenv.spec.validation import validated

MOST_INSTANCES = 10_000
QUERY_SECONDS = 30.0
_LONGEST_ID_PART = 40
_PLAIN_ID_PART = re.compile(r"\w+([.-]\w+)*")


class TemplateCompiler:
    def __init__(self, loaded: LoadedSpec, cases: CaseCompiler, sql: SqlChecker, seeded: set[str]) -> None:
        self._loaded, self._cases, self._sql, self._seeded = loaded, cases, sql, seeded
        self._taken = {_folded(name) for name, case in loaded.spec.cases.items() if case.for_each is None}

    def compile(self, name: str, template: CaseSpec, site: Site) -> dict[str, Case]:
        """Stops at the first row with a problem, which the others would mostly repeat."""
        problems, known_problems = site.problems, len(site.problems.errors)
        statement = self._sql.select(template.for_each or "", site / "for_each", (), seed=True)
        if statement:
            _check_placeholders(name, statement, site)
        # A seed that is not whole has been reported, and would make the rows look wrong too.
        whole = self._seeded == set(self._sql.catalog.entities)
        if not statement or not whole or len(problems.errors) > known_problems:
            return {}
        cases, known_warnings = {}, len(problems.warnings)
        for case_id, values in self._by_id(name, self._rows(statement, site / "for_each"), site).items():
            with _naming(case_id, problems):
                if case := self._instance(name, case_id, values, template, site):
                    cases[case_id] = case
            if len(problems.errors) > known_problems:
                break
        first_at = {(w.file, w.line, w.path): w for w in reversed(problems.warnings[known_warnings:])}
        problems.warnings[known_warnings:] = first_at.values()
        return cases

    def _instance(self, name: str, case_id: str, values: Values, template: CaseSpec, site: Site) -> Case | None:
        known_problems = len(site.problems.errors)
        filled = filled_case(site, values)
        if len(site.problems.errors) > known_problems or not (spec := validated(CaseSpec, filled)):
            return None
        rows = {
            entity: row_source(at, self._loaded.folder)
            if isinstance((at := filled / "rows" / entity).value, list)
            else source
            for entity, source in self._loaded.case_rows[name].items()
        }
        return self._cases.compile(case_id, spec.model_copy(update={"files": template.files}), filled, rows)

    def _rows(self, statement: Statement, site: Site) -> list[Values]:
        try:
            with closing(Database(World(self._sql.catalog, self._cases.clock), {}, writable=False)) as database:
                rows = Guard(QUERY_SECONDS, lambda: statement.sql).run(lambda: database.run(statement, {}))
        except DeadlineExceeded:
            site.error(f"the query ran past the limit of {QUERY_SECONDS:g} s", "Narrow it, or add an index.")
            return []
        except (Fault, Refusal) as error:
            site.error(f"the query failed: {error}", "Correct it, or narrow it with `where` or `limit`.")
            return []
        if not rows:
            site.error("the query selects no rows, so there would be no cases", "It reads the entities' own rows.")
        elif len(rows) > MOST_INSTANCES:
            site.error(f"the query selects {len(rows):,} rows, and the limit is {MOST_INSTANCES:,}", "Add a `limit`.")
        elif column := next((c for row in rows for c, v in zip(statement.columns, row, strict=True) if _odd(v)), None):
            site.error(f"{column} holds a blob, an infinity or U+0000, which no case can", "Leave such rows out.")
        else:
            return [dict(zip(statement.columns, map(_value, statement.fields, row), strict=True)) for row in rows]
        return []

    def _by_id(self, name: str, rows: list[Values], site: Site) -> dict[str, Values]:
        by_id = {}
        for values in rows:
            try:
                case_id = _case_id(name, values)
            except Unfillable as error:
                site.error(*error.args)
                return {}
            if _folded(case_id) in self._taken:
                mend = "Put a column in the id that tells the rows apart, by more than letter case."
                site.error(f"duplicate case id {show(case_id)}", mend)
                return {}
            self._taken.add(_folded(case_id))
            by_id[case_id] = values
        return by_id


def _check_placeholders(name: str, statement: Statement, site: Site) -> None:
    columns = statement.columns
    if twin := next((column for column in columns if columns.count(column) > 1), None):
        (site / "for_each").error(f"two columns are named {twin}", "Give one an alias.")
    in_id = [(found["name"], site) for found in PLACEHOLDER.finditer(name)]
    if not in_id:
        site.error(
            "a template's id needs a placeholder, or its cases would share it", f"For example: {name}-{{{{id}}}}"
        )
    reported = set()
    for placeholder, at in (*in_id, *placeholders_in(site)):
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


def _case_id(name: str, values: Values) -> str:
    return PLACEHOLDER.sub(lambda found: _id_part(text_of(found["name"], values)), name)


def _id_part(text: str) -> str:
    """A value that must be respelled gets its hash, so that its id is unique and depends on no other row."""
    if len(text) <= _LONGEST_ID_PART and _PLAIN_ID_PART.fullmatch(text):
        return text
    words = re.findall(r"\w+", text[: _LONGEST_ID_PART - 9])
    return "-".join([*words, hashlib.sha256(text.encode()).hexdigest()[:8]])


def _folded(case_id: str) -> str:
    return unicodedata.normalize("NFC", case_id).casefold()


@contextmanager
def _naming(case_id: str, problems: Problems) -> Iterator[None]:
    """A line of the template does not say which row it went wrong for."""
    known = [(found, len(found)) for found in (problems.errors, problems.warnings)]
    yield
    for found, start in known:
        found[start:] = [
            Problem(p.file, p.line, p.path, f"{p.cause} (in {printable(case_id)})", p.mend) for p in found[start:]
        ]
