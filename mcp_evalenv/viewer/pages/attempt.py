"""An attempt, its calls, its states, its outputs and its judge's transcript."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from evalenv_audit.evidence import Undecidable
from evalenv_audit.report import Change
from evalenv_common.fields import Entity, Row
from evalenv_common.text import plural, show, suggestion
from evalenv_common.values import freeze, same_value
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.errors import NotFound, StoreError
from mcp_evalenv.viewer.attempt_data import attempt_data, heading_data, transcript_data, whole_call_data
from mcp_evalenv.viewer.attempt_details import AttemptDetails, details_of
from mcp_evalenv.viewer.attempt_values import LONGEST_TEXT, change_data, value_text
from mcp_evalenv.viewer.views import BYTES, Data, Visit, attachment_headers, page, paged, window

ROWS_A_PAGE = 50
_MOST_WRITES_OF_A_ROW = 5

_PLACES = ("call", "message", "event", "change", "page")


class _Write(NamedTuple):
    change: Change
    call: int
    event: str | None


def state(visit: Visit) -> Data:
    """By default, of the entity that was changed last, and only its changed rows if they would be hard to find."""
    details, wanted, find = (
        _details(visit),
        visit.choice("rows", ["all", "changed"]),
        visit.query.get("find", "").strip(),
    )
    calls = len(details.report.calls)
    if (at := visit.number("at", calls)) > calls:
        raise NotFound(f"there is no state after call {at}: attempt {details.row.id} has {plural(calls, 'call')}")
    writes = _writes(details)
    so_far = {
        entity: {key: past for key, all_ in rows.items() if (past := [write for write in all_ if write.call <= at])}
        for entity, rows in writes.items()
    }
    latest = max(((past[-1].call, entity) for entity, rows in so_far.items() for past in rows.values()), default=None)
    name = visit.query.get("entity") or (latest[1] if latest else next(iter(details.entities), ""))
    if name not in details.entities:
        raise NotFound(f"there is no entity {show(name)}\n  {suggestion(name, details.entities, 'Entities')}")
    entity, changed = details.entities[name], so_far.get(name, {})
    rows, paging = _stored_rows(details, name, at, visit.page, find)
    only_changed = wanted == "changed" if wanted else bool(changed) and paging["pages"] > 1
    # Rows that change later are listed as they still are, so that stepping back keeps them in view.
    newest = [past[-1].change for past in sorted(changed.values(), key=lambda past: -past[-1].call)]
    later = [all_[0].change.before for key, all_ in writes.get(name, {}).items() if key not in changed]
    touched = [row for row in (*(change.after or change.before for change in newest), *later) if row]
    if only_changed := only_changed and bool(touched) and not find:
        shown, paging = paged(touched, ROWS_A_PAGE, visit.page)
        rows = list(shown)
    return heading_data(details) | {
        "at": at,
        "tool": details.report.calls[at - 1].tool if at else None,
        "entity": name,
        "entities": [{"name": each, "changed": len(so_far.get(each, ()))} for each in details.entities],
        "only_changed": only_changed,
        "find": find,
        "changed": len(changed),
        "deleted": sum(change.after is None for change in newest),
        "fields": list(entity.fields),
        "rows": [_row_data(details, entity, row, changed.get(_key(entity, row), [])) for row in rows],
        "paging": paging,
    }


def _key(entity: Entity, row: Row) -> Hashable:
    return freeze([row.get(name) for name in entity.key])


def _writes(details: AttemptDetails) -> dict[str, dict[Hashable, list[_Write]]]:
    """By entity and row, in order."""
    writes = [_Write(change, call.n, None) for call in details.report.calls for change in call.changes]
    writes += [_Write(change, e.after_call, e.maker) for e in details.report.events for change in e.changes]
    found: dict[str, dict[Hashable, list[_Write]]] = defaultdict(lambda: defaultdict(list))
    for write in sorted(writes, key=lambda write: write.call):
        name = write.change.entity
        found[name][_key(details.entities[name], write.change.key)].append(write)
    return found


def _stored_rows(details: AttemptDetails, name: str, at: int, page: int, find: str) -> tuple[list[Row], Data]:
    entity = details.entities[name]
    select, order, wanted = details.compiled.catalog.row_select[name], list(map(quote, entity.key)), []
    if find:
        texts = (
            f"printf('%.{field.scale}f', {quote(column)})" if field.type == "money" else quote(column)
            for column, field in entity.fields.items()
        )
        select += f" where 1 in ({', '.join(f'instr(lower({text}), lower(?1)) > 0' for text in texts)})"
        # The row with that very key comes first, ahead of the many that may hold it somewhere.
        order, wanted = [*(f"cast({key} as text) = ?1 collate nocase desc" for key in order), *order], [find]
    try:
        with details.view.state_at(at) as database:
            ((total,),) = database.fetch(f"select count(*) from ({select})", wanted)
            part, paging = window(total, ROWS_A_PAGE, page)
            sql = f"{select} order by {', '.join(order)} limit {ROWS_A_PAGE} offset {part.start}"
            return list(map(details.compiled.catalog.row_readers[name], database.fetch(sql, wanted))), paging
    except (Fault, Undecidable) as error:
        raise StoreError(f"cannot read {name}: {error}") from None


def _row_data(details: AttemptDetails, entity: Entity, row: Row, writes: list[_Write]) -> Data:
    """A cell's `was` is what it held before the last write to it."""
    was = {
        name: old
        for change, _, _ in writes
        if change.before and change.after
        for name, old in change.before.items()
        if not same_value(old, change.after.get(name))
    }
    cells = [
        {
            "value": value_text(row.get(name), field, LONGEST_TEXT),
            "was": value_text(was[name], field, LONGEST_TEXT) if name in was else None,
        }
        for name, field in entity.fields.items()
    ]
    history = [
        change_data(change, details.entities) | {"call": call, "event": event}
        for change, call, event in writes[-_MOST_WRITES_OF_A_ROW:]
    ]
    last = {key: history[-1][key] for key in ("op", "call", "event")} if history else None
    return {"cells": cells, "change": last, "history": history, "earlier": len(writes) - len(history)}


def _details(visit: Visit) -> AttemptDetails:
    run = visit.query.get("run")
    return details_of(visit.manager, visit.path["id"], visit.home.runs.find(run).id if run else None)


def wanted_places(visit: Visit) -> dict[str, int]:
    return {name: visit.number(name, 1, 1) for name in _PLACES if visit.query.get(name)}


def attempt(visit: Visit) -> Data:
    return attempt_data(_details(visit), wanted_places(visit))


def call(visit: Visit) -> Data:
    return whole_call_data(_details(visit), int(visit.path["n"]), visit.page)


def transcript(visit: Visit) -> Data:
    return transcript_data(_details(visit))


def output(request: Request) -> Response:
    visit = Visit(request)
    row, wanted = visit.home.attempts.find(visit.path["id"]), visit.query.get("path", "")
    for kept in visit.home.outputs.of(row.id):
        if kept.path == wanted and kept.content is not None:
            return Response(kept.content, media_type=BYTES, headers=attachment_headers(wanted))
    raise NotFound(f"attempt {row.id} has kept no output {show(wanted)}")


routes = [
    *page("/attempts/{id}", "attempt.html", attempt),
    *page("/attempts/{id}/calls/{n:int}", "attempt_call.html", call),
    *page("/attempts/{id}/state", "attempt_state.html", state),
    *page("/attempts/{id}/judge", "attempt_judge.html", transcript),
    Route("/attempts/{id}/output", output),
]
