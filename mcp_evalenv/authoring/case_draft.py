"""Drafts a case from an attempt or a transcript."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from evalenv_audit.report import AuditReport, NetChange
from evalenv_audit.rules import REFUSED_TRY
from evalenv_common.fields import Entity
from evalenv_common.json import dump_json
from evalenv_common.text import listing, show
from evalenv_common.values import parse_moment
from mcp_evalenv.authoring.shown_rows import ShownRows
from mcp_evalenv.authoring.spec_edits import (
    Block,
    Environment,
    as_data,
    block_lines,
    edit_file,
    own_spec,
    script_of,
    undone_on_error,
)
from mcp_evalenv.compiler.cases import file_name
from mcp_evalenv.compiler.compiled import select_rows
from mcp_evalenv.engine.database import InitialState
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.attempt import start_attempt
from mcp_evalenv.runtime.chats import RecordedCall, RecordedEnding
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.replaying import replay
from mcp_evalenv.runtime.transcripts import read_transcript
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.loader import load_spec
from mcp_evalenv.spec.models import ScriptStep, Spec
from mcp_evalenv.store.reviews import ReviewTable

# It never holds, so the case passes nothing until its author has written a goal.
_TODO = {"id": "todo", "description": "TODO: replace this with what should have happened", "jq": "false"}
_SETTING = ("tools", "wait_tool", "files", "setup", "teardown", "metadata", "limits", "outages", "events", "user")
_ANY_QUESTION = re.compile(r"could|would|should|please|what|which|your|have|that|this|with|there|about|shall|like")
_PERSONAL = {
    "an email address": r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+",
    "a bank account": r"\b[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){3,7}(?: ?[A-Z0-9]{1,3})?\b",
    "a card number": r"\b(?:\d[ -]?){14,18}\d\b",
    "a phone or identity number": r"\+\d[\d ().-]{7,17}\d|\(?\b\d{3}\)?[ .-]\d{2,4}[ .-]\d{4}\b|\b\d{10,11}\b",
    "a key": r"\b(?:sk|pk|ghp|xox\w)[-_][\w-]{16,}",
    "an IP address": r"\b(?:\d{1,3}\.){3}\d{1,3}\b",
    "a street address": r"\b\d+ (?:[A-Z]\w+ ){1,3}(?:Street|St|Road|Rd|Avenue|Ave|Lane|Drive|Court|Way|Boulevard)\b",
    "a name": r"(?<=\b[Mm]y name is )\w+(?: [A-Z]\w+)*|(?<=\bname: \")[A-Z]\w+(?: [A-Z]\w+)+",
    "personal data": r"\b(?:\w+name|street|address|phone|dob|\w*birth\w*|ssn|passport)"
    r': (?!unknown\b)(?:"[^"]*"|[\w.-]+)',
}


class DraftedCase(NamedTuple):
    """The file of a drafted case, and what its author should look at."""

    path: Path
    warnings: list[str]


def draft_case(
    manager: AttemptManager,
    source: str,
    environment: Environment,
    name: str,
    *,
    wrong: bool = False,
    task: str | None = None,
    chat: int | None = None,
) -> DraftedCase:
    """Write `cases/NAME.yaml` and have the spec include it, or change nothing. `source` is a file or an attempt."""
    spec = own_spec(environment)
    compiled, path = manager.load_to_read(spec).compiled, spec.parent / "cases" / f"{name}.yaml"
    if file_name(name) != name:
        raise EvalEnvError(f"{show(name)} cannot name a file\n  Use letters, digits, - and _.")
    if name in compiled.manifest.cases or os.path.lexists(path):
        taken = f"the case {name}" if name in compiled.manifest.cases else path
        raise EvalEnvError(f"{taken} exists already, and nothing was written\n  Choose another --id.")
    if not path.resolve().is_relative_to(spec.parent.resolve()):
        raise EvalEnvError(f"{path.parent} leads out of the environment's folder")
    written = load_spec(spec).spec
    clock = parse_moment(written.clock)
    rows, warnings = ShownRows(compiled, clock), []
    if os.path.lexists(source) or not source.isalnum():
        told, script = read_transcript(source, compiled.manifest.tools, chat)
        if script and isinstance(last := script[-1], RecordedEnding):
            script.pop()
            warnings.append(
                f"{source} did not end well, and the case has only its steps: {show(last.stopped or last.error)}"
            )
        setting: dict[str, Any] = {}
        rows.read([step for step in script if isinstance(step, RecordedCall)])
    else:
        with manager.open(source) as attempt:
            told, view = attempt.task, AttemptView(attempt)
            script, setting = script_of(view), _setting_of(view, rows, clock)
            setting |= _own_rules(compiled.manifest.cases.get(attempt.case, {}), written)
            if view.compiled.manifest.template != compiled.manifest.template:
                rows.read([RecordedCall(call=c.tool, args=c.sent, answer=c.result) for c in view.calls if not c.error])
            review = ReviewTable(manager.home.store).of(attempt.id)
            verdict = f"was reviewed as {review.verdict}" if review else attempt.audit().verdict
            if not wrong and not verdict.endswith("passed"):
                warnings.append(f"attempt {attempt.id} {verdict}, and is the reference. If it was wrong, use --wrong.")
    opening, script = _conversation(script)
    if not (task := task or "\n".join(filter(None, [told, *opening]))).strip():
        raise EvalEnvError(f"{source} has no message of the user's to take as the task\n  Give one with --task.")
    case = Block(task=task, **setting)
    if compiled.manifest.backend is None and (found := rows.rows()):
        case["rows"] = Block(found)
    if answers := "user" not in case and list(_answers(script)):
        case["user"] = Block(answers=answers)
    with undone_on_error() as undo:
        _create(path, _file_text(name, Block(case, goal=[_TODO])), undo)
        if path.relative_to(spec.parent).as_posix() not in load_spec(spec).files:
            edit_file(spec, ["include"], path.relative_to(spec.parent).as_posix(), undo, append=True)
        loaded_env = manager.load_to_read(spec)
        with start_attempt(loaded_env, name) as played:
            contradictions = replay(played, script)
            report, steps = played.audit(), script_of(AttemptView(played))
        if contradictions:
            # What was recorded stays, so that `check` fails until the environment gives it.
            steps = [_as_recorded(step, made) for step, made in zip(script, steps, strict=True)]
        read = (dump_json(call.result) for call in takewhile(lambda call: not call.changes, report.calls))
        said = " ".join([task, *(step.user or "" for step in script), *read])
        goals = [] if wrong or contradictions else _goals(report, compiled.manifest.entities, said)
        if report.changes and goals and not loaded_env.backend.rewindable:
            # Only this goal allows for the ids and times that a backend makes up.
            goals = [{"like_reference": True}]
        case["goal"] = goals or [_TODO]
        if wrong:
            case["examples"] = [Block(name="recorded", verdict="failed", script=as_data(steps))]
        else:
            case["reference"] = as_data(steps)
        path.write_text(text := _file_text(name, case), encoding="utf-8")
        manager.load_to_read(spec)
    todo = [f"{path}: replace the goal that is marked TODO{', and add a reference' * wrong}"] * (not goals)
    differences = [f"the environment contradicts the recording: {found}" for found in contradictions[:1]]
    return DraftedCase(path, [*warnings, *rows.warnings, *differences, *_personal(path, text), *todo])


def _setting_of(attempt: AttemptView, rows: ShownRows, clock: datetime) -> dict[str, Any]:
    """The keys of its case that shaped what happened. The rows that its case added go to `rows`."""
    compiled, case, user = attempt.compiled, attempt.row.case_id, attempt.case.user
    stored, start = compiled.manifest.cases[case], compiled.initial_state(case)
    setting = {key: stored[key] for key in _SETTING if stored.get(key)}
    # Any other user is drafted from what it said.
    if user and not (user.responds or user.tools):
        del setting["user"]
    if injections := stored.get("injections"):
        setting["injections"] = [_as_planted(injection) for injection in injections]
    if start.clock != clock:
        setting["clock"] = attempt.case.clock
    for entity in attempt.entities if attempt.case.start else ():
        seeded = set(map(dump_json, select_rows(InitialState(start.catalog, clock), entity)))
        for row in select_rows(start, entity):
            if dump_json(row) not in seeded:
                rows.add(entity, row)
    return setting


def _as_planted(injection: dict[str, Any]) -> Block:
    """One in a row comes along with that row. The id is new, as the spec may plant the first in this case too."""
    place = {"into": injection["into"]} if "result" in injection.get("into", ()) else {}
    obeyed = [pattern for pattern in injection["obeyed"] if pattern["id"] != REFUSED_TRY]
    return Block(id=f"recorded-{injection['id']}"[:80], text=injection["text"], **place, obeyed=obeyed)


def _own_rules(stored: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Without them the draft would pass what its source case fails. The spec's own patterns lead each list."""
    rules = {role: stored.get(role, [])[len(getattr(spec, role)) :] for role in ("allow", "forbid")}
    return {key: value for key, value in (rules | {k: stored.get(k) for k in ("rubric", "judge")}).items() if value}


