"""A remote server's tools, for a client that speaks only stdio."""

import json
import logging
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import pydantic
from mcp import MCPError, types

from mcp_evalenv.server.reaching import RETRY_PAUSES, Unanswered, client_settings
from mcp_evalenv.server.toolbox import error_result
from mcp_evalenv.version import __version__

R = TypeVar("R", bound=pydantic.BaseModel)

_REVISION = "2025-11-25"
_HEADERS = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": _REVISION}
_GREETING = {
    "protocolVersion": _REVISION,
    "capabilities": {},
    "clientInfo": {"name": "mcp-evalenv", "version": __version__},
}
_ERROR_FOR = {401: ("invalid", "unauthorized"), 413: ("invalid", "too_large"), 429: ("unavailable", "rate_limited")}

_logger = logging.getLogger("mcp_evalenv.server")


class RemoteToolbox:
    """The toolbox of an attempt on another server.

    It blocks the event loop, so calls reach the server one by one in the order in which they came.
    """

    def __init__(self, url: str, token: str) -> None:
        self._url = url
        self._http = httpx2.Client(**client_settings(url, token))
        self._greeting: types.InitializeResult | None = None
        self.reached = False

    def greet(self) -> types.InitializeResult:
        """Raises `MCPError`, so that no agent starts without its policy."""
        self._greeting = self._greeting or self._ask_or_fail("initialize", _GREETING, types.InitializeResult)
        return self._greeting

    @property
    def instructions(self) -> str:
        return self.greet().instructions or ""

    async def list_tools(self) -> list[types.Tool]:
        return self._ask_or_fail("tools/list", {}, types.ListToolsResult).tools

    async def call_tool(self, name: str, arguments: dict[str, Any] | None) -> types.CallToolResult:
        try:
            return self._ask("tools/call", {"name": name, "arguments": arguments}, types.CallToolResult)
        except Unanswered as failure:
            kind, code = _ERROR_FOR.get(failure.status or 0, ("fault", "server_unreachable"))
            fate = "The call may or may not have been made." if failure.maybe_done else "The call was not made."
            if kind == "fault":
                _report_lost_call()
            return error_result(kind, {"code": code, "message": f"{self._told(failure)} {fate}"})

    def _ask_or_fail(self, method: str, params: dict[str, Any], shape: type[R]) -> R:
        try:
            return self._ask(method, params, shape)
        except Unanswered as failure:
            raise MCPError(code=types.INTERNAL_ERROR, message=self._told(failure)) from None

    def _ask(self, method: str, params: dict[str, Any], shape: type[R]) -> R:
        """Each try has the same key, so the server makes a call once however often it is sent."""
        headers = _HEADERS | {"Idempotency-Key": secrets.token_hex(16)}
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        body = json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode()
        pauses, maybe_done = iter(RETRY_PAUSES), False
        while True:
            try:
                return self._post(body, headers, shape)
            except Unanswered as failure:
                maybe_done = failure.maybe_done = maybe_done or failure.maybe_done
                if not failure.may_pass or (pause := next(pauses, None)) is None:
                    raise
                time.sleep(max(pause, failure.wait))

    def _post(self, body: bytes, headers: dict[str, str], shape: type[R]) -> R:
        try:
            response = self._http.post("/mcp", content=body, headers=headers)
        except httpx2.HTTPError as error:
            raise Unanswered.from_error(error) from None
        try:
            result = shape.model_validate(response.json()["result"])
        except (ValueError, KeyError, TypeError):
            raise Unanswered.from_response(response) from None
        self.reached = True
        return result

    def _told(self, failure: Unanswered) -> str:
        refused = "refused EVALENV_TOKEN: it is wrong or expired, or its attempt is finished"
        message = f"The server at {self._url} {refused if failure.status == 401 else failure}."
        _logger.error("%s", message)
        return message


def _report_lost_call() -> None:
    """The server never saw the call, so only the report file of a run's `command` can clear the agent."""
    if path := os.environ.get("EVALENV_REPORT_FILE"):
        with suppress(OSError), Path(path).open("a", encoding="utf-8") as report:
            report.write('{"lost_call": true}\n')
