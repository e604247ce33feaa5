"""The routes on which a run takes in its agents' spans: OTLP over HTTP, as protobuf and as JSON."""

import asyncio
import zlib
from collections.abc import Sequence
from typing import Protocol

from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from mcp_evalenv.limits import OTLP_REQUEST_BYTES, OTLP_REQUESTS_A_SECOND
from mcp_evalenv.runtime.otlp import BadExport, Span, spans_in_json, spans_in_protobuf
from mcp_evalenv.server.auth import bearer_token
from mcp_evalenv.server.rejections import EXCEPTION_HANDLERS, Rejected, limit_body, read_body, too_many
from mcp_evalenv.server.visits import Visits

_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_READERS = {_JSON: spans_in_json, _PROTOBUF: spans_in_protobuf}
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class SpanSink(Protocol):
    """Knows a run's open attempts by their trace ids. A request's bearer token is one, or says nothing."""

    def is_open(self, trace_id: str) -> bool: ...

    def deliver(self, spans: Sequence[Span], sender: str | None) -> int:
        """Gives the number that no attempt took."""

    def note_refusal(self, sender: str, cause: str) -> None: ...


def otlp_app(sink: SpanSink) -> Starlette:
    visits = Visits()

    async def traces(request: Request) -> Response:
        sender = token if sink.is_open(token := bearer_token(request)) else None
        try:
            if wait := visits.count(sender or "", OTLP_REQUESTS_A_SECOND):
                raise too_many(f"The rate of exports is limited to {OTLP_REQUESTS_A_SECOND:,} a second.", wait)
            spans = await _spans_in(request)
        except Rejected as refusal:
            # An exporter repeats only a request that was past the rate.
            if sender and refusal.status != 429:
                sink.note_refusal(sender, refusal.message)
            return _answer(request, Status(message=refusal.message), refusal)
        answer = ExportTraceServiceResponse()
        if rejected := sink.deliver(spans, sender):
            answer.partial_success.rejected_spans = rejected
            answer.partial_success.error_message = "They are of no open attempt, or past its limit on spans."
        return _answer(request, answer)

    async def discard(request: Request) -> Response:
        """One variable sets the endpoint for every signal, and an exporter complains of a 404."""
        return _answer(request, ExportTraceServiceResponse())

    routes = {"/v1/traces": traces, "/v1/metrics": discard, "/v1/logs": discard}
    return Starlette(
        routes=[Route(path, handler, methods=["POST"]) for path, handler in routes.items()],
        exception_handlers={ClientDisconnect: EXCEPTION_HANDLERS[ClientDisconnect]},
    )


async def _spans_in(request: Request) -> list[Span]:
    if not (read := _READERS.get(_content_type(request))):
        raise Rejected(415, "wrong_type", f"The Content-Type must be {_PROTOBUF} or {_JSON}.")
    limit_body(request, OTLP_REQUEST_BYTES)
    body = await read_body(request)
    try:
        if request.headers.get("content-encoding", "identity") != "identity":
            body = (stream := zlib.decompressobj(_GZIP_OR_ZLIB)).decompress(body, OTLP_REQUEST_BYTES + 1)
            if len(body) > OTLP_REQUEST_BYTES:
                raise Rejected(413, "too_large", f"It unpacks to more than the limit of {OTLP_REQUEST_BYTES:,} bytes.")
            if not stream.eof or stream.unused_data:
                raise BadExport("it is not one whole gzip or deflate stream")
        return await asyncio.to_thread(read, body)
    except (BadExport, zlib.error) as error:
        raise Rejected(400, "bad_export", f"The export cannot be read: {error}.") from None


def _content_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _answer(request: Request, message: Message, refusal: Rejected | None = None) -> Response:
    status, headers = (refusal.status, dict(refusal.headers or {})) if refusal else (200, {})
    # A connection that an agent's imports left open would be shared by all its forks.
    headers["Connection"] = "close"
    if _content_type(request) == _PROTOBUF:
        return Response(message.SerializeToString(), status, headers, _PROTOBUF)
    return Response(json_format.MessageToJson(message), status, headers, _JSON)
