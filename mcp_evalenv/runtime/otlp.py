"""Reads OpenTelemetry's trace exports (OTLP), and what their spans say by the GenAI conventions."""

import json
import math
from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from evalenv_common.llm.usage import Usage
from evalenv_common.text import printable, show

_ID_KEYS = ("traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id")
_TRACE_ID_BYTES, _SPAN_ID_BYTES = 16, 8
_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "embeddings")
_MOST_TOKENS = 10**12
# After `gen_ai.usage.`: the conventions' name, and then those of earlier versions and of pydantic-ai.
_TOKENS = {
    "input_tokens": ("input_tokens", "prompt_tokens"),
    "output_tokens": ("output_tokens", "completion_tokens"),
    "cache_read_tokens": ("cache_read.input_tokens", "cache_read_input_tokens", "details.cache_read_tokens"),
    "cache_write_tokens": (
        "cache_write.input_tokens",
        "cache_creation.input_tokens",
        "cache_creation_input_tokens",
        "details.cache_write_tokens",
    ),
}
# Where the conventions and the price list name a provider differently.
_PROVIDERS = {
    "aws.bedrock": "aws",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "gcp.gemini": "google",
    "gcp.gen_ai": "google",
    "gcp.vertex_ai": "google",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}


class BadExport(ValueError):
    """An export that is not OTLP. The message says why."""


@dataclass(frozen=True)
class Span:
    """One span of an export. Ids are in hex, times in seconds since 1970, and attributes are JSON data."""

    trace_id: str
    id: str
    parent: str | None
    name: str
    start: float
    end: float
    attributes: dict[str, Any]
    events: list[dict[str, Any]]
    """Each `{name, attributes}`."""
    error: str | None
    """The status message of a span that failed, which may be empty."""

    def text(self, *names: str) -> str | None:
        """The first of these attributes that holds any."""
        return next((value for value in map(self.attributes.get, names) if value and isinstance(value, str)), None)

    @property
    def operation(self) -> str | None:
        return self.text("gen_ai.operation.name")

    @property
    def model(self) -> str:
        """`PROVIDER:NAME`, by which its usage is priced."""
        provider = (self.text("gen_ai.provider.name", "gen_ai.system") or "unknown").lower()
        name = self.text("gen_ai.response.model", "gen_ai.request.model") or "unknown"
        return f"{_PROVIDERS.get(provider, provider)}:{name}"

    @property
    def usage(self) -> Usage | None:
        """None if it gives no count, or one that is no count."""
        given = {
            kind: self.attributes[key]
            for kind, names in _TOKENS.items()
            for name in reversed(names)
            if (key := f"gen_ai.usage.{name}") in self.attributes
        }
        if not given or not all(type(n) in (int, float) and 0 <= n <= _MOST_TOKENS for n in given.values()):
            return None
        tokens = {kind: int(given.get(kind, 0)) for kind in _TOKENS}
        # The conventions count cached tokens within the input.
        cached = tokens["cache_read_tokens"] + tokens["cache_write_tokens"]
        return Usage.of_request(**tokens | {"input_tokens": max(tokens["input_tokens"] - cached, 0)})


def spans_in_protobuf(content: bytes) -> list[Span]:
    """Of one `ExportTraceServiceRequest`. Raises `BadExport`."""
    try:
        return _spans(ExportTraceServiceRequest.FromString(content))
    except DecodeError:
        raise BadExport("it is not an ExportTraceServiceRequest in protobuf") from None


def spans_in_json(content: bytes | str) -> list[Span]:
    """Of one `ExportTraceServiceRequest`, such as a line of a collector's file. Raises `BadExport`."""
    try:
        document = json.loads(content, object_hook=_with_base64_ids)
        if not isinstance(document, dict) or (document and not document.keys() & {"resourceSpans", "resource_spans"}):
            raise BadExport("it has no `resourceSpans`")
        request = json_format.ParseDict(document, ExportTraceServiceRequest(), ignore_unknown_fields=True)
    # Protobuf raises the last two for an infinite enum, and for half of a surrogate pair.
    except (ValueError, RecursionError, json_format.ParseError, OverflowError, SystemError) as error:
        raise BadExport(f"it is not an ExportTraceServiceRequest in JSON: {printable(str(error)[:300])}") from None
    return _spans(request)


def model_calls(spans: Sequence[Span]) -> list[Span]:
    """Each call of a model once. A span around one, such as an agent's or a second library's, repeats its tokens."""
    calls = [span for span in spans if span.operation in _MODEL_OPERATIONS or span.usage]
    parents = {(span.trace_id, span.id): (span.trace_id, span.parent or "") for span in spans}

    def around(inner: Iterable[Span]) -> set[tuple[str, str]]:
        found = set()
        for span in inner:
            key = (span.trace_id, span.id)
            while key in parents and (key := parents[key]) not in found:
                found.add(key)
        return found

    repeating = around(span for span in calls if span.usage)
    calls = [span for span in calls if (span.trace_id, span.id) not in repeating]
    # An inner span without counts leaves them to the one around it.
    counted = {(span.trace_id, span.id) for span in calls if span.usage}
    return [span for span in calls if span.usage or counted.isdisjoint(around([span]))]


def _with_base64_ids(node: dict[str, Any]) -> dict[str, Any]:
    """OTLP's JSON has ids in hex, where protobuf's own has base64."""
    for key in node.keys() & _ID_KEYS:
        try:
            node[key] = b64encode(bytes.fromhex(node[key] or "")).decode()
        except (TypeError, ValueError):
            raise BadExport(f"the {key} {show(node[key])} is not hex") from None
    return node


def _spans(request: ExportTraceServiceRequest) -> list[Span]:
    scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
    return [_span(span) for scope in scopes for span in scope.spans]


def _span(span: trace_pb2.Span) -> Span:
    if (len(span.trace_id), len(span.span_id)) != (_TRACE_ID_BYTES, _SPAN_ID_BYTES):
        raise BadExport(f"the span {show(span.name)} needs a trace id of 16 bytes and a span id of 8")
    return Span(
        trace_id=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex() or None,
        name=span.name,
        start=span.start_time_unix_nano / 1e9,
        end=span.end_time_unix_nano / 1e9,
        attributes=_mapping(span.attributes),
        events=[{"name": event.name, "attributes": _mapping(event.attributes)} for event in span.events],
        error=span.status.message if span.status.code == trace_pb2.Status.STATUS_CODE_ERROR else None,
    )


def _mapping(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    match value.WhichOneof("value"):
        case None:
            return None
        case "array_value":
            return [_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _mapping(value.kvlist_value.values)
        case "bytes_value":
            return value.bytes_value.decode(errors="replace")
        case "double_value" if not math.isfinite(value.double_value):
            return str(value.double_value)
        case kind:
            return getattr(value, kind)
