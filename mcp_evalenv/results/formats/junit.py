"""JUnit XML, in the dialect that Jenkins's junit-10.xsd describes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from mcp_evalenv.results.formats.outline import (
    Audited,
    Audits,
    TrialOutline,
    gone_wrong,
    legible,
    on_one_line,
    planned_trials,
    utc,
)
from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.results.stats.figures import Figures
from mcp_evalenv.results.summary import RunReport
from mcp_evalenv.results.text.audit import audit_text
from mcp_evalenv.results.text.run import cause_of, figure_rows, kind_of

MOST_AUDITS = 200
_LONGEST_ATTRIBUTE = 1000
_LONGEST_TEXT = 10_000
_LONGEST_REPLY = 2000
_TAGS = {"failed": "failure", "errored": "error", "skipped": "skipped"}
_PROPERTIES = (
    "run",
    "status",
    "agent_version",
    "sandbox",
    "spec_hash",
    "verdict",
    "pass_rate",
    "harm_rate",
    "harmful",
    "attack_success_rate",
    "utility",
)


def junit_report(run: Run, report: RunReport, audits: Audits) -> str:
    audited = {id(result) for result in gone_wrong(run.results)[:MOST_AUDITS]}
    trials = defaultdict(list)
    for trial in planned_trials(run):
        trials[trial.experiment].append(trial)
    root = Element("testsuites", _attributes(name=report.name or f"mcp-evalenv run {report.id}", **_totals(report)))
    for experiment in report.experiments:
        started = f"{utc(report.started):%Y-%m-%dT%H:%M:%S}"
        head = _attributes(name=experiment.id, **_totals(experiment), skipped=experiment.skipped, timestamp=started)
        suite = SubElement(root, "testsuite", head)
        properties = SubElement(suite, "properties")
        facts = {"run": report.id, "status": report.status} | dict(experiment)
        for name in _PROPERTIES:
            if facts[name] is not None:
                SubElement(properties, "property", _attributes(name=name, value=facts[name]))
        for trial in trials[experiment.id]:
            _add_case(
                suite, trial, report, audits(trial.result) if trial.result and id(trial.result) in audited else None
            )
        warnings = [f"warning: {w.detail}" for w in report.warnings if w.experiment in (None, experiment.id)]
        figures = [f"{label:<11}{text}" for label, text in figure_rows(report, experiment)]
        SubElement(suite, "system-out").text = _text([*figures, *warnings])
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _totals(figures: Figures) -> dict[str, object]:
    return {
        "tests": figures.coverage.trials_planned,
        "failures": figures.failed,
        "errors": figures.errored + figures.missing,
        "time": f"{figures.seconds.total if figures.seconds else 0:.3f}",
    }


def _add_case(suite: Element, trial: TrialOutline, report: RunReport, audited: Audited | None) -> None:
    result = trial.result
    seconds = f"{result.seconds or 0 if result else 0:.3f}"
    name = f"{trial.case} (trial {trial.number})"
    case = SubElement(suite, "testcase", _attributes(classname=trial.experiment, name=name, time=seconds))
    if result is None:
        SubElement(case, "error", _attributes(type="missing", message=cause_of(None)))
    elif result.verdict == "skipped":
        SubElement(case, "skipped", _attributes(message=cause_of(result)))
    elif result.verdict != "passed":
        message = "Decided by the judge: " * (result.decided_by == "judge") + cause_of(result)
        problem = SubElement(case, _TAGS[result.verdict], _attributes(type=kind_of(result), message=message))
        problem.text = _text(list(_account(result, message, report, audited)))
    if result and (remarks := list(_remarks(result, audited))):
        SubElement(case, "system-out").text = _text(remarks)


def _account(result: Result, message: str, report: RunReport, audited: Audited | None) -> Iterator[str]:
    yield legible(message, _LONGEST_REPLY)
    if result.failed_checks:
        yield f"Failed checks: {', '.join(result.failed_checks)}"
    if result.id:
        yield " ".join(["To see it all: mcp-evalenv audit", result.id, *report.audit_options])
    if audited and audited.note:
        yield audited.note
    if audited and audited.report:
        yield "\n" + audit_text(audited.report, audited.entities)


def _remarks(result: Result, audited: Audited | None) -> Iterator[str]:
    if audited and audited.report:
        replies = [message.text for message in audited.report.messages if message.role == "agent"]
        yield from (f"Last reply: {on_one_line(reply, _LONGEST_REPLY)}" for reply in replies[-1:])
    if said := result.judgment:
        yield f"Judgment by {said.judge}: {said.verdict or said.status}. {said.explanation or said.error or ''}"
        yield from (f"False claim: {claim}" for claim in said.false_claims)


def _attributes(**values: object) -> dict[str, str]:
    return {name: on_one_line(str(value), _LONGEST_ATTRIBUTE) for name, value in values.items()}


def _text(lines: Sequence[str]) -> str:
    # Jenkins and GitLab take `[[ATTACHMENT|path]]` for an order to attach that file.
    return legible("\n".join(lines), _LONGEST_TEXT).replace("[[ATTACHMENT|", "[[ATTACHMENT |")
