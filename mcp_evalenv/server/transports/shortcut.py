"""Answers an ordinary `tools/call` directly, as the SDK's dispatch costs more than most calls do.

Whatever is unusual in any way is left to the SDK. A test checks that the two give the same answers.
"""

from typing import Any, Literal

from mcp import types
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from evalenv_common.json import dump_json
from mcp_evalenv.server.transports.protocol import SERVER_NAME, Toolbox
from mcp_evalenv.version import __version__

_WITH_HANDSHAKE = (None, "2025-03-26", "2025-06-18", "2025-11-25")
WITHOUT_HANDSHAKE = "2026-07-28"
_RESERVED = "io.modelcontextprotocol/"
_ACCEPTS = {"application/json, text/event-stream", "text/event-stream, application/json"}
_MODERN_RESULT = {
    "resultType": "complete",
    "_meta": {f"{_RESERVED}serverInfo": {"name": SERVER_NAME, "version": __version__}},
}


class _Exact(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Meta(_Exact):
    model_config = ConfigDict(extra="allow")

    version: str | None = Field(default=None, alias="io.modelcontextprotocol/protocolVersion")
    client: types.Implementation | None = Field(default=None, alias="io.modelcontextprotocol/clientInfo")
    capabilities: types.ClientCapabilities | None = Field(
        default=None, alias="io.modelcontextprotocol/clientCapabilities"
    )
    progress: int | str | None = Field(default=None, alias="progressToken")


class _Params(_Exact):
    name: str = Field(pattern="^[a-z][a-z0-9_]*$")
    arguments: dict[str, Any] | None = None
    meta: _Meta = Field(default=_Meta(), alias="_meta")


class PlainCall(_Exact):
    """A `tools/call` with nothing unusual in it."""

    jsonrpc: Literal["2.0"]
    id: int | str
    method: Literal["tools/call"]
    params: _Params

    async def answer(self, toolbox: Toolbox) -> str:
        result = await toolbox.call_tool(self.params.name, self.params.arguments)
        fields = result.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"result_type"})
        modern = _MODERN_RESULT if self.params.meta.version else {}
        return dump_json({"jsonrpc": "2.0", "id": self.id, "result": fields | modern})


def plain_call(body: bytes, revision: str | None) -> PlainCall | None:
    """`revision` is the one that the connection speaks."""
    try:
        call = PlainCall.model_validate_json(body)
    except ValidationError:
        return None
    meta = call.params.meta
    if any(key.startswith(_RESERVED) for key in meta.model_extra or ()):
        return None
    if revision == WITHOUT_HANDSHAKE:
        return call if meta.version == revision and meta.capabilities is not None else None
    has_envelope = bool(meta.model_fields_set & {"version", "client", "capabilities"})
    return call if revision in _WITH_HANDSHAKE and not has_envelope else None


async def answer_plain_call(toolbox: Toolbox, request: Request, body: bytes) -> Response | None:
    headers = dict(request.headers.items())
    if request.method != "POST" or len(headers) < len(request.headers):
        return None
    if headers.get("content-type") != "application/json" or headers.get("accept") not in _ACCEPTS:
        return None
    own = {name: value for name, value in headers.items() if name.startswith("mcp-")}
    if (call := plain_call(body, own.pop("mcp-protocol-version", None))) is None:
        return None
    if own != ({"mcp-method": "tools/call", "mcp-name": call.params.name} if call.params.meta.version else {}):
        return None
    return Response(await call.answer(toolbox), media_type="application/json")
