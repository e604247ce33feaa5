"""Takes one call from the agent's arguments, through the hooks and the backend, to the entry that logs it."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from operator import is_
from typing import Any, NamedTuple

from evalenv_audit.evidence import Outcome
from evalenv_common.deadlines import DeadlineExceeded, WouldBlock, before_waiting
from evalenv_common.fields import Row
from evalenv_common.json import dump_json
from evalenv_common.text import show, suggestion
from mcp_evalenv.backends.base import BackendSession, Observation, ToolRequest, ToolResult
from mcp_evalenv.backends.results import cause_of, changes_json
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.failures import Fault, TooLong
from mcp_evalenv.engine.transaction import copy_changes
from mcp_evalenv.errors import Refusal
from mcp_evalenv.limits import CALL_CHARACTERS_PER_ATTEMPT, CALLS_PER_ATTEMPT, ERROR_CHARACTERS
from mcp_evalenv.runtime.arguments import as_json
from mcp_evalenv.runtime.blame import refusal_for
from mcp_evalenv.runtime.hooks import Hook, LostResponse, Proceed, Unavailable
from mcp_evalenv.runtime.late_changes import log_observation
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.log import Entry, Log, storable
from mcp_evalenv.spec.values import BadValue

_FAULT = "The tool failed because of an internal error."
_TIMEOUT = {"code": "timeout", "message": "The request timed out before a response arrived."}
_LONGEST_TOOL_NAME = 200


class Executed(NamedTuple):
    """A call's entry, with what its caller needs before it is logged."""

    entry: Entry
    outcome: Outcome
    sent: Any
    result_json: str | None = None


