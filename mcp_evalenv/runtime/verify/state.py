"""Checks an attempt's pages against its logged changes. The audit reads both, so they must agree."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evalenv_audit.evidence import RowChange
from evalenv_common.fields import Row
from evalenv_common.json import dump_json
from evalenv_common.values import freeze, same_value, to_stored
from mcp_evalenv.engine.database import Catalog, InitialState
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.runtime.evidence import LogEvidence

_LONGEST_VALUE = 200


@dataclass
class _Net:
    """What became of one row since the start."""

    entity: str
    key: Row
    sides: list[Row | None] = field(default_factory=lambda: [None, None])


_Nets = dict[Hashable, _Net]


def brief(value: Any) -> str:
    text = dump_json(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


class StateChecker:
    """Finds the first place where an attempt's pages and its logged changes disagree."""

    def __init__(self) -> None:
        self._complaints_at_start: dict[InitialState, set[str]] = {}

    def first_flaw(self, evidence: LogEvidence) -> str | None:
        history = evidence.log.history
        if history.version and (complaints := _complaints(history, history.version)):
            # An imported database had only a quick check, and may have come with a stale index.
            if history.initial_state not in self._complaints_at_start:
                self._complaints_at_start[history.initial_state] = _complaints(history, 0)
            if new := complaints - self._complaints_at_start[history.initial_state]:
                return f"its pages give a damaged database: {min(new)[:_LONGEST_VALUE]}"
        logged: _Nets = {}
        for n, before_events, changes in _steps(evidence):
            place = f"call {n}" if before_events else f"the events after call {n}"
            touched = []
            for change in (_as_read_back(change, history.initial_state.catalog) for change in changes):
                fresh = _Net(change.entity, change.key, [change.before, change.before])
                net = logged.setdefault((change.entity, freeze(change.key)), fresh)
                if not same_value(net.sides[1], change.before):
                    return f"{place} found {change.entity} {brief(change.key)} otherwise than the log had left it"
                net.sides[1] = change.after
                touched.append(net)
            rows = (evidence.row(net.entity, net.key, n, before_events=before_events) for net in touched)
            # Looking rows up is cheap, but misses a key that an imported database spells its own way.
            if not all(same_value(row, net.sides[1]) for row, net in zip(rows, touched, strict=True)):
                version = evidence.log.version_at(n, before_events=before_events)
                if flaw := _disagreement(_differences(history, version), logged):
                    return f"after {place}, {flaw}"
        flaw = _disagreement(_differences(history, history.version) if history.version else {}, logged)
        return flaw and f"at its end, {flaw}"


def _as_read_back(change: RowChange, catalog: Catalog) -> RowChange:
    """A Python backend may put a list or a boolean in a field of another type, which SQLite holds as text or 1."""
    fields, read = catalog.entities[change.entity].fields, catalog.row_readers[change.entity]

    def read_back(row: Row | None) -> Row | None:
        stored = (to_stored(field, (row or {}).get(name)) for name, field in fields.items())
        return row and read([int(value) if isinstance(value, bool) else value for value in stored])

    return replace(change, before=read_back(change.before), after=read_back(change.after))


def _complaints(history: History, version: int) -> set[str]:
    with history.reading(version) as database:
        found = database.connection.execute("pragma main.integrity_check").fetchall()
    return {" ".join(str(text).split()) for (text,) in found} - {"ok"}


def _steps(evidence: LogEvidence) -> Iterator[tuple[int, bool, Sequence[RowChange]]]:
    """A call's number, whether this is the call itself or its events, and the changes."""
    of_events: dict[int, list[RowChange]] = defaultdict(list)
    for event in evidence.log.events:
        of_events[event.after_call] += event.changes
    yield 0, False, of_events[0]
    for call in evidence.log.calls:
        yield call.n, True, call.changes
        yield call.n, False, of_events[call.n]


def _differences(history: History, version: int) -> _Nets:
    """From the case's start, by comparing every row."""
    found: _Nets = {}
    catalog = history.initial_state.catalog
    with history.reading(version) as database:
        database.attach_seed()
        for name, entity in catalog.entities.items():
            columns = ", ".join(f"{quote(column)} collate binary" for column in entity.fields)
            for side, (here, there) in enumerate([("seed", "main"), ("main", "seed")]):
                sql = f"select {columns} from {here}.{quote(name)} except select {columns} from {there}.{quote(name)}"
                for values in database.connection.execute(sql):
                    row = catalog.row_readers[name](values)
                    key = {column: row[column] for column in entity.key}
                    found.setdefault((name, freeze(key)), _Net(name, key)).sides[side] = row
    return found


def _disagreement(stored: _Nets, logged: _Nets) -> str | None:
    def sides(nets: _Nets, key: Hashable) -> list[Row | None] | None:
        return nets[key].sides if key in nets and not same_value(*nets[key].sides) else None

    def told(change: list[Row | None] | None) -> str:
        return f"went from {brief(change[0])} to {brief(change[1])}" if change else "is unchanged"

    for key, net in (logged | stored).items():
        if not same_value(in_pages := sides(stored, key), in_log := sides(logged, key)):
            return f"{net.entity} {brief(net.key)} {told(in_pages)} by the pages, but {told(in_log)} by the log"
    return None
