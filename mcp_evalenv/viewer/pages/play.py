"""A play: an attempt in which a person acts as the agent."""

import json
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from evalenv_common.json import load_json
from evalenv_common.text import plural, show
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.results.stored_runs import read_plan
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer import spec_changes
from mcp_evalenv.viewer.attempt_details import trials_of
from mcp_evalenv.viewer.play_host import PlayHost, Plays
from mcp_evalenv.viewer.views import Data, Visit, action, page

_STEP_FIELDS = ("call", "args", "by", "say", "aside", "user", "wait")
_LAST_PAGE = 10**9


def start(visit: Visit) -> str:
    source, case = spec_changes.runnable_source(visit.home, visit.path["id"]), visit.form.get("case", "")
    return f"/plays/{visit.shared(PlayHost).ask(Plays.start, source.spec.absolute(), case, _labels(source.id))}"


def start_before(visit: Visit) -> str:
    row, given = visit.home.attempts.find(visit.path["id"]), visit.form.get("call", "")
    calls = len(AttemptView(visit.manager.open(row.id)).evidence().record.calls)
    if given not in map(str, range(1, calls + 2)):
        raise EvalEnvError(f"cannot start before call {show(given)}: attempt {row.id} has {plural(calls, 'call')}")
    labels = _labels(_environment_of(visit.home, row))
    return f"/plays/{visit.shared(PlayHost).ask(Plays.fork, row.id, int(given) - 1, labels)}"


def _labels(environment: str | None) -> Data:
    """A label goes into archives, so it has the environment's id and not its path."""
    return {"play": environment, "agent": "played in the viewer"}


def _environment_of(home: Home, row: AttemptRow) -> str | None:
    for run, result in trials_of(home, row.id)[:1]:
        spec = next(e.source for e in read_plan(home.runs.find(run)).experiments if e.id == result.experiment)
        return spec_changes.id_of(home, spec)
    environment: str | None = json.loads(row.labels).get("play")
    return environment


def _play(visit: Visit) -> AttemptRow:
    """No other attempt takes steps from here: an agent may be at work in it."""
    row = visit.home.attempts.find(visit.path["id"])
    if "play" not in json.loads(row.labels):
        raise NotFound(f"attempt {row.id} is no play\n  Start one from any of its calls, on its page.")
    return row


def view(visit: Visit) -> Data:
    row = _play(visit)
    data = visit.shared(PlayHost).ask(Plays.show, row.id, visit.number("page", _LAST_PAGE, 1))
    return {**data, "environments": spec_changes.choices(visit.home, json.loads(row.labels)["play"])}


def step(visit: Visit) -> str:
    row = _play(visit)
    fields: dict[str, Any] = {
        name: visit.form[name].replace("\r\n", "\n") for name in _STEP_FIELDS if name in visit.form
    }
    try:
        if "call" in fields:
            fields["args"] = load_json(fields.get("args") or "{}")
        taken = ScriptStep.model_validate(fields)
    except ValidationError as error:
        raise EvalEnvError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    except (ValueError, RecursionError) as error:
        raise EvalEnvError(f"the arguments are not JSON: {error}") from None
    visit.shared(PlayHost).ask(Plays.take, row.id, taken)
    return f"/plays/{row.id}"


def finish(visit: Visit) -> str:
    visit.shared(PlayHost).ask(Plays.finish, (row := _play(visit)).id)
    return f"/plays/{row.id}"


def save_reference(visit: Visit) -> str:
    row = _play(visit)
    if not visit.form.get("anyway") and visit.shared(PlayHost).ask(Plays.show, row.id, 1)["audit_verdict"] != "passed":
        raise HTTPException(409, "This play does not pass, so it was not saved.\nTick the box to save it anyway.")
    return spec_changes.save_reference(visit, row.id, f"/plays/{row.id}")


def save_example(visit: Visit) -> str:
    row = _play(visit)
    return spec_changes.save_example(visit, row.id, f"/plays/{row.id}")


routes = [
    *action("/environments/{id}/play", start),
    *action("/attempts/{id}/play", start_before),
    *page("/plays/{id}", "play.html", view),
    *action("/plays/{id}/steps", step),
    *action("/plays/{id}/finish", finish),
    *action("/plays/{id}/reference", save_reference),
    *action("/plays/{id}/example", save_example),
]
