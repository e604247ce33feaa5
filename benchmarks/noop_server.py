"""An MCP server on the same SDK, set up as ours is, whose one tool does nothing."""

import json
import socket
from typing import Any

import uvicorn
from mcp import types
from mcp.server import Server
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


if __name__ == "__main__":
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), flush=True)
    app = Starlette(routes=[Route("/mcp", Endpoint())], lifespan=lambda _: manager.run())
    uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, timeout_keep_alive=600)).run([listener])
