"""An attempt's log as the audit's `Evidence`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from evalenv_audit.evidence import CallRecord, QueryResult, Record, RowChange, Undecidable
from evalenv_audit.rules import Rules
from evalenv_common.deadlines import DeadlineExceeded
from evalenv_common.fields import Row
from evalenv_common.values import freeze, same_value, to_stored
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.python_checks import run_check
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.conformance import as_blob
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.query_tracker import QUERY_ERRORS, QueryTracker
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.limits import AUDIT_QUERY_SECONDS
from mcp_evalenv.runtime.log import Log, in_order


@dataclass(slots=True)
class LogEvidence:
    """The audit's `Evidence`, read from an attempt's log and history."""

    record: Record
    rules: Rules
    log: Log
    play_reference: Callable[[], Sequence[CallRecord]]
    compiled: Compiled
    """Where the rules come from, and with them the files of `python` patterns."""
    joint: bool = False
    """Whether its record has the user's calls numbered among the agent's."""

    def with_user_calls(self) -> "LogEvidence":
        return self if self.joint else replace(self, record=_with_user_calls(self.record), joint=True)

    def _version(self, at: int, before_events: bool = False) -> int:
        return self.log.version_at(at, before_events=before_events, joint=self.joint)

    def _waited(self, at: int, before_events: bool) -> int:
        """The state after a call's events lasts until the next call, and is read at that one's time."""
        index, calls = at - 1 if before_events and at else at, self.record.calls
        return calls[index].waited if index < len(calls) else self.record.waited

    def _select(self, sql: str) -> Statement:
        statement = with_distinct_columns(self.log.history.initial_state.catalog.statement(sql, seed=True))
        if not statement.read_only:
            raise Fault("only a select is allowed")
        return statement

    def query(self, sql: str, params: Mapping[str, Any], at: int, *, before_events: bool = False) -> list[Row]:
        def run() -> list[Row]:
            statement = self._select(sql)
            with self.log.history.reading(self._version(at, before_events)) as database:
                rows = database.run(statement, params)
            return [statement.decode(row) for row in rows]

        with _undecidable_on_failure():
            return CallScope(AUDIT_QUERY_SECONDS, waited=self._waited(at, before_events)).run(run)

    def query_each(self, sql: str, states: Iterable[tuple[int, bool]]) -> Iterator[QueryResult]:
        with _undecidable_on_failure(), closing(QueryTracker(self.log.history, self._select(sql))) as tracker:
            for state in states:
                scope = CallScope(AUDIT_QUERY_SECONDS, waited=self._waited(*state))
                yield scope.run(partial(tracker.move_to, self._version(*state), scope))

    def row(self, entity: str, key: Row, at: int, *, before_events: bool = False) -> Row | None:
        catalog = self.log.history.initial_state.catalog
        fields = catalog.entities[entity].fields
        sql = f"{catalog.row_select[entity]} where {' and '.join(f'{quote(name)} = ?' for name in key)}"
        stored = [as_blob(v) if fields[name].type == "any" else to_stored(fields[name], v) for name, v in key.items()]
        try:
            with self.log.history.reading(self._version(at, before_events)) as database:
                rows = database.fetch(sql, stored)
        except OverflowError:
            # An invalid call may name a number that no key can be.
            return None
        except Fault as error:
            raise Undecidable(f"cannot read {entity}: {error}") from None
        return catalog.row_readers[entity](rows[0]) if rows else None

    def reference(self) -> Sequence[CallRecord]:
        return self.play_reference()

    def is_in_reference(self, call: CallRecord) -> bool:
        steps = [step for step in self.compiled.case(self.rules.case).reference or () if step.call == call.tool]
        sent = (call.sent or {}).items()
        return any(same_value(step.args or {}, {k: v for k, v in sent if k not in step.args_from}) for step in steps)

    def run_python(
        self, function: str, data: Callable[[str], Any], edits: Sequence[RowChange] = ()
    ) -> tuple[bool, str]:
        def supply(name: str, entity: str | None) -> Any:
            if name == "case":
                return SimpleNamespace(id=self.rules.case, metadata=self.compiled.case(self.rules.case).metadata)
            if name not in ("before", "after"):
                return data(name)
            if entity is None:
                return list(self.rules.entities)
            rows = self._rows(entity, 0 if name == "before" else len(self.record.calls))
            if name == "before" or not (edited := {freeze(e.key): e.after for e in edits if e.entity == entity}):
                return rows
            by_key = {freeze({field: row[field] for field in self.rules.entities[entity].key}): row for row in rows}
            return [row for row in (by_key | edited).values() if row is not None]

        return run_check(self.compiled.handlers, function, supply)

    def _rows(self, entity: str, at: int) -> list[Row]:
        catalog = self.log.history.initial_state.catalog
        try:
            with self.log.history.reading(self._version(at)) as database:
                return list(map(catalog.row_readers[entity], database.fetch(catalog.row_select[entity])))
        except Fault as error:
            raise Undecidable(f"cannot read {entity}: {error}") from None


@contextmanager
def _undecidable_on_failure() -> Iterator[None]:
    try:
        yield
    except DeadlineExceeded:
        raise Undecidable(f"its SQL ran past the deadline of {AUDIT_QUERY_SECONDS:g} s") from None
    except QUERY_ERRORS as error:
        raise Undecidable(f"its SQL failed: {error}") from None


def _with_user_calls(record: Record) -> Record:
    calls: list[CallRecord] = []
    times, messages, events = [], [], []
    for kind, n in in_order(record):
        if kind == "message":
            messages.append(replace(record.messages[n - 1], after_call=len(calls)))
        elif call := record.calls[n - 1] if kind == "call" else record.events[n - 1].call:
            calls.append(replace(call, n=len(calls) + 1))
            times.append((record.call_times if kind == "call" else record.event_times)[n - 1])
        else:
            events.append(replace(record.events[n - 1], after_call=len(calls)))
    return replace(record, calls=calls, messages=messages, events=events, call_times=times, event_times=())


def with_distinct_columns(statement: Statement) -> Statement:
    """`select r.id, o.id` gives `id` and `id:2`."""
    if len(set(statement.columns)) == len(statement.columns):
        return statement
    seen: Counter[str] = Counter()
    names = []
    for name in statement.columns:
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}:{seen[name]}")
    return replace(statement, columns=tuple(names))
