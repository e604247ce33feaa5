"""Reads a JSON-RPC message, and words the reply to one that is malformed.

The SDK leaves some of those unanswered on stdio, and logs a traceback for each on SSE.
"""

import json
import re
from typing import Any

import pydantic
import pydantic_core
from mcp import types

from mcp_evalenv.limits import MEGABYTE

REQUEST_BYTES = 4 * MEGABYTE
TOO_LARGE = f"The request is larger than the limit of {REQUEST_BYTES // MEGABYTE} MiB."
BATCH_REVISION = "2025-03-26"
"""The only revision of MCP that has batches."""

_LONGEST_BATCH = 100
_NOT_A_MESSAGE = (
    'Invalid request: send one JSON-RPC object with "jsonrpc": "2.0", a string or an integer as "id", '
    'a string as "method" and an object as "params".'
)
_ID = rb'"id"\s*:\s*(-?[1-9]\d{0,17}|0|"[\w.:-]{1,100}")\s*'
_ID_BEFORE_PARAMS = re.compile(rb'\s*\{(?:\s*"\w+"\s*:\s*"[^"\\]*"\s*,)*\s*' + _ID + rb",")
_ID_AFTER_PARAMS = re.compile(rb",\s*" + _ID + rb'(?:,\s*"\w+"\s*:\s*"[^"\\]*"\s*)*\}\s*$')


class Malformed(Exception):
    """A JSON-RPC message that cannot be read, with the error to reply with."""

    def __init__(self, code: int, message: str, request_id: types.RequestId | None = None) -> None:
        self.reply = types.JSONRPCError(jsonrpc="2.0", id=request_id, error=types.ErrorData(code=code, message=message))


def read_message(raw: bytes) -> types.JSONRPCMessage:
    """Raises `Malformed`."""
    try:
        data = pydantic_core.from_json(raw)
    except ValueError as error:
        raise Malformed(types.PARSE_ERROR, f"Parse error: {error}", _id_in(raw)) from None
    try:
        if _is_request(data):
            return types.JSONRPCRequest.model_validate(data, by_name=False)
        return types.jsonrpc_message_adapter.validate_python(data, by_name=False)
    except pydantic.ValidationError:
        raise Malformed(types.INVALID_REQUEST, _NOT_A_MESSAGE, _id_in(raw)) from None


def split_batch(raw: bytes) -> list[bytes] | None:
    """Its messages, if it is a batch of up to 100 that are all well-formed. `read_message` refuses any other list."""
    try:
        data = pydantic_core.from_json(raw) if raw.lstrip().startswith(b"[") else []
        parts = [pydantic_core.to_json(message) for message in data] if len(data) <= _LONGEST_BATCH else []
        for part in parts:
            read_message(part)
    except (ValueError, Malformed):
        return None
    return parts or None


def asks_for_batches(message: types.JSONRPCMessage) -> bool:
    """Whether it opens a session in the revision that has them."""
    is_opening = isinstance(message, types.JSONRPCRequest) and message.method == "initialize"
    return is_opening and (getattr(message, "params", None) or {}).get("protocolVersion") == BATCH_REVISION


def message_text(message: types.JSONRPCMessage) -> str:
    return message.model_dump_json(by_alias=True, exclude_unset=True)


def id_at_either_end(start: bytes, end: bytes) -> types.RequestId | None:
    """The id of a request that cannot be parsed whole. Without it, the client would wait for its reply forever."""
    found = _ID_BEFORE_PARAMS.match(start[:300]) or _ID_AFTER_PARAMS.search(end[-300:])
    return json.loads(found[1]) if found else None


def _is_request(data: Any) -> bool:
    """Some clients give their notifications an id of null."""
    if not (isinstance(data, dict) and "id" in data and "method" in data):
        return False
    return data["id"] is not None or not str(data["method"]).startswith("notifications/")


def _id_in(raw: bytes) -> types.RequestId | None:
    try:
        data = json.loads(raw.decode(errors="replace"))
    except (ValueError, RecursionError):
        return id_at_either_end(raw, raw)
    found = data["id"] if _is_request(data) else None
    return found if type(found) is int or (isinstance(found, str) and found.isprintable()) else None
