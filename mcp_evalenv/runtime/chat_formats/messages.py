"""Rewrites a message of LangChain, of the Vercel AI SDK or of OpenTelemetry's GenAI conventions."""

from typing import Any

from evalenv_common.text import show
from mcp_evalenv.runtime.chats import items_of
from mcp_evalenv.spec.nodes import SpecNode

_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "function"}
_LANGCHAIN_CALLS = ("tool_calls", "invalid_tool_calls")
_CALL_COPIES = ("tool_use", "tool_call", "invalid_tool_call", "function_call", "function", "tool_call_chunk")
# Neither words nor calls.
_SILENT_PARTS = (
    *("file", "blob", "uri", "reasoning-file", "source-url", "source-document"),
    *("tool-approval-request", "tool-approval-response"),
)
_RAN = ("input-available", "output-available", "output-error")
_NEVER_RAN = "Replay would make it. Remove the call from the file."


def rewritten(message: SpecNode) -> list[SpecNode]:
    """A message of any other format stays as it is."""
    match message.value:
        case {"lc": _, "id": [*_, str(kind)], "kwargs": dict(fields)} | {"type": str(kind), "data": dict(fields)}:
            return [_langchain(message, kind, fields)]
        case {"type": str(kind), "content": _} if "role" not in message.value:
            return [_langchain(message, kind, message.value)]
        case {"role": _, "parts": list()} if not message.value.get("content"):
            return _with_parts(message, "parts")
        case {"role": _, "content": list(blocks)} if any(_is_vercels(block) for block in blocks):
            return _with_parts(message, "content")
    return [message]


def _langchain(message: SpecNode, kind: str, fields: dict[str, Any]) -> SpecNode:
    role = _LANGCHAIN_ROLES.get(kind.removesuffix("Chunk").removesuffix("Message").lower(), fields.get("role"))
    if role is None:
        return message
    located = message._replace(value=fields)
    calls = [call for key in _LANGCHAIN_CALLS if fields.get(key) for call in items_of(located / key)]
    ids, names = ([(call / key).value for call in calls] for key in ("id", "name"))

    def without_copies(value: Any) -> Any:
        """LangChain keeps the provider's own form of a call beside its own."""
        match value:
            case list():
                return [item for item in map(without_copies, value) if item is not None]
            case {"type": kind} if kind in _CALL_COPIES and value.get("call_id", value.get("id")) in ids:
                return None
            case {"name": name, "arguments": _, **others} if not others and name in names:
                return None
        return value

    rest = {key: without_copies(value) for key, value in fields.items() if key not in (*_LANGCHAIN_CALLS, "type")}
    if isinstance(extra := rest.get("additional_kwargs"), dict):
        rest["additional_kwargs"] = {key: without_copies(value) for key, value in extra.items()}
    return message._replace(
        value=rest | {"role": role, "tool_calls": [renamed(call, args="arguments") for call in calls]}
    )


def renamed(node: SpecNode, **names: str) -> Any:
    """The mapping with other names for these keys."""
    return {names.get(key, key): value for key, value in node.value.items()} if isinstance(node.value, dict) else None


def _is_vercels(block: Any) -> bool:
    return isinstance(block, dict) and not block.keys().isdisjoint(("toolCallId", "approvalId"))


def _with_parts(message: SpecNode, key: str) -> list[SpecNode]:
    """A UI message of the AI SDK holds several of the model's responses, each after a `step-start`."""
    parts = items_of(message / key)
    undivided = key == "parts" and not any((part / "type").value == "step-start" for part in parts)
    responses: list[list[Any]] = [[]]
    for part in parts:
        if (part / "type").value == "step-start":
            responses.append([])
        else:
            responses[-1] += _blocks(part, undivided=undivided)
    rest = {name: value for name, value in message.value.items() if name != key}
    kept = [blocks for blocks in responses if blocks] or ([] if rest["role"] == "tool" else [[]])
    return [message._replace(value=rest | {"content": blocks}) for blocks in kept]


def _blocks(part: SpecNode, *, undivided: bool) -> list[Any]:
    match part.value:
        case {"type": "text", "content": text}:
            return [{"type": "text", "text": text}]
        case {"type": "tool_call"}:
            return [renamed(part, arguments="input") | {"type": "tool_use"}]
        case {"type": "tool_call_response"}:
            return [_result((part / "id").value, part.value.get("response", part.value.get("result")))]
        case {"type": "tool-call"}:
            return [_vercel_call(part, (part / "toolName").value, undivided=False)]
        case {"type": "tool-result", "toolCallId": call_id}:
            output = part / "output"
            if (kind := str((output / "type").value)) == "execution-denied":
                part.error("this call was denied, and never ran", _NEVER_RAN)
            failed = kind.startswith("error-") or bool((part / "isError").value)
            return [_result(call_id, part.value.get("result", (output / "value").value), failed=failed)]
        case {"type": str(kind), "toolCallId": call_id, "state": state} if kind.startswith(("tool-", "dynamic-tool")):
            name = (part / "toolName").value if kind == "dynamic-tool" else kind.removeprefix("tool-")
            if state not in _RAN:
                part.error(f"the call of {show(name)} never ran: its state is {show(state)}", _NEVER_RAN)
            failed = state == "output-error"
            answer = (part / ("errorText" if failed else "output")).value
            return [_vercel_call(part, name, undivided=undivided), _result(call_id, answer, failed=failed)]
        case {"type": str(kind)} if kind in _SILENT_PARTS or kind.startswith("data-"):
            return []
    return [part.value]


def _vercel_call(part: SpecNode, name: Any, *, undivided: bool) -> dict[str, Any]:
    """Text after an `mcp_tool_use` was written with its result known, and text after a `tool_use` was not."""
    kind = "mcp_tool_use" if undivided or (part / "providerExecuted").value else "tool_use"
    args = next((part.value[key] for key in ("input", "args", "rawInput") if key in part.value), None)
    return {"type": kind, "id": (part / "toolCallId").value, "name": name, "input": args}


def _result(call_id: Any, content: Any, *, failed: bool = False) -> dict[str, Any]:
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": failed}
