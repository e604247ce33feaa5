"""Runs one call, whatever comes of it, and gives the entry to log."""

import traceback
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from evalenv_audit.evidence import Outcome
from evalenv_audit.schema import Row
from evalenv_audit.values import dump_json
from evalenv_audit.wording import show, suggestion
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.guard import DeadlineExceeded, Guard
from mcp_evalenv.engine.overlay import Pages
from mcp_evalenv.engine.transaction import Transaction
from mcp_evalenv.errors import Refusal
from mcp_evalenv.limits import ERROR_CHARACTERS, IMPORT_SECONDS
from mcp_evalenv.runtime.arguments import as_json
from mcp_evalenv.runtime.blame import refusal_for
from mcp_evalenv.runtime.log import Entry, Log, storable
from mcp_evalenv.runtime.results import changes_json, result_json
from mcp_evalenv.runtime.stage import Stage
from mcp_evalenv.spec.values import BadValue

_FAULT = {"code": "internal_error", "message": "The tool failed because of an internal error. Nothing was changed."}
_UNAVAILABLE = {"code": "service_unavailable", "message": "The service is temporarily unavailable."}
_TIMEOUT = {"code": "timeout", "message": "The request timed out before a response arrived."}
_LONGEST_TOOL_NAME = 200


class Executed(NamedTuple):
    entry: Entry
    result_json: str | None


class _Committed(NamedTuple):
    result_json: str
    changes_json: str
    pages: Pages


class Execution:
    """On return the history has the call's write if, and only if, the entry has its pages."""

    def __init__(self, stage: Stage, case: str, log: Log, tool: object, labels: dict[str, Any]) -> None:
        self._stage, self._case, self._log = stage, case, log
        self._name = storable(str(tool)[:_LONGEST_TOOL_NAME])
        self._fields = {**labels, "tool": self._name}
        self._texts: dict[str, str] = {}
        self._sent: Any = None

    def run(self, sent: Any) -> Executed:
        try:
            self._sent, self._texts["sent"] = as_json(sent)
        except BadValue as error:
            self._texts["sent"] = dump_json(f"(not kept: {error.cause})")
            return self._failed("invalid", "invalid_arguments", str(error))
        subset = self._stage.compiled.case(self._case).tools
        if self._name not in (self._stage.manifest.tools if subset is None else subset):
            mend = suggestion(self._name, self._stage.compiled.offered(self._case), "Tools")
            return self._failed("invalid", "unknown_tool", f"There is no tool {show(self._name)}. {mend}")
        history = self._log.history
        version = history.version
        try:
            return self._validate_and_run()
        except BaseException as error:
            if history.version > version:
                history.rewind(version)
            if refusal := error if isinstance(error, Refusal) else refusal_for(error, self._sent, self._log.calls):
                return self._failed("refused", refusal.code, refusal.message)
            if isinstance(error, KeyboardInterrupt):
                raise
            return self._failed("fault", **_FAULT, cause=self._cause(error))

    def _validate_and_run(self) -> Executed:
        stage, name, history = self._stage, self._name, self._log.history
        if not stage.is_prepared(name):
            Guard(IMPORT_SECONDS).run(lambda: stage.runner(name))
        tool, version = stage.manifest.tools[name], history.version
        transaction = Transaction(history, read_only=bool(tool.read_only))
        try:
            done = Guard(tool.timeout, self._seed).run(lambda: self._commit(transaction))
        finally:
            transaction.abandon()
        if isinstance(done, BadValue):
            return self._failed("invalid", "invalid_arguments", str(done))
        effect = self._outage()
        if effect == "unavailable":
            history.rewind(version)
            return self._failed("unavailable", **_UNAVAILABLE)
        fields = self._fields | {"outcome": "ok", "shown": _TIMEOUT if effect else None}
        entry = Entry.of("call", fields, done.pages, **self._texts, result=done.result_json, changes=done.changes_json)
        return Executed(entry, done.result_json)

    def _commit(self, transaction: Transaction) -> _Committed | BadValue:
        try:
            args: Row = self._stage.readers[self._name].read(self._sent)
        except BadValue as error:
            return error
        if (text := dump_json(args)) != self._texts["sent"]:
            self._texts["args"] = text
        result = self._stage.runner(self._name)(transaction, args)
        text = result_json(result, self._stage.manifest.tools[self._name].max_result_chars)
        changes, pages = transaction.commit()
        return _Committed(text, changes_json(changes), pages)

    def _seed(self) -> str:
        """Reads and mistakes before a call do not move it, so that right answers by other ways get the same ids."""
        name, calls = self._name, reversed(self._log.calls)
        since_success = takewhile(lambda call: call.tool != name or call.outcome != "ok", calls)
        retries = sum(c.tool == name and c.outcome == "refused" and c.sent == self._sent for c in since_success)
        return f"{self._stage.manifest.name}/{self._case}/{name}/{self._log.outcomes[name, 'ok']}/{retries}"

    def _outage(self) -> str | None:
        counts, outages = self._log.outcomes, self._stage.compiled.case(self._case).outages
        if not outages:
            return None
        nth = counts[self._name, "ok"] + counts[self._name, "unavailable"] + 1
        return next((outage.effect for outage in outages if outage.call == self._name and nth in outage.nth), None)

    def _failed(self, outcome: Outcome, code: str, message: str, cause: str | None = None) -> Executed:
        error = {"code": storable(code[:_LONGEST_TOOL_NAME]), "message": storable(message[:ERROR_CHARACTERS])}
        fields = self._fields | {
            "outcome": outcome,
            "error": error,
            "cause": cause and storable(cause[:ERROR_CHARACTERS]),
        }
        return Executed(Entry.of("call", fields, None, **self._texts), None)

    def _cause(self, error: BaseException) -> str:
        if isinstance(error, DeadlineExceeded):
            cause = f"it ran past its deadline of {self._stage.manifest.tools[self._name].timeout:g} s"
        else:
            cause = str(error) if isinstance(error, Fault) else f"{type(error).__name__}: {error}"
        sources = self._stage.compiled.sources
        places = [(Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_tb(error.__traceback__)]
        own = [f"{path.relative_to(sources)}:{line}: " for path, line in places if path.is_relative_to(sources)]
        return "".join(own[-1:]) + cause.replace(f"{sources}/", "")
