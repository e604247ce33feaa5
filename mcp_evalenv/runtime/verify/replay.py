"""Runs a stored attempt's calls again, in memory, and compares what comes of each with the log."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from evalenv_audit.evidence import CallRecord, EventRecord, RowChange
from evalenv_common.values import freeze, same_value
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.log import Log
from mcp_evalenv.runtime.log_writer import AttemptOptions, LogWriter
from mcp_evalenv.runtime.scripts import play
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
        self._again = self._attempt_before(1)

    def first_difference(self) -> str | None:
        events, messages = defaultdict(list), defaultdict(list)
        for event in self._log.events:
            events[event.after_call].append(event)
        for message in self._log.messages:
            messages[message.after_call].append(message)
        try:
            for call in self._log.calls:
                # A fault or a failed event may have come of a deadline or a full disk, and need not come again.
                events_repeat = not any(event.error for event in events[call.n])
                if _can_repeat(call):
                    if difference := self._repeat(call, events[call.n] if events_repeat else None):
                        return f"call {call.n} ({call.tool}) differs in its {difference}"
                    self.confirmed += 1
                if _can_repeat(call) and events_repeat:
                    play(self._again, [ScriptStep.saying(said.role, said.text) for said in messages[call.n]])
                elif not self._loaded_env.backend.rewindable:
                    # Its state past such a call cannot be had.
                    break
                else:
                    self._again.close()
                    self._again = self._attempt_before(call.n + 1)
        finally:
            self._again.close()
        return None

    def _attempt_before(self, n: int) -> Attempt:
        options = AttemptOptions(by_hand=self._row.by_hand)
        return Attempt(LogWriter.begin(self._loaded_env, self._row.case_id, options, self._log.before_call(n)))

    def _repeat(self, call: CallRecord, events: Sequence[EventRecord] | None) -> str | None:
        earlier_events = len(AttemptView(self._again).events)
        self._again.call(call.tool, call.sent)
        log = AttemptView(self._again)
        again = log.calls[-1]
        logged, replayed = _aspects(call, events or ()), _aspects(again, log.events[earlier_events:])
        if events is None:
            del logged["events"]
        for name, value in logged.items():
            if not same_value(value, replayed[name]):
                way, was, now = _narrowed(value, replayed[name])
                cause = f" ({again.cause})" if again.cause else ""
                return f"{name}{way}: the log has {brief(was)}, and the replay gave {brief(now)}{cause}"
        return None


def _can_repeat(call: CallRecord) -> bool:
    """Of arguments that could not be kept, the log has only a note."""
    return call.outcome != "fault" and not (call.outcome == "invalid" and isinstance(call.sent, str))


def _aspects(call: CallRecord, events: Sequence[EventRecord]) -> dict[str, Any]:
    return {
        "outcome": call.outcome,
        "arguments": call.args,
        # The wording of an invalid call's error is the harness's, and may change with its version.
        "error": call.error["code"] if call.error and call.outcome == "invalid" else call.error,
        "outage": call.shown,
        "result": call.result,
        "changes": _plain(call.changes),
        "events": [{"id": event.id, "error": event.error, "changes": _plain(event.changes)} for event in events],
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
