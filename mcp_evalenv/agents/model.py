"""`model:PROVIDER:NAME`: a bare model in a plain tool loop over MCP."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, cast

import httpx2
import mcp
import pydantic
from mcp.client.streamable_http import streamable_http_client

from evalenv_common.json import dump_json, load_json
from evalenv_common.llm.chat import (
    ContextOverflow,
    Entry,
    ModelError,
    ModelSetupError,
    ModelTool,
    ModelToolCall,
    ModelToolResult,
    Reply,
)
from evalenv_common.llm.models import ModelOptions, connect
from evalenv_common.tasks import first_error
from evalenv_common.text import plural
from mcp_evalenv.agents.base import AgentError, AgentStopped, Briefing, Trace, Turn, cut_off, overflow
from mcp_evalenv.agents.settings import AgentSettings, checking
from mcp_evalenv.backends.results import reply_text
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.server.reaching import Unanswered, client_settings
from mcp_evalenv.version import __version__

if TYPE_CHECKING:
    from evalenv_common.llm.connection import Connection

# Past these, MCP itself would fail, and the model's mistake would look like ours.
_LONGEST_CALL_BYTES = 3_000_000
_DEEPEST_CALL = 100


class _Options(ModelOptions):
    max_steps: pydantic.PositiveInt = 100


class ModelAgent:
    """The agent `model:`, a model that calls the tools in a loop."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def check(self) -> str:
        # Unlike `read_options`, this quotes no value, which may be a key.
        with checking(_Options, self._settings.options) as (options, _):
            self._options = options
        if not self._settings.argument:
            raise EvalEnvError("the agent model needs a model, as in model:anthropic:NAME or model:openai:NAME")
        try:
            self._model = options.load(self._settings.argument, self._settings.reasoning_effort)
        except ModelSetupError as error:
            raise EvalEnvError(str(error)) from None
        return f"mcp-evalenv {__version__}, pydantic-ai {version('pydantic-ai-slim')}, {self._model.api}"

    @asynccontextmanager
    async def session(self, briefing: Briefing) -> AsyncIterator[Turn]:
        briefing.trace.details["api"] = self._model.api
        async with _tool_server(briefing) as server, connect(self._model) as connection:
            tools = [ModelTool(t.name, t.description or "", t.input_schema) for t in (await server.list_tools()).tools]
            briefing.trace.tools_offered = [tool.name for tool in tools]
            yield _Loop(TracedModel(connection, briefing.trace), server, tools, briefing, self._options.max_steps).turn


@asynccontextmanager
async def _tool_server(briefing: Briefing) -> AsyncIterator[mcp.Client]:
    settings = client_settings(briefing.url, briefing.token)
    settings["timeout"] = None
    # Without TLS, a proxy from the environment would see the token.
    settings["trust_env"] &= briefing.url.startswith("https")
    try:
        async with (
            httpx2.AsyncClient(**settings) as http,
            mcp.Client(streamable_http_client(briefing.mcp_url, http_client=http)) as server,
        ):
            yield server
    except* httpx2.HTTPError as errors:
        failure = Unanswered.from_error(cast(httpx2.HTTPError, first_error(errors)))
        raise AgentError(f"the server at {briefing.url} {failure}", retry=failure.may_pass) from None


class TracedModel:
    """Notes in a trace what each request used, and why one failed."""

    def __init__(self, connection: "Connection", trace: Trace) -> None:
        self._connection, self._trace = connection, trace

    async def request(self, system: str, history: Sequence[Entry], tools: Sequence[ModelTool] = ()) -> Reply:
        trace, model, asked = self._trace, self._connection.model.id, time.monotonic()
        try:
            reply = await self._connection.request(system, history, tools)
        except ModelError as error:
            trace.event("log", error.detail or str(error))
            raise
        except asyncio.CancelledError:
            trace.details["unanswered_seconds"] = round(time.monotonic() - asked, 3)
            raise
        if reply.served_by:
            trace.details["served_by"] = reply.served_by
        trace.add_request(model, reply.usage)
        return reply


class _Loop:
    def __init__(
        self, model: TracedModel, server: mcp.Client, tools: list[ModelTool], briefing: Briefing, most_steps: int
    ) -> None:
        self._model, self._server, self._tools, self._most_steps = model, server, tools, most_steps
        self._briefing, self._trace = briefing, briefing.trace
        self._history: list[Entry] = []

    async def turn(self, message: str) -> str:
        self._history.append(message)
        for _ in range(self._most_steps):
            reply = await self._step()
            self._history.append(reply)
            if not reply.calls:
                return reply.text
            for call in reply.calls:
                self._trace.event("tool_call", call.arguments, call.name)
                result = await self._call(call)
                self._trace.event("tool_result", result.text, call.name)
                self._history.append(result)
        raise AgentStopped(f"it had not replied after {plural(self._most_steps, 'step')} (max_steps)")

    async def _step(self) -> Reply:
        try:
            reply = await self._model.request(self._briefing.policy, self._history, self._tools)
        except ContextOverflow:
            raise overflow(has_answered=len(self._history) > 1) from None
        except ModelError as error:
            raise AgentError(str(error), retry=error.retry) from None
        if reply.thinking:
            self._trace.event("thinking", reply.thinking)
        if reply.text and (reply.calls or reply.cut):
            self._trace.event("text", reply.text)
            self._briefing.aside(reply.text)
        if reply.cut:
            raise cut_off()
        return reply

    async def _call(self, call: ModelToolCall) -> ModelToolResult:
        try:
            arguments = _arguments_of(call)
        except ValueError as error:
            problem = {"kind": "invalid", "code": "invalid_arguments", "message": f"The arguments {error}."}
            return ModelToolResult(call, dump_json({"error": problem}), is_error=True)
        try:
            result = await self._server.call_tool(call.name, arguments)
        except mcp.MCPError as error:
            raise AgentError(f"a call to the tool server failed: {error}") from None
        text = reply_text(result.model_dump(mode="json", by_alias=True, exclude_none=True))
        images = tuple((block.mime_type, block.data) for block in result.content if block.type == "image")
        return ModelToolResult(call, text, result.is_error, images)


def _arguments_of(call: ModelToolCall) -> dict[str, Any]:
    try:
        arguments = load_json(call.arguments)
        # A lone surrogate and an infinite number both parse, but cannot be sent.
        size = len(json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, RecursionError):
        raise ValueError("are not valid JSON") from None
    if not isinstance(arguments, dict):
        raise ValueError("must be a JSON object")
    if size > _LONGEST_CALL_BYTES or _nests_past(arguments, _DEEPEST_CALL):
        raise ValueError("are too long, or nested too deeply")
    return arguments


def _nests_past(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_past(item, levels - 1) for item in inner)
