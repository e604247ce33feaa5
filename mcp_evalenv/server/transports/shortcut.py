"""Answers an ordinary `tools/call` over HTTP directly, as the SDK's dispatch costs more than most calls do.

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
_WITHOUT_HANDSHAKE = "2026-07-28"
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


class _Call(_Exact):
    jsonrpc: Literal["2.0"]
    id: int | str
    method: Literal["tools/call"]
    params: _Params


async def answer_plain_call(toolbox: Toolbox, request: Request, body: bytes) -> Response | None:
    try:
        call = _Call.model_validate_json(body)
    except ValidationError:
        return None
    if not _is_ordinary(request, call.params):
        return None
    result = await toolbox.call_tool(call.params.name, call.params.arguments)
    fields = result.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"result_type"})
    reply = {"jsonrpc": "2.0", "id": call.id, "result": fields | _MODERN_RESULT if call.params.meta.version else fields}
    return Response(dump_json(reply), media_type="application/json")


def _is_ordinary(request: Request, params: _Params) -> bool:
    headers, meta = dict(request.headers), params.meta
    if request.method != "POST" or len(headers) < len(request.headers):
        return False
    if headers.get("content-type") != "application/json" or headers.get("accept") not in _ACCEPTS:
        return False
    own = {name: value for name, value in headers.items() if name.startswith("mcp-")}
    if any(key.startswith(_RESERVED) for key in meta.model_extra or ()):
        return False
    if meta.version is None:
        has_envelope = bool(meta.model_fields_set & {"version", "client", "capabilities"})
        return own.pop("mcp-protocol-version", None) in _WITH_HANDSHAKE and not own and not has_envelope
    expected = {"mcp-protocol-version": _WITHOUT_HANDSHAKE, "mcp-method": "tools/call", "mcp-name": params.name}
    return meta.version == _WITHOUT_HANDSHAKE and meta.capabilities is not None and own == expected
