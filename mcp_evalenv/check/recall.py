"""Spares a case's scripts the calls that they have in common. Most differ from the reference in one step."""

import json
from collections.abc import Hashable
from typing import Any

from mcp_evalenv.runtime.attempt import Attempt, journal_of
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.runtime.log import Entry

Recall = dict[Hashable, tuple[int, list[Entry]]]
"""By a call and the earlier calls that bear on it: a number for that pair, and what the call added to the log."""


class RecallingPlayer:
    """Plays on a new attempt in memory, and takes from `recall` each call that has run in the same circumstances.

    What a call does follows from its arguments, the writes before it, and how often its tool has served or has been
    sent the same, by which outages and random numbers are counted. An event may wait for anything, so with events every
    earlier step counts.
    """

    def __init__(self, attempt: Attempt, recall: Recall, *, has_events: bool) -> None:
        self._attempt, self._recall, self._has_events = attempt, recall, has_events
        self._state: Hashable = None
        self._can_recall = True
        """Not once a call has left state that the log does not hold, as in a handler's variables."""

    def call(self, tool: str, args: Any = None) -> Call:
        if not self._can_recall:
            return self._attempt.call(tool, args)
        log, sent = journal_of(self._attempt).log, {} if args is None else args
        own = (call for call in log.calls if call.tool == tool)
        counted = tuple(call.outcome for call in own if call.outcome in ("ok", "unavailable") or call.sent == sent)
        key = self._state, counted, tool, json.dumps(args, default=repr)
        if key in self._recall:
            for entry in self._recall[key][1]:
                log.adopt(entry)
            call = Call(log.calls[-1])
        else:
            known = len(log.entries)
            call = self._attempt.call(tool, args)
            if journal_of(self._attempt).has_own_state:
                self._can_recall = False
                return call
            self._recall[key] = len(self._recall), log.entries[known:]
        number, entries = self._recall[key]
        if self._has_events or any(entry.pages for entry in entries):
            self._state = number
        return call

    def say(self, text: str) -> None:
        self._attempt.say(text)
        self._note("say", text)

    def aside(self, text: str) -> None:
        self._attempt.aside(text)
        self._note("aside", text)

    def hear(self, text: str) -> None:
        self._attempt.hear(text)
        self._note("hear", text)

    def _note(self, *message: str) -> None:
        if self._has_events:
            self._state = self._state, *message
