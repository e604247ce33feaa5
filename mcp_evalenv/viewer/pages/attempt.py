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
from mcp_evalenv.engine.changes import shown_row
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.errors import NotFound, StoreError
from mcp_evalenv.viewer.attempt_data import attempt_data, heading_data, transcript_data, whole_call_data
from mcp_evalenv.viewer.attempt_details import AttemptDetails, details_of
from mcp_evalenv.viewer.attempt_values import LONGEST_TEXT, paged, value_text, window
from mcp_evalenv.viewer.views import BYTES, Data, Visit, attachment_headers, page

ROWS_A_PAGE = 50

_PLACES = ("call", "message", "event", "change", "page")


class _Touched(NamedTuple):
    start: Row | None
    last: Change
    call: int
    event: str | None


def state_data(details: AttemptDetails, at: int, name: str | None, page: int, *, only_changed: bool | None) -> Data:
    """By default, of the entity that was changed last, and only its changed rows if they would be hard to find."""
    calls = len(details.report.calls)
    if not 0 <= at <= calls:
        raise NotFound(f"there is no state after call {at}: attempt {details.row.id} has {plural(calls, 'call')}")
    touched = _touched(details, at)
    latest = max(touched, key=lambda entity: max(row.call for row in touched[entity].values()), default=None)
    name = name or latest or next(iter(details.entities), "")
    if name not in details.entities:
        raise NotFound(f"there is no entity {show(name)}\n  {suggestion(name, details.entities, 'Entities')}")
    entity, changed = details.entities[name], touched.get(name, {})
    rows, paging = _stored_rows(details, name, at, page)
    if only_changed is None:
        only_changed = bool(changed) and paging["pages"] > 1
    if only_changed:
        newest, paging = paged(sorted(changed.values(), key=lambda row: -row.call), ROWS_A_PAGE, page)
        rows = [row.last.after or row.last.before or {} for row in newest]
    return heading_data(details) | {
        "at": at,
        "tool": details.report.calls[at - 1].tool if at else None,
        "entity": name,
        "entities": [{"name": each, "changed": len(touched.get(each, ()))} for each in details.entities],
        "only_changed": only_changed,
        "changed": len(changed),
        "deleted": sum(row.last.after is None for row in changed.values()),
        "fields": list(entity.fields),
        "rows": [_row_data(entity, row, changed.get(_key(entity, row))) for row in rows],
        "paging": paging,
    }


def _key(entity: Entity, row: Row) -> Hashable:
    return freeze([row.get(name) for name in entity.key])


def _touched(details: AttemptDetails, at: int) -> dict[str, dict[Hashable, _Touched]]:
    writes: list[tuple[int, str | None, list[Change]]] = [(c.n, None, c.changes) for c in details.report.calls[:at]]
    writes += [
        (event.after_call, event.maker, event.changes) for event in details.report.events if event.after_call <= at
    ]
    touched: dict[str, dict[Hashable, _Touched]] = defaultdict(dict)
    for call, event, changes in sorted(writes, key=lambda write: write[0]):
        for change in changes:
            rows, key = touched[change.entity], _key(details.entities[change.entity], change.key)
            rows[key] = _Touched(rows[key].start if key in rows else change.before, change, call, event)
    return dict(touched)


def _stored_rows(details: AttemptDetails, name: str, at: int, page: int) -> tuple[list[Row], Data]:
    entity = details.entities[name]
    select = details.compiled.catalog.row_select[name]
    try:
        with details.view.state_at(at) as database:
            ((total,),) = database.fetch(f"select count(*) from ({select})", [])
            part, paging = window(total, ROWS_A_PAGE, page)
            sql = f"{select} order by {', '.join(map(quote, entity.key))} limit ? offset ?"
            return [shown_row(entity, row) for row in database.fetch(sql, [ROWS_A_PAGE, part.start])], paging
    except (Fault, Undecidable) as error:
        raise StoreError(f"cannot read {name}: {error}") from None


def _row_data(entity: Entity, row: Row, touched: _Touched | None) -> Data:
    start = touched.start if touched else None
    cells = [
        {
            "value": value_text(row.get(name), field, LONGEST_TEXT),
            "was": value_text(start.get(name), field, LONGEST_TEXT)
            if start and not same_value(start.get(name), row.get(name))
            else None,
        }
        for name, field in entity.fields.items()
    ]
    if touched is None:
        return {"cells": cells, "change": None}
    op = "delete" if touched.last.after is None else "insert" if start is None else "update"
    return {"cells": cells, "change": {"op": op, "call": touched.call, "event": touched.event}}


def _details(visit: Visit) -> AttemptDetails:
    return details_of(visit.manager, visit.path["id"])


def attempt(visit: Visit) -> Data:
    return attempt_data(_details(visit), {name: visit.number(name, 1, 1) for name in _PLACES if visit.query.get(name)})


def call(visit: Visit) -> Data:
    return whole_call_data(_details(visit), int(visit.path["n"]), visit.number("page", 1, 1))


def state(visit: Visit) -> Data:
    details, rows = _details(visit), visit.choice("rows", ["all", "changed"])
    only_changed = None if rows is None else rows == "changed"
    at = visit.number("at", len(details.report.calls))
    return state_data(details, at, visit.query.get("entity"), visit.number("page", 1, 1), only_changed=only_changed)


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
