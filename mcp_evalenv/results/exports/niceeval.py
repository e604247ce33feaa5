"""A run in niceeval's results layout, schema 5: a snapshot for each experiment."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evalenv_audit.evidence import CallRecord, MessageRecord
from evalenv_audit.report import AuditReport
from evalenv_judge.judgment import Rubric
from mcp_evalenv.results.causes import counts
from mcp_evalenv.results.exports.scrubbing import Scrubber
from mcp_evalenv.results.exports.trajectories import ExportEntry, conversation, iso_time, user_acts
from mcp_evalenv.results.out_files import write_json
from mcp_evalenv.results.records import Experiment, Result, Run
from mcp_evalenv.results.stored_runs import RunAudits, read_trace
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.version import PRODUCER

_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"
_LONGEST_NAME = 200
# A folder of these names would lead elsewhere, or be taken for an attempt's or for the snapshot's own.
_RESERVED = re.compile(r"\.*|a\d+|sources|snapshot\.json", re.IGNORECASE)
_STATUS = {"ok": "completed", "refused": "rejected"}


def locator(experiment: str, started: str, case: str, attempt: int) -> str:
    identity = json.dumps([experiment, started, case, attempt], ensure_ascii=False, separators=(",", ":"))
    return f"@1{_base36(f'niceeval.attempt-locator.v1{chr(0)}{identity}', 7)}"


def folders(ids: Sequence[str], *, nested: bool) -> dict[str, str]:
    """Ids that would share a folder, also on a disk that ignores case, each get a suffix."""
    plain = {name: "/".join(map(_folder, name.split("/") if nested else [name])) for name in ids}
    uses = Counter(folder.lower() for folder in plain.values())
    return {name: f if uses[f.lower()] == 1 else f"{f}-{_base36(name, 8)}" for name, f in plain.items()}


def write_niceeval(manager: AttemptManager, run: Run, scrub: Scrubber, out: Path) -> None:
    started, audits = iso_time(run.started), RunAudits(manager.home, run)
    experiment_folders = folders([experiment.id for experiment in run.experiments], nested=False)
    for experiment in run.experiments:
        # Not random, so that a second export replaces the first.
        name = f"{re.sub('[:.]', '-', started)}-{_base36(f'{run.id} {experiment.id}', 4)}"
        snapshot = out / experiment_folders[experiment.id] / name
        # A carried attempt may have pinned an older rubric than the run's.
        compiled = manager.home.compile_cache.open(experiment.compiled)
        case_folders, models = folders(experiment.cases, nested=True), set[str]()
        for result in (result for result in run.results if result.experiment == experiment.id):
            folder = snapshot / case_folders[result.case] / f"a{result.trial - 1}"
            document = _result(result, started)
            if result.id:
                with manager.open(result.id) as attempt:
                    trace = read_trace(manager.home, attempt.id)
                    models |= set(trace.usage_by_model if trace else ())
                    events = _events(conversation(attempt, trace, scrub), AttemptView(attempt), result)
                    write_json(folder / "events.json", list(events))
                    assertions = _assertions(
                        audits.of(attempt, experiment.id), result, compiled.case(result.case).rubric
                    )
                    document |= {"assertions": list(assertions), "hasEvents": True}
            write_json(folder / "result.json", document)
        write_json(snapshot / "snapshot.json", _snapshot(run, experiment, models, list(compiled.manifest.cases)))


def _folder(name: str) -> str:
    folder = re.sub(r"[^A-Za-z0-9_.@-]", "_", name)[:_LONGEST_NAME]
    return f"_{folder}" if _RESERVED.fullmatch(folder) else folder


def _base36(text: str, digits: int) -> str:
    number = int.from_bytes(hashlib.sha256(text.encode()).digest())
    return "".join(_DIGITS[number // 36**place % 36] for place in reversed(range(digits)))


def _known(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _snapshot(run: Run, experiment: Experiment, models: set[str], cases: list[str]) -> dict[str, Any]:
    name, _, version = PRODUCER.partition(" ")
    flags = experiment.settings.get("flags", {})
    return _known(
        format="niceeval.results",
        schemaVersion=5,
        producer={"name": name, "version": version},
        experimentId=experiment.id,
        agent=experiment.agent,
        model=next(iter(models)) if len(models) == 1 else None,
        name=run.name,
        startedAt=iso_time(run.started),
        completedAt=None if run.finished is None else iso_time(run.finished),
        knownEvalIds=cases,
        experiment=_known(flags=flags, runs=run.runs, earlyExit=run.early_exit, budget=run.budget_usd),
    )


def _result(result: Result, started: str) -> dict[str, Any]:
    usage = result.usage and _known(
        inputTokens=result.usage.input_tokens,
        outputTokens=result.usage.output_tokens,
        cacheReadTokens=result.usage.cache_read_tokens,
        cacheWriteTokens=result.usage.cache_write_tokens,
        costUSD=result.cost_usd if result.cost_source == "measured" else None,
    )
    return _known(
        id=result.case,
        verdict=result.verdict,
        attempt=result.trial - 1,
        locator=locator(result.experiment, started, result.case, result.trial - 1),
        startedAt=None if result.started is None else iso_time(result.started),
        durationMs=round((result.seconds or 0) * 1000),
        assertions=[],
        usage=usage,
        estimatedCostUSD=result.cost_usd,
        error=(result.error or "it errored") if result.verdict == "errored" else None,
        skipReason=(result.skipped_for or "skipped") if result.verdict == "skipped" else None,
        hasEvents=False,
        hasTrace=False,
        hasSources=False,
    )


def _assertions(report: AuditReport, result: Result, rubric: Rubric) -> Iterator[dict[str, Any]]:
    for check in report.checks:
        passed, detail = check.passed, check.detail
        if report.regraded and counts(report, check) and result.verdict != "errored":
            passed = check.id not in result.failed_checks
            detail = detail if passed == check.passed else f"{report.regraded.note} {detail}"
        yield {
            "name": check.id,
            "group": check.kind,
            # The layout has no place to say that a run was strict.
            "severity": "gate" if report.strict else check.severity,
            "score": int(passed),
            "passed": passed,
            "detail": detail,
        }
    scores = result.judgment.scores if result.judgment else {}
    for question in rubric:
        if question.id in scores:
            yield _known(
                name=question.id,
                group="rubric",
                severity="soft" if question.threshold is None else "gate",
                score=scores[question.id],
                threshold=question.threshold,
                passed=scores[question.id] >= (question.threshold or 0),
                detail=question.question,
            )


def _events(moments: list[ExportEntry], view: AttemptView, result: Result) -> Iterator[dict[str, Any]]:
    acts = user_acts(view)
    for _, what in moments:
        if isinstance(what, CallRecord):
            seen, call_id = Call(what), f"call_{what.n}"
            output, status = json.loads(seen.text), _STATUS.get(seen.outcome, "failed")
            yield {"type": "action.called", "callId": call_id, "name": what.tool, "input": what.sent}
            yield {"type": "action.result", "callId": call_id, "output": output, "status": status}
        elif isinstance(what, MessageRecord):
            role = "user" if what.role == "user" else "assistant"
            yield _known(type="message", role=role, text=what.text, userActs=acts.get(id(what)))
        else:
            yield {"type": "thinking", "text": what.text}
    if result.error:
        yield {"type": "error", "message": result.error}
