"""The plain JSON routes, for agents that have `curl` and no MCP client."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from evalenv_common.json import load_json
from mcp_evalenv.limits import ARGUMENT_DEPTH
from mcp_evalenv.runtime.arguments import Unreadable
from mcp_evalenv.runtime.call import plain_reply
from mcp_evalenv.server.auth import TokenAuth
from mcp_evalenv.server.rejections import read_body, unauthorized
from mcp_evalenv.server.toolbox import AttemptToolbox


def plain_routes(auth: TokenAuth) -> list[Route]:
    def admit(request: Request) -> AttemptToolbox:
        toolbox = auth.admit(request)
        if toolbox.attempt.id != request.path_params["id"]:
            raise unauthorized()
        return toolbox

    async def list_tools(request: Request) -> Response:
        tools = admit(request).attempt.tools
        return JSONResponse(
            {"tools": [{key: t[key] for key in ("name", "description", "input_schema")} for t in tools]}
        )

    async def call_tool(request: Request) -> Response:
        toolbox = admit(request)
        call = await toolbox.call(request.path_params["tool"], arguments_in(await read_body(request)))
        return Response(plain_reply(call), media_type="application/json")

    return [
        Route("/attempts/{id}/tools", list_tools),
        Route("/attempts/{id}/tools/{tool:path}", call_tool, methods=["POST"]),
    ]


def arguments_in(body: bytes) -> Any:
    """The route names the tool, so a body that cannot be read is still a call: an invalid one."""
    try:
        text = body.decode("utf-8-sig")
        return load_json(text) if text.strip() else None
    except UnicodeDecodeError:
        return Unreadable("the arguments are not UTF-8 text")
    except RecursionError:
        return Unreadable(f"the arguments are nested deeper than the limit of {ARGUMENT_DEPTH} levels")
    except ValueError as error:
        # What follows a semicolon is advice for Python programmers.
        return Unreadable(f"the arguments are not JSON: {str(error).partition(';')[0]}")
