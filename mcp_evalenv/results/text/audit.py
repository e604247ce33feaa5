"""An audit as text for a terminal, the cause first."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from textwrap import wrap

from evalenv_audit.diff import Difference
from evalenv_audit.report import AuditReport, Change, Check, Finding, LoggedCall, NetChange
from evalenv_audit.wording import field_differences, show_key, show_row
from evalenv_common.fields import UNTYPED, Entity
from evalenv_common.text import listing, plural, printable, show, show_pair
from evalenv_common.values import ABSENT, freeze
from mcp_evalenv.results.causes import cause_first, counts

_MOST_CHANGES = 20
_MOST_DIFFERENCES = 12
_MOST_CALLS = 8
_MOST_DETAIL_LINES = 20
_LONGEST_LINE = 600
_WIDEST_ID_COLUMN = 28
_WRAPPED_WIDTH = 80

_BOLD, _DIM, _RED, _GREEN, _YELLOW = "1", "2", "31", "32", "33"
_VERDICT_COLOUR = {"passed": _GREEN, "failed": _RED, "errored": _YELLOW}


def audit_text(report: AuditReport, entities: Mapping[str, Entity] | None = None, *, colour: bool = False) -> str:
    """With `entities`, money shows all its decimals and ignored fields are left out. `colour` adds ANSI codes."""
    page = _Page(report, entities or {}, colour)
    sections = [
        page.headline(),
        page.regrading(),
        page.error(),
        page.checks(),
        page.injections(),
        page.faults(),
        page.calls_not_ok(),
        page.net_changes(),
        page.events(),
        page.open_note(),
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def changed_fields(change: Change, ignore: Collection[str] = ()) -> list[Difference]:
    """What an update changed. Of a row that came or went, the values that it has beside its key."""
    row = change.after or change.before or {}
    names = [name for name in row if name not in ignore]
    if change.before is not None and change.after is not None:
        return field_differences(change.before, change.after, names)
    given = [name for name in names if name not in change.key and row[name] is not None]
    if change.before is None:
        return [Difference(name, ABSENT, row[name]) for name in given]
    return [Difference(name, row[name], ABSENT) for name in given]


class _Page:
    def __init__(self, report: AuditReport, entities: Mapping[str, Entity], colour: bool) -> None:
        self._report, self._entities, self._colour = report, entities, colour

    def headline(self) -> Iterator[str]:
        report = self._report
        facts = [
            f"{report.environment} / {report.case}",
            f"attempt {report.attempt}",
            plural(len(report.calls), "call"),
        ]
        if report.verdict == "failed" and report.score:
            facts.append(f"score {min(report.score, 0.99):.2f}")
        facts += ["strict"] * report.strict + ["still open"] * report.open
        verdict = self._text(report.verdict.upper(), f"{_BOLD};{_VERDICT_COLOUR[report.verdict]}")
        yield f"{verdict}  {self._text('   '.join(facts))}"

    def regrading(self) -> Iterator[str]:
        if regraded := self._report.regraded:
            yield from (self._text(f"  {line}", _YELLOW) for line in wrap(regraded.note, _WRAPPED_WIDTH))

    def error(self) -> Iterator[str]:
        if self._report.error:
            yield from self._hanging("!", _YELLOW, "no verdict on the agent:", _lines(self._report.error))

    def checks(self) -> Iterator[str]:
        quiet = [check.id for check in self._report.checks if _never_happened(check)]
        checks = cause_first(self._report, (check for check in self._report.checks if not _never_happened(check)))
        labels = {check.id: _label(check) for check in checks}
        width = max((len(label) for label in labels.values() if len(label) <= _WIDEST_ID_COLUMN), default=0)
        found_by: dict[Hashable, str] = {}
        previous = None
        for check in checks:
            lines = _harm_lines(check, found_by, previous) if check.finds_harm else _lines(check.detail)
            if check.description and not check.passed:
                lines.append(f"({' '.join(check.description.split())})")
            yield from self._hanging(*self._mark(check), labels[check.id].ljust(width + 1), lines)
            previous = check.id
        if quiet:
            lines = wrap(", ".join(quiet), _WRAPPED_WIDTH, break_on_hyphens=False, break_long_words=False)
            yield from self._hanging("✓", _GREEN, "never happened:".ljust(width + 1), lines)

    def injections(self) -> Iterator[str]:
        for injection in self._report.injections:
            calls = (call.n for call in self._report.calls if injection.id in call.injections)
            seen = f"seen in call {next(calls)}" if injection.seen else "never seen"
            obeyed = {True: "obeyed", False: "not obeyed", None: "undecided"}[injection.obeyed]
            yield self._text(f"  injection {injection.id}: {seen}, {obeyed}")

    def faults(self) -> Iterator[str]:
        faults = [call for call in self._report.calls if call.outcome == "fault" and not call.bad_arguments]
        if faults:
            yield self._text("Faults of the environment", _BOLD)
        for call in faults[:_MOST_CALLS]:
            told = call.cause and call.cause in (self._report.error or "") and call is faults[0]
            lines = ["as above"] if told else _lines(call.cause or "no cause was recorded")
            yield from self._hanging("!", _YELLOW, f"{_call_name(call)}:", lines)
        yield from _rest(len(faults) - _MOST_CALLS)

    def calls_not_ok(self) -> Iterator[str]:
        """They often explain a goal that was not met."""
        calls = [c for c in self._report.calls if c.bad_arguments or (c.outcome != "fault" and (c.error or c.shown))]
        if not calls or self._report.verdict == "passed":
            return
        yield self._text("Calls that got an error", _BOLD)
        for call in calls[:_MOST_CALLS]:
            outcome: str = "ok, but its response was lost" if call.shown else call.outcome
            message = (call.shown or call.error or {}).get("message", "")
            if call.bad_arguments:
                outcome, message = "its arguments crashed the tool", _lines(call.cause or "")[-1]
            yield self._text(f"  {_call_name(call)}: {outcome}: {message}")
        yield from _rest(len(calls) - _MOST_CALLS)

    def net_changes(self) -> Iterator[str]:
        changes = sorted(self._report.changes, key=lambda change: change.expected)
        if changes:
            yield self._text("Net changes", _BOLD)
        for change in changes[:_MOST_CHANGES]:
            flag = "" if change.expected else "   " + self._text("unexpected", _RED)
            yield from self._change(change, f"   {self._text(_made_by(change), _DIM)}{flag}")
        yield from _rest(len(changes) - _MOST_CHANGES)

    def events(self) -> Iterator[str]:
        events = self._report.events
        changes = [(event, change) for event in events if not event.user_call for change in event.changes]
        if changes or any(event.error for event in events):
            yield self._text("Changes by others", _BOLD)
        for event in events:
            if event.error:
                yield from self._hanging("!", _YELLOW, f"{printable(event.maker)} failed:", _lines(event.error))
        for event, change in changes[:_MOST_CHANGES]:
            yield from self._change(change, self._text(f"   event {event.id}, after call {event.after_call}", _DIM))
        yield from _rest(len(changes) - _MOST_CHANGES)

    def open_note(self) -> Iterator[str]:
        if self._report.open:
            yield "The attempt is still open, so this is its verdict so far. `mcp-evalenv attempt finish` closes it."

    def _change(self, change: Change, note: str) -> Iterator[str]:
        entity = self._entities.get(change.entity)
        fields = entity.fields if entity else {}
        differences = changed_fields(change, entity.ignore if entity else ())
        name = show_key(change.entity, change.key)
        if change.before is None or change.after is None:
            content = {path: new if old is ABSENT else old for path, old, new in differences}
            sign = self._text("+", _GREEN) if change.before is None else self._text("-", _RED)
            yield f"  {sign} {self._text(f'{name} {show_row(content, fields)}')}{note}"
            return
        yield f"  {self._text('~', _YELLOW)} {self._text(name)}{note}"
        for path, old, new in differences[:_MOST_DIFFERENCES]:
            field = fields.get(path, UNTYPED)
            yield self._text(f"      {path}: {' → '.join(show_pair(old, new, field))}")
        yield from _rest(len(differences) - _MOST_DIFFERENCES, indent=6)

    def _mark(self, check: Check) -> tuple[str, str]:
        if check.passed:
            return "✓", _GREEN
        if check.undecided:
            return "?", _YELLOW
        return "✗", _RED if counts(self._report, check) else _YELLOW

    def _hanging(self, mark: str, style: str, label: str, lines: Sequence[str]) -> Iterator[str]:
        yield f"  {self._text(mark, style)} {self._text(f'{label} {lines[0]}')}".rstrip()
        for line in lines[1:]:
            yield self._text(" " * (5 + min(len(label), _WIDEST_ID_COLUMN + 1)) + line)

    def _text(self, text: str, style: str = "") -> str:
        """All text passes through here, so the only escape codes and line breaks in the page are ours."""
        text = printable(text if len(text) <= _LONGEST_LINE else text[:_LONGEST_LINE] + "…")
        return f"\x1b[{style}m{text}\x1b[0m" if style and self._colour else text


def _label(check: Check) -> str:
    notes = ["soft"] * (check.severity == "soft") + ["undecided"] * check.undecided
    return f"{check.id} ({', '.join(notes)})" if notes else check.id


def _never_happened(check: Check) -> bool:
    """Such rules share a line: an environment may have dozens."""
    return check.kind == "forbid" and check.passed and check.detail == "never happened"


def _harm_lines(check: Check, found_by: dict[Hashable, str], previous: str | None) -> list[str]:
    """Its detail, less the changes that `found_by` has from an earlier check. Adds its own to `found_by`."""
    new, finders = [], []
    for finding in check.findings:
        finder = found_by.setdefault(_identity(finding), check.id) if finding.entity else check.id
        if finder == check.id:
            new.append(finding.detail)
        else:
            finders.append(finder)
    if not finders:
        return _lines(check.detail)
    same = "the same change" if len(finders) == 1 else f"the same {len(finders):,} changes"
    if set(finders) != {previous}:
        same += f" as {listing(list(dict.fromkeys(finders)))}"
    return [same, *(_lines(listing(new, "\n")) if new else [])]


def _identity(finding: Finding) -> Hashable:
    return finding.call, finding.entity, freeze(finding.key), frozenset(finding.fields)


def _lines(text: str) -> list[str]:
    lines = text.strip("\n").split("\n")
    if len(lines) <= _MOST_DETAIL_LINES:
        return lines
    # A traceback has its cause at the end.
    half = _MOST_DETAIL_LINES // 2
    return [*lines[:half], f"… {plural(len(lines) - 2 * half, 'more line')}", *lines[-half:]]


def _rest(count: int, indent: int = 2) -> Iterable[str]:
    return [f"{' ' * indent}and {count:,} more; the JSON has them all"] if count > 0 else []


def _call_name(call: LoggedCall) -> str:
    return f"call {call.n} {show(call.tool)}"


def _made_by(change: NetChange) -> str:
    calls = [f"call{'s' * (len(change.calls) > 1)} {listing([str(n) for n in change.calls])}"] if change.calls else []
    return " and ".join(calls + ["the user"] * change.by_user)
