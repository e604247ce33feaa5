"""The MCP server that every transport runs. It knows toolboxes, and nothing of attempts."""

import os
from collections.abc import Callable
from typing import Any, Protocol

from mcp import types
from mcp.server import Server
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from starlette.requests import Request

from mcp_evalenv.compiler.offered_schemas import with_constraints_in_words
from mcp_evalenv.server.clients import CLIENT_HEADER, CLIENT_VARIABLE
from mcp_evalenv.version import __version__

SERVER_NAME = "mcp-evalenv"
Context = ServerRequestContext[Any, Any]

# The handshake of the older revisions, and its stand-in since 2026-07-28.
_GREETINGS = ("initialize", "server/discover")


class Toolbox(Protocol):
    """The tools and the instructions that a transport offers to one client."""

    @property
    def instructions(self) -> str: ...

    async def list_tools(self) -> list[types.Tool]: ...

    async def call_tool(self, name: str, arguments: dict[str, Any] | None) -> types.CallToolResult: ...


def mcp_server(toolbox_for: Callable[[Request | None], Toolbox]) -> Server[Any]:
    """One server for any number of clients. `toolbox_for` gets each message's HTTP request, or None on stdio."""

    async def list_tools(context: Context, _: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        tools = await toolbox_for(context.request).list_tools()
        if _is_codex(context.request):
            tools = [
                tool.model_copy(update={"input_schema": with_constraints_in_words(tool.input_schema)}) for tool in tools
            ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        return await toolbox_for(context.request).call_tool(params.name, params.arguments)

    async def add_instructions(ctx: Context, call_next: CallNext) -> HandlerResult:
        result = await call_next(ctx)
        # Codex would give its model the policy a second time, as the description of the tools' namespace.
        if ctx.method not in _GREETINGS or not isinstance(result, dict) or _is_codex(ctx.request):
            return result
        instructions = toolbox_for(ctx.request).instructions
        return result | {"instructions": instructions} if instructions else result

    server: Server[Any] = Server(
        SERVER_NAME,
        version=__version__,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        # Without this the SDK lists all the tools before each call.
        get_tool_input_schema=lambda _: None,
    )
    # This takes the place of the SDK's tracing, which nothing here collects.
    server.middleware[:] = [add_instructions]
    return server


def _is_codex(request: Request | None) -> bool:
    return (request.headers.get(CLIENT_HEADER) if request is not None else os.environ.get(CLIENT_VARIABLE)) == "codex"


def text_result(text: str, *, is_error: bool = False) -> types.CallToolResult:
    """One text block and no structured twin, since clients disagree on which of the two a model gets."""
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=is_error)
