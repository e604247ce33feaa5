"""What plays and reviews do to a spec, and the page that tells how it went."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from mcp_evalenv.authoring.case_draft import draft_case
from mcp_evalenv.authoring.spec_edits import Block, add_example, as_data, block_lines, script_of, set_reference
from mcp_evalenv.check.command import check
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.runner.regrading import regrade_run
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.loader import load_spec
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.children import in_child
from mcp_evalenv.viewer.editing import WritableFolder, editable_source, is_editable, writing
from mcp_evalenv.viewer.environments import Source, find_source, sources
from mcp_evalenv.viewer.views import Data, Visit, page

LISTED_FIELDS = {"id", "case", "experiment", "trial", "verdict", "harm", "cause", "error", "review"}
_MOST_OUTCOMES = 100
_MOST_CHANGES_LISTED = 200


class Outcomes:
    """What came of the latest changes, kept so that reloading a page repeats none."""

    def __init__(self, _: Home) -> None:
        self.kept: dict[str, Data] = {}

    def add(self, outcome: Data) -> str:
        """Gives the address of its page."""
        self.kept[name := secrets.token_hex(6)] = {"warnings": [], **outcome}
        for oldest in list(self.kept)[:-_MOST_OUTCOMES]:
            self.kept.pop(oldest, None)
        return f"/outcomes/{name}"


def id_of(home: Home, spec: str | None) -> str | None:
    return next((source.id for source in sources(home) if spec and source.spec.resolve() == Path(spec).resolve()), None)


def choices(home: Home, own: str | None) -> list[Data]:
    """The environments that may be changed, and an attempt's own if that is bundled."""
    return [
        {"id": source.id, "place": source.place, "editable": is_editable(source), "own": source.id == own}
        for source in sources(home)
        if is_editable(source) or (source.origin == "bundled" and source.id == own)
    ]


def runnable_source(home: Home, reference: str) -> Source:
    """Not one that only an imported run names."""
    source = find_source(home, reference)
    return source if source.origin == "bundled" else editable_source(home, reference)


def save_reference(visit: Visit, attempt: str, back: str) -> str:
    return _edit(visit, back, _as_reference, attempt)


def save_example(visit: Visit, attempt: str, back: str) -> str:
    name, verdict = visit.form.get("name", "").strip(), visit.form.get("verdict")
    if not name or verdict not in ("passed", "failed"):
        raise EvalEnvError("an example needs a name, and the verdict that it must get: passed or failed")
    return _edit(visit, back, _as_example, attempt, name, verdict)


def save_draft(visit: Visit, attempt: str, back: str) -> str:
    if not (name := visit.form.get("name", "").strip()):
        raise EvalEnvError("the new case needs an id")
    return _edit(visit, back, _as_case, attempt, name, visit.form.get("verdict") == "failed")


def regrade(visit: Visit, run: str) -> str:
    source = runnable_source(visit.home, visit.form.get("environment", ""))
    return visit.shared(Outcomes).add(in_child(_regraded, visit.home.path, run, source.spec))


def _edit(visit: Visit, back: str, edit: Callable[..., Data], *args: object) -> str:
    source = editable_source(visit.home, visit.form.get("environment", ""))
    with writing(source.place):
        done = in_child(_edited_and_checked, visit.home.path, source.spec, edit, args)
    return visit.shared(Outcomes).add({"environment": source.id, "back": back, **done})


def outcome(visit: Visit) -> Data:
    if not (found := visit.shared(Outcomes).kept.get(visit.path["id"])):
        raise NotFound("this page is no longer kept\n  The change that it told of stands.")
    return found


# The rest compiles, and so runs in a child.


def _edited_and_checked(home: Path, spec: Path, edit: Callable[..., Data], args: Sequence[object]) -> Data:
    manager = AttemptManager(home)
    done = edit(manager, spec, *args)
    done["file"] = done["file"].resolve().relative_to(spec.parent.resolve()).as_posix()
    try:
        return done | {"proof": check(manager.load(spec), [done["case"]]).cases[0].model_dump()}
    except EvalEnvError as error:
        return done | {"proof": None, "warnings": [*done.get("warnings", ()), f"It could not be checked: {error}"]}


def _require_inside(manager: AttemptManager, spec: Path, *paths: Path) -> None:
    for path in paths:
        if not WritableFolder(manager.home, spec.parent).holds(path):
            raise EvalEnvError(f"{path} is not among the environment's own files, so nothing was written")


def _case_of(manager: AttemptManager, spec: Path, attempt: str) -> tuple[str, AttemptView]:
    view, loaded = AttemptView(manager.open(attempt)), load_spec(spec)
    if (case := view.row.case_id) in loaded.declared("cases"):
        _require_inside(manager, spec, Path((loaded.node / "cases" / case).place.file))
    return case, view


def _as_reference(manager: AttemptManager, spec: Path, attempt: str) -> Data:
    case, view = _case_of(manager, spec, attempt)
    old = manager.load(spec).compiled.case(case).reference
    path = set_reference(manager, spec, case, script_of(view))
    replaced = old and "\n".join(block_lines(Block(reference=as_data(old))))
    return {"kind": "reference", "case": case, "file": path, "replaced": replaced}


def _as_example(manager: AttemptManager, spec: Path, attempt: str, name: str, verdict: str) -> Data:
    case, view = _case_of(manager, spec, attempt)
    return {"kind": "example", "case": case, "file": add_example(manager, spec, case, name, verdict, script_of(view))}


def _as_case(manager: AttemptManager, spec: Path, attempt: str, name: str, wrong: bool) -> Data:
    _require_inside(manager, spec, spec, spec.parent / "cases")
    path, warnings = draft_case(manager, attempt, spec, name, wrong=wrong)
    warnings = [
        text.removeprefix(f"{spec.parent}/").replace("use --wrong", "draft it as a mistake") for text in warnings
    ]
    return {"kind": "draft", "case": name, "file": path, "warnings": warnings}


def _regraded(home: Path, run: str, spec: Path) -> Data:
    new, changed, warnings = regrade_run(AttemptManager(home), run, spec)
    listed = [
        {"before": before.model_dump(include=LISTED_FIELDS), "after": after.model_dump(include=LISTED_FIELDS)}
        for before, after in changed[:_MOST_CHANGES_LISTED]
    ]
    runs = {"run": new.id, "regraded_from": new.regraded_from}
    return {"kind": "regrade", **runs, "changed": listed, "changes": len(changed), "warnings": warnings}


routes = page("/outcomes/{id}", "outcome.html", outcome)