class Execution:
    """One call. On return the history has its write if, and only if, the entry has its pages."""

    def __init__(
        self,
        loaded_env: LoadedEnvironment,
        case: str,
        log: Log,
        session: Callable[[], BackendSession],
        hooks: Sequence[Hook],
        cancelled: threading.Event,
    ) -> None:
        self._loaded_env, self._case, self._log = loaded_env, case, log
        self._session, self._hooks, self._cancelled = session, hooks, cancelled
        self._version = log.history.version
        self._name = ""
        self._sent: Any = None
        self._fields: dict[str, Any] = {}
        self._texts: dict[str, str] = {}

    def run(self, tool: object, sent: Any, labels: dict[str, Any]) -> Executed:
        self._name = self._loaded_env.own_name(storable(str(tool)[:_LONGEST_TOOL_NAME]))
        self._fields = {**labels, "tool": self._name}
        if "actor" not in labels and (reason := self._past_a_cap()):
            self._fields["stopped"], self._texts["sent"] = reason, dump_json("(not kept: past the cap on calls)")
            return self._failed("invalid", "too_many_calls", "There were too many calls, and no more are taken.")
        try:
            self._sent, self._texts["sent"] = as_json(sent)
        except BadValue as error:
            self._texts["sent"] = dump_json(f"(not kept: {error.cause})")
            return self._failed("invalid", "invalid_arguments", str(error))
        case = self._loaded_env.compiled.case(self._case)
        subset = case.user_tools if "actor" in labels else case.tools
        if self._name not in (self._loaded_env.manifest.tools if subset is None else subset):
            offered = [tool["name"] for tool in self._loaded_env.tool_definitions(self._case)]
            mend = suggestion(self._name, case.user_tools if "actor" in labels else offered, "Tools")
            return self._failed("invalid", "unknown_tool", f"There is no tool {show(self._name)}. {mend}")
        try:
            return self._validate_and_run()
        except BaseException as error:
            self._rewind()
            if isinstance(error, KeyboardInterrupt | WouldBlock):
                raise
            return self._failed_with(error)

    def _past_a_cap(self) -> str | None:
        """The caps stop an agent that loops. They yield to a case that allows more calls."""
        log = self._log
        if log.call_count >= CALLS_PER_ATTEMPT:
            reason = f"it made more than {log.call_count:,} calls"
        elif log.call_characters > CALL_CHARACTERS_PER_ATTEMPT:
            reason = f"its {log.call_count:,} calls had more than {CALL_CHARACTERS_PER_ATTEMPT:,} characters in all"
        else:
            return None
        return None if log.call_count < (self._loaded_env.compiled.case(self._case).limits.calls or 0) else reason

    def _validate_and_run(self) -> Executed:
        timeout = self._loaded_env.manifest.tools[self._name].timeout
        scope = CallScope(timeout, self._seed, self._cancelled, self._log.waited)
        try:
            args = self._loaded_env.readers[self._name].read(self._sent, scope)
        except BadValue as error:
            return self._failed("invalid", "invalid_arguments", str(error))
        if not _is_unchanged(args, self._sent) and (text := dump_json(args)) != self._texts["sent"]:
            self._texts["args"] = text
        proceed: Proceed = self._call_backend
        for hook in reversed(self._hooks):
            proceed = partial(hook.around, proceed)
        result = proceed(ToolRequest(self._name, self._sent, args, scope, self._log.history))
        is_lost = isinstance(result.failure, LostResponse)
        if result.reply_json and isinstance(result.failure, Refusal | None):
            self._texts["reply"] = result.reply_json
        if result.failure is not None and not is_lost:
            if self._loaded_env.backend.rewindable:
                self._rewind()
            elif result.changes:
                self._texts["changes"] = changes_json(result.changes)
            return self._failed_with(result.failure)
        self._fields |= {"outcome": "ok", "shown": _TIMEOUT if is_lost else None}
        texts = {**self._texts, "result": result.result_json, "changes": changes_json(result.changes)}
        if result.shown_json:
            texts["shown_result"] = result.shown_json
        return Executed(self._entry(texts), "ok", self._sent, result.shown_json or result.result_json)

    def _call_backend(self, request: ToolRequest) -> ToolResult:
        if self._loaded_env.backend.rewindable:
            result = self._session().call(request)
        else:
            before_waiting()
            session = self._session()
            # What a backend writes as it starts has an entry of its own.
            self._version = request.history.version
            result = session.call(request)
            result = self._copied(result)
        length, most = len(result.result_json), self._loaded_env.manifest.tools[self._name].max_result_chars
        # A server's result reaches the agent as it would without us, however long it is.
        if length > most and result.reply_json is None:
            cause = f"the result has {length:,} characters, and clients silently cut one of over {most:,}"
            return result._replace(failure=TooLong(f"{cause}; return less, or raise the tool's max_result_chars"))
        return result

    def _copied(self, result: ToolResult) -> ToolResult:
        """The changes were made, so the log has them if it can. Unless the history does too, nothing may pass."""
        kept = result._replace(changes=())
        try:
            changes_json(result.changes)
            kept = result
            copy_changes(self._log.history, result.changes)
        except Exception as error:
            cause = f"its changes do not fit the entities: {error}"
            log_observation(self._log, Observation(broken=cause), self._fields["at"])
            return kept._replace(failure=Fault(cause))
        return result

    def _seed(self) -> str:
        """Reads and mistakes before a call do not move it, so that right answers by other ways get the same ids."""
        name, calls = self._name, reversed(self._log.calls)
        since_success = takewhile(lambda call: call.tool != name or call.outcome != "ok", calls)
        retries = sum(c.tool == name and c.outcome == "refused" and c.sent == self._sent for c in since_success)
        case = self._loaded_env.compiled.clean_name(self._case)
        return f"{self._loaded_env.manifest.name}/{case}/{name}/{self._log.outcomes[name, 'ok']}/{retries}"

    def _rewind(self) -> None:
        if self._log.history.version > self._version:
            self._log.history.rewind(self._version)

    def _failed_with(self, error: BaseException) -> Executed:
        if isinstance(error, Unavailable):
            return self._failed("unavailable", "service_unavailable", "The service is temporarily unavailable.")
        if refusal := error if isinstance(error, Refusal) else refusal_for(error, self._sent, self._log.calls):
            return self._failed("refused", refusal.code, refusal.message)
        words = None
        if isinstance(error, DeadlineExceeded):
            seconds = self._loaded_env.manifest.tools[self._name].timeout
            is_cut_off = self._cancelled.is_set()
            words = (
                "it still ran when its attempt ended" if is_cut_off else f"it ran past its deadline of {seconds:g} s"
            )
        message = _FAULT if "changes" in self._texts else f"{_FAULT} Nothing was changed."
        return self._failed(
            "fault", "internal_error", message, cause_of(error, self._loaded_env.compiled.sources, words)
        )

    def _failed(self, outcome: Outcome, code: str, message: str, cause: str | None = None) -> Executed:
        error = {"code": storable(code[:_LONGEST_TOOL_NAME]), "message": storable(message[:ERROR_CHARACTERS])}
        self._fields |= {"outcome": outcome, "error": error, "cause": cause and storable(cause[:ERROR_CHARACTERS])}
        return Executed(self._entry(self._texts), outcome, self._sent)

    def _entry(self, texts: dict[str, str]) -> Entry:
        history = self._log.history
        pages = history.writes[-1] if history.version > self._version else None
        return Entry.of("event" if "actor" in self._fields else "call", self._fields, pages, texts)


def _is_unchanged(args: Row, sent: Row) -> bool:
    return [*args] == [*sent] and all(map(is_, args.values(), sent.values()))
