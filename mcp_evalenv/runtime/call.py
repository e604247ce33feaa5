"""A call as the agent saw it."""

from copy import deepcopy
from functools import cached_property
from typing import Any

from evalenv_audit.evidence import CallRecord, Outcome
from evalenv_common.json import dump_json, load_json
from mcp_evalenv.backends.results import reply_text


class CallError(dict[str, str]):
    """A call's error as `{"code": …, "message": …}`, whose two values are attributes as well."""

    @property
    def code(self) -> str:
        return self["code"]

    @property
    def message(self) -> str:
        return self["message"]


class Call:
    """What an agent gets back. It holds nothing that the agent may not see."""

    def __init__(self, record: CallRecord, result_json: str | None = None) -> None:
        error = record.shown or record.error
        self.n: int = record.n
        self.tool: str = record.tool
        self.outcome: Outcome = "unavailable" if record.shown else record.outcome
        self.error: CallError | None = CallError(error) if error else None
        self._result_json = "null" if error else result_json or dump_json(record.shown_result or record.result)
        self._reply = record.reply

    @property
    def reply(self) -> dict[str, Any] | None:
        """The whole result, with `content` and any `structuredContent`, from an MCP server that is the backend."""
        return deepcopy(self._reply)

    @cached_property
    def result(self) -> Any:
        """JSON data if the outcome is `ok`, else None."""
        return load_json(self._result_json)

    @property
    def text(self) -> str:
        """The JSON text that an MCP client gets: the result, or `{"error": {kind, code, message}}`.

        From an MCP server as the backend, it is the text of the server's own reply.
        """
        if self._reply is not None:
            return reply_text(self._reply)
        return dump_json({"error": {"kind": self.outcome, **self.error}}) if self.error else self._result_json

    def __repr__(self) -> str:
        return f"<Call {self.n} {self.tool} {self.outcome}: {self.text[:200]}>"


def plain_reply(call: Call) -> str:
    """The JSON text of the plain HTTP route and of the `call` command."""
    if (reply := call.reply) is not None:
        answer = {"error": call.error} if call.error else {"result": call.result}
        return dump_json({"outcome": call.outcome, **answer, "content": reply.get("content", [])})
    if call.error:
        return dump_json({"outcome": call.outcome, "error": call.error})
    return f'{{"outcome":"ok","result":{call.text}}}'
