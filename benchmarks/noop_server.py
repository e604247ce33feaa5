"""An MCP server on the same SDK, set up as ours is, whose tools do nothing. It serves HTTP, or with `stdio` that."""

import json
import socket
import sys
from typing import Any

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.routing import Route


async def list_tools(*_: Any) -> types.ListToolsResult:
    names = ("find_orders", "get_order", "refund_order")
    return types.ListToolsResult(tools=[types.Tool(name=name, input_schema={"type": "object"}) for name in names])


async def call_tool(*_: Any) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(type="text", text="{}")])


server: Server[Any] = Server(
    "noop", on_list_tools=list_tools, on_call_tool=call_tool, get_tool_input_schema=lambda _: None
)
server.middleware.clear()
manager = StreamableHTTPSessionManager(server, stateless=True, json_response=True)


class Endpoint:
    async def __call__(self, *arguments: Any) -> None:
        await manager.handle_request(*arguments)


async def serve_stdio() -> None:
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http() -> None:
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), flush=True)
    app = Starlette(routes=[Route("/mcp", Endpoint())], lifespan=lambda _: manager.run())
    uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_keep_alive=600)).run([listener])


if __name__ == "__main__":
    if sys.argv[1:] == ["stdio"]:
        anyio.run(serve_stdio)
    else:
        serve_http()
