"""Runs a stored attempt's calls again, in memory, and compares what comes of each with the log."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from evalenv_audit.evidence import CallRecord, EventRecord, RowChange
from evalenv_common.values import freeze, same_value
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.late_changes import BACKEND_START
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.log import Entry, Log, in_order
from mcp_evalenv.runtime.scripts import play, step_of
from mcp_evalenv.runtime.starting import AttemptOptions, begin_log
from mcp_evalenv.runtime.verify.state import brief
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.store.attempts import AttemptRow


class Replay:
    """Runs a stored attempt's calls again, and compares them with its log.

    A fork is replayed from the case's start, with the calls that it inherited.
    """

    def __init__(self, loaded_env: LoadedEnvironment, row: AttemptRow, log: Log) -> None:
        self.confirmed = 0
        self._loaded_env, self._row, self._log = loaded_env, row, log
        self._again = self._attempt_with([])

    def first_difference(self) -> str | None:
        log, events, steps = self._log, defaultdict(list), defaultdict(list)
        for kind, n in in_order(log):
            if kind == "message":
                said = log.messages[n - 1]
                steps[said.after_call].append(ScriptStep.saying(said.role, said.text))
            elif kind == "event":
                event = log.events[n - 1]
                events[event.after_call].append(event)
                steps[event.after_call] += [step_of(event)] if event.call or event.wait else []
        try:
            for n, call in enumerate([None, *log.calls]):
                # A fault or a failed event may have come of a deadline or a full disk, and need not come again.
                events_repeat = not any(
                    event.error or (event.call and not _can_repeat(event.call)) for event in events[n]
                )
                if can_repeat := call is None or _can_repeat(call):
                    if difference := self._repeat(call, steps[n], events[n] if events_repeat else None):
                        return f"{f'call {n} ({call.tool})' if call else 'the start'} differs in its {difference}"
                    self.confirmed += call is not None
                if can_repeat and events_repeat:
                    continue
                if not self._loaded_env.backend.rewindable:
                    # Its state past such a call cannot be had.
                    break
                self._again.close()
                self._again = self._attempt_with(log.before_call(n + 1))
        finally:
            self._again.close()
        return None

    def _attempt_with(self, past: Sequence[Entry]) -> Attempt:
        options = AttemptOptions(by_hand=self._row.by_hand)
        return Attempt(begin_log(self._loaded_env, self._row.case_id, options, past))

    def _repeat(
        self, call: CallRecord | None, steps: Sequence[ScriptStep], events: Sequence[EventRecord] | None
    ) -> str | None:
        """A call, or the start, and the steps between it and the next call."""
        log = AttemptView(self._again)
        earlier_events = len(log.events)
        if call:
            self._again.call(call.tool, call.sent)
        again = log.calls[-1] if call else None
        logged, replayed = _aspects(call), _aspects(again)
        if events is not None:
            play(self._again, steps)
            logged["events"], replayed["events"] = _effects(events), _effects(log.events[earlier_events:])
        for name, value in logged.items():
            if not same_value(value, replayed[name]):
                way, was, now = _narrowed(value, replayed[name])
                cause = f" ({again.cause})" if again and again.cause else ""
                return f"{name}{way}: the log has {brief(was)}, and the replay gave {brief(now)}{cause}"
        return None


def _can_repeat(call: CallRecord) -> bool:
    """Of arguments that could not be kept, the log has only a note."""
    return call.outcome != "fault" and not (call.outcome == "invalid" and isinstance(call.sent, str))


def _effects(events: Sequence[EventRecord]) -> list[dict[str, Any]]:
    """Without what a server wrote as it started, which is logged whenever that is first seen."""
    return [
        {"id": e.id, "error": e.error, "changes": _plain(e.changes), "clock": e.waited, "call": _aspects(e.call)}
        for e in events
        if e.id != BACKEND_START
    ]


def _aspects(call: CallRecord | None) -> dict[str, Any]:
    if call is None:
        return {}
    return {
        "outcome": call.outcome,
        "arguments": call.args,
        # The wording of an invalid call's error is the harness's, and may change with its version.
        "error": call.error["code"] if call.error and call.outcome == "invalid" else call.error,
        "outage": call.shown,
        "result": call.result,
        "shown result": call.shown_result,
        "changes": _plain(call.changes),
        "clock": call.waited,
    }


def _plain(changes: Sequence[RowChange]) -> list[dict[str, Any]]:
    """By key, since an older log may have an update where a new row took a deleted row's rowid."""
    rows: dict[Hashable, dict[str, Any]] = {}
    for c in changes:
        row = rows.setdefault((c.entity, freeze(c.key)), {"entity": c.entity, "key": c.key, "before": c.before})
        row["after"] = c.after
    return [row for row in rows.values() if not same_value(row["before"], row["after"])]


def _narrowed(was: Any, now: Any) -> tuple[str, Any, Any]:
    """The way to the first part in which two values differ, and that part of each."""
    parts: list[tuple[str, Any, Any]] = []
    if isinstance(was, dict) and isinstance(now, dict) and was.keys() == now.keys():
        parts = [(f".{key}", was[key], now[key]) for key in was]
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        parts = [(f"[{index}]", *pair) for index, pair in enumerate(zip(was, now, strict=True))]
    for step, left, right in parts:
        if not same_value(left, right):
            way, left, right = _narrowed(left, right)
            return step + way, left, right
    return "", was, now
