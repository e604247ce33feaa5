"""An attempt's tools, as every transport offers them."""

import logging
from collections.abc import Callable
from typing import Any

from mcp import types

from evalenv_audit.values import dump_json
from mcp_evalenv.errors import AttemptFinished, EvalEnvError
from mcp_evalenv.limits import RESULT_CHARACTERS
from mcp_evalenv.runtime.attempt import Attempt, journal_of
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.server.protocol import text_result

OnFailure = Callable[[Attempt, Exception], None]
"""Told of a call that the harness could not run or store. The attempt's log cannot show such a call."""

NEUTRAL_ERROR = {"code": "internal_error", "message": "The call failed because of an internal error."}
_FINISHED = {"code": "attempt_finished", "message": "This attempt is finished, and its tools take no more calls."}

_logger = logging.getLogger("mcp_evalenv.server")


class HarnessFailed(Exception):
    """The operator has been told the cause. The agent gets `NEUTRAL_ERROR`."""


def tell_operator(what: str, error: Exception) -> None:
    """Only a bug of ours comes with a traceback."""
    _logger.error("%s: %s", what, error, exc_info=None if isinstance(error, EvalEnvError) else error)


class AttemptToolbox:
    def __init__(self, attempt: Attempt, on_failure: OnFailure | None = None) -> None:
        self.attempt = attempt
        self._on_failure = on_failure

    def call(self, tool: str, args: Any, idempotency_key: str | None = None) -> Call:
        """Raises `AttemptFinished` or `HarnessFailed`.

        It blocks the event loop on purpose: a second busy thread would slow SQLite a hundredfold, and only on the main
        thread can a deadline interrupt a handler's system call.
        """
        try:
            return self.attempt.call(tool, args, idempotency_key=idempotency_key)
        except AttemptFinished:
            raise
        except Exception as error:
            tell_operator(f"a call to attempt {self.attempt.id} was lost", error)
            if self._on_failure:
                self._on_failure(self.attempt, error)
            raise HarnessFailed from None

    @property
    def instructions(self) -> str:
        return self.attempt.policy

    async def list_tools(self) -> list[types.Tool]:
        specs = journal_of(self.attempt).stage.manifest.tools
        return [_mcp_tool(tool, specs[tool["name"]].max_result_chars) for tool in self.attempt.tools]

    async def call_tool(self, name: str, arguments: dict[str, Any] | None) -> types.CallToolResult:
        try:
            call = self.call(name, arguments)
        except AttemptFinished as error:
            _logger.warning("%s", error)
            return _error_result("invalid", _FINISHED)
        except HarnessFailed:
            return _error_result("fault", NEUTRAL_ERROR)
        return text_result(call.text, is_error=call.outcome != "ok")


def _mcp_tool(tool: dict[str, Any], longest_result: int) -> types.Tool:
    return types.Tool(
        name=tool["name"],
        description=tool["description"],
        input_schema=tool["input_schema"],
        annotations=types.ToolAnnotations(read_only_hint=tool["read_only"]),
        _meta={"anthropic/maxResultSizeChars": longest_result} if longest_result > RESULT_CHARACTERS else None,
    )


def _error_result(kind: str, error: dict[str, str]) -> types.CallToolResult:
    return text_result(dump_json({"error": {"kind": kind, **error}}), is_error=True)