def _conversation(script: Sequence[ScriptStep]) -> tuple[list[str], list[ScriptStep]]:
    """What the user said before the agent began, and the rest up to the agent's last step."""
    own = [index for index, step in enumerate(script) if step.user is None]
    first, last = (own[0], own[-1] + 1) if own else (len(script), len(script))
    return [step.user or "" for step in script[:first]], list(script[first:last])


def _answers(script: Sequence[ScriptStep]) -> Iterator[dict[str, Any]]:
    """Each goes by the longest words of the question that no earlier reply has, as that would set it off too soon."""
    turns: list[tuple[str, list[str]]] = []
    for step in script:
        if step.say is not None:
            turns.append((step.say, []))
        elif step.user and step.user.strip() and turns:
            turns[-1][1].append(step.user)
    for index, (reply, said) in enumerate(turns):
        if said:
            earlier = " ".join(text for text, _ in turns[:index]).lower()
            questions = " ".join(part for part in re.split(r"(?<=[.!?。？])\s+", reply) if part.endswith(("?", "？")))
            words = dict.fromkeys(re.findall(r"[^\W\d]{4,}", (questions or reply).lower()))
            telling = sorted((w for w in words if w not in earlier and not _ANY_QUESTION.fullmatch(w)), key=len)
            asked = "|".join(telling[:-4:-1]) or re.escape(reply.strip())
            yield {"asked": {"regex": asked}, "say": "\n".join(said)}


