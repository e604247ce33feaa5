"""Finds the chats in OpenTelemetry's spans, by the GenAI conventions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from evalenv_common.json import load_json
from evalenv_common.text import show
from mcp_evalenv.runtime.otlp import Span, model_calls
from mcp_evalenv.spec.nodes import SpecNode

_INPUT, _OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_RECORD_CONTENT = "Have the instrumentation record the messages' content on its spans."
_ONE_HISTORY = "Replay would skip it. It reads one model's whole history, so no subagent's and no shortened one."


def conversations(spans: Iterable[Span]) -> list[list[Span]]:
    """The spans of each, oldest first. A trace without a conversation's id is one of its own."""
    ordered = sorted({(span.trace_id, span.id): span for span in spans}.values(), key=lambda span: span.start)
    ids = {span.trace_id: found for span in reversed(ordered) if (found := span.text("gen_ai.conversation.id"))}
    groups: dict[str, list[Span]] = {}
    for span in ordered:
        groups.setdefault(ids.get(span.trace_id, span.trace_id), []).append(span)
    return [group for group in groups.values() if any(span.operation or span.usage for span in group)]


def conversation_messages(spans: Sequence[Span], file: SpecNode) -> list[SpecNode]:
    """The model's last request and its response, which must hold all that the other spans show."""
    requests = [span for span in model_calls(spans) if span.operation != "embeddings"]
    answered = [span for span in requests if span.error is None or _attribute(span, _OUTPUT)]
    if not answered:
        _node(spans[0], file).error("its trace has no answered call of a model", _RECORD_CONTENT)
        return []
    outputs = [(span, _messages(span, _OUTPUT, file)) for span in answered]
    chat = [*_messages(answered[-1], _INPUT, file), *outputs[-1][1]]
    file.problems.raise_any()
    unclaimed = _acts(chat)
    unrun = Counter(name for kind, name, _ in unclaimed.elements() if kind == "call")
    for span, output in outputs:
        if len(output) > 1:
            _node(span, file).error("the response has several choices, and which was used is unknown")
        for kind, what, _ in _acts(output) - unclaimed:
            _node(span, file).error(f"its {kind} {show(what)} is not in the model's last request", _ONE_HISTORY)
        unclaimed -= _acts(output)
    runs = {span.id: span for span in spans if span.operation == "execute_tool"}
    for span in runs.values():
        name = str(span.text("gen_ai.tool.name"))
        # A framework and its MCP client may each have a span for one call.
        if not (span.parent in runs and runs[span.parent].text("gen_ai.tool.name") == name):
            unrun[name] -= 1
            if unrun[name] < 0:
                _node(span, file).error(f"it ran {show(name)}, but no message has that call", _ONE_HISTORY)
    return chat


def _node(span: Span, file: SpecNode) -> SpecNode:
    return file._replace(path=f"span {span.id} {show(span.name)}")


def _attribute(span: Span, name: str) -> Any:
    """The conventions allow it on the span or on an event."""
    places = (span.attributes, *(event["attributes"] for event in span.events))
    return next((attributes[name] for attributes in places if name in attributes), None)


def _messages(span: Span, name: str, file: SpecNode) -> list[SpecNode]:
    node, value = _node(span, file), _attribute(span, name)
    try:
        value = load_json(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        node.error(f"{name} is not JSON", "An exporter's limit on the length of attributes may have cut it.")
        return []
    if not isinstance(value, list):
        node.error(f"it has no list of messages in {name}", _RECORD_CONTENT)
        return []
    return [node._replace(value={name: value}) / name / index for index in range(len(value))]


def _acts(messages: Iterable[SpecNode]) -> Counter[tuple[str, str, str]]:
    """What the model did and said: each a kind, a tool's name or the words, and a call's id."""
    acts: Counter[tuple[str, str, str]] = Counter()
    for message in messages:
        if not isinstance(parts := (message / "parts").value, list):
            message.error("expected a message with `parts`")
        elif (message / "role").value == "assistant":
            for part in parts:
                match part:
                    case {"type": "tool_call"}:
                        acts["call", str(part.get("name")), str(part.get("id"))] += 1
                    case {"type": "text", "content": str(text)} if text.strip():
                        acts["text", text.strip(), ""] += 1
    return acts