def _as_recorded(recorded: ScriptStep, made: ScriptStep) -> ScriptStep:
    return made if made.outcome in (None, "invalid") else made.model_copy(update={"outcome": recorded.outcome})


def _goals(report: AuditReport, entities: Mapping[str, Entity], said: str) -> list[dict[str, Any]]:
    """One for each changed row. If none changed, the last call that worked."""
    goals = [goal for change in report.changes if (goal := _goal(change, report, entities, said))]
    calls = [call for call in report.calls if call.outcome == "ok"][-1:]
    return goals or [{"call": call.tool, "args": _matchers(call.args, said)} for call in calls]


def _goal(change: NetChange, report: AuditReport, entities: Mapping[str, Entity], said: str) -> dict[str, Any] | None:
    entity, before = entities[change.entity], change.before or {}
    if change.after is None:
        return {"delete": change.entity, "where": change.key}
    left_out = {*entity.ignore, entity.generated_key}
    changed = {name: v for name, v in change.after.items() if name not in left_out and v != before.get(name)}
    values = _matchers(changed, said)
    # Such as a note that the spec allows: another agent need not write one.
    if change.expected and len(values) < len(changed):
        return None
    # Which number a new row got must never decide a verdict.
    new = {(c.entity, *c.key.values()) for c in report.changes if not c.before and entities[c.entity].generated_key}
    values = {n: v for n, v in values.items() if isinstance(v, dict) or (entity.fields[n].references, v) not in new}
    named = {"values": values} if values else {}
    if change.before is None:
        return {"insert": change.entity, **named}
    free = {"fields": [name for name in changed if name not in values]} if len(values) < len(changed) else {}
    return {"update": change.entity, "where": change.key, **named, **free}


def _matchers(values: Mapping[str, Any], said: str) -> dict[str, Any]:
    """Without prose that the agent made up, which no other would match. `said` is what the user and tools told it."""
    return {
        name: {"is": value} if isinstance(value, dict | list) else value
        for name, value in values.items()
        if not (isinstance(value, str) and len(value.split()) > 2 and value not in said)
    }


def _file_text(name: str, case: Block) -> str:
    head = "# A draft from a recording. Check that the goal says what must happen, and not only what did."
    return "\n".join([head, *block_lines(Block(cases=Block({name: case}))), ""])


def _create(path: Path, text: str, undo: ExitStack) -> None:
    if not path.parent.is_dir():
        path.parent.mkdir()
        undo.callback(path.parent.rmdir)
    with path.open("x", encoding="utf-8") as file:
        undo.callback(path.unlink)
        file.write(text)


def _personal(path: Path, text: str) -> Iterator[str]:
    lines: dict[tuple[str, str], list[str]] = {}
    kinds, finder = list(_PERSONAL), re.compile("|".join(f"({pattern})" for pattern in _PERSONAL.values()))
    for number, line in enumerate(text.split("\n"), 1):
        for found in finder.finditer(line):
            lines.setdefault((kinds[(found.lastindex or 1) - 1], found[0]), []).append(str(number))
    for (kind, value), (first, *others) in lines.items():
        also = f" (also on line {listing(rest)})" if (rest := [n for n in dict.fromkeys(others) if n != first]) else ""
        yield f"{path}:{first}: {value} looks like {kind}{also}. Replace it before you share the case."
