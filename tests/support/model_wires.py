"""The scripted model's requests and turns in one neutral form, and each provider's spelling of them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

_serial = count(1)
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error", 529: "overloaded_error"}


@dataclass
class Call:
    name: str
    """Bare: `pay` is sent as `mcp__env__pay`, or within a namespace, if that is how the request offered it."""
    args: dict | str = field(default_factory=dict)
    """Text is sent as it stands, JSON or not."""
    id: str | None = field(default=None, compare=False)


@dataclass
class Turn:
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    thinking: str = ""
    usage: dict | None = field(default_factory=lambda: {"input_tokens": 100, "output_tokens": 10})
    """With the keys of our `Usage`, so cached tokens are apart. None sends none, or zeros where it is required."""
    cut: bool = False
    """It ends at max_tokens."""
    ending: str | None = None
    """Any other word for why it ends, as the wire has it: `abort`, say, or `content_filter`."""
    status: int | None = None
    """An HTTP error, with `text` as its message and `code` as its code."""
    code: str | None = None
    headers: dict = field(default_factory=dict)
    drop: bool = False
    """Close the connection with no answer."""
    hang: bool | float = False
    """Send nothing until the server closes, or for so many seconds, and then drop."""
    raw: str | None = None
    """The whole body, in place of a well-formed one."""
    edit: Callable[[dict, list[dict]], object] | None = None
    """Changes the whole response and the stream's events in place, before one of them is sent."""


@dataclass
class Tool:
    name: str
    """As offered."""
    description: str | None
    schema: dict | None
    namespace: str | None = None


@dataclass
class Message:
    role: str
    """`user`, `assistant` or `tool`. One turn of the model's is one message, and so is each tool result."""
    text: str
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None
    is_error: bool = False
    """Only Anthropic's protocol can say so."""


@dataclass
class Request:
    wire: str
    """`anthropic`, `chat` or `responses`."""
    model: str
    system: str
    tools: list[Tool]
    tool_choice: str | None
    """`auto`, `required`, `none` or a tool's name."""
    messages: list[Message]
    body: dict = field(repr=False)
    headers: dict = field(repr=False)

    @property
    def tool_names(self):
        """Bare, with no `mcp__SERVER__`."""
        return [_bare(tool.name) for tool in self.tools]

    @property
    def results(self):
        return [message for message in self.messages if message.role == "tool"]

    @property
    def user_texts(self):
        return [message.text for message in self.messages if message.role == "user"]

    @property
    def step(self):
        """How many turns the model has taken in this conversation."""
        return sum(message.role == "assistant" for message in self.messages)


def _bare(name):
    return name.split("__", 2)[-1] if name.startswith("mcp__") else name


def _text(content):
    if isinstance(content, list):
        return "\n".join(block["text"] for block in content if "text" in block)
    return content or ""


def _call(name, args, call_id):
    try:
        return Call(_bare(name), json.loads(args) if isinstance(args, str) else args, call_id)
    except ValueError:
        return Call(_bare(name), args, call_id)


def _tools(offered, namespace=None):
    for tool in offered or ():
        if tool.get("type") == "namespace":
            yield from _tools(tool["tools"], tool["name"])
        else:
            tool = tool.get("function", tool)
            schema = tool.get("input_schema", tool.get("parameters"))
            yield Tool(tool.get("name") or tool["type"], tool.get("description"), schema, namespace)


def _choice(choice):
    if isinstance(choice, dict):
        choice = choice.get("function", choice).get("name") or choice["type"]
    return "required" if choice == "any" else choice


def _messages(item):
    kind, role, content = item.get("type", ""), item.get("role"), item.get("content")
    if kind.endswith("_call"):
        args = item.get("arguments", item.get("input"))
        yield Message("assistant", "", [_call(item.get("name", kind), args, item.get("call_id"))])
    elif kind.endswith("_call_output"):
        yield Message("tool", _text(item["output"]), call_id=item["call_id"])
    elif role and kind != "additional_tools":
        blocks = content if isinstance(content, list) else []
        results = [block for block in blocks if block["type"] == "tool_result"]
        for result in results:
            yield Message("tool", _text(result.get("content")), [], result["tool_use_id"], bool(result.get("is_error")))
        calls = [_call(block["name"], block["input"], block["id"]) for block in blocks if block["type"] == "tool_use"]
        calls += [_call(c["function"]["name"], c["function"]["arguments"], c["id"]) for c in item.get("tool_calls", ())]
        if _text(content) or not results:
            yield Message(role, _text(content), calls, item.get("tool_call_id"))


def read_request(wire, body, headers):
    items = body.get("messages", body.get("input", []))
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    system, messages = [_text(body.get("system", body.get("instructions")))], []
    for message in (message for item in items for message in _messages(item)):
        if message.role in ("system", "developer"):
            system.append(message.text)
        elif message.role == "assistant" and messages and messages[-1].role == "assistant":
            messages[-1].text += message.text
            messages[-1].calls += message.calls
        else:
            messages.append(message)
    tools = [tool for holder in (body, *items) for tool in _tools(holder.get("tools"))]
    choice = _choice(body.get("tool_choice"))
    return Request(wire, body.get("model"), "\n".join(filter(None, system)), tools, choice, messages, body, headers)


def write_error(status, message, code=None):
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}}


def write_reply(request, turn):
    """The whole response, and the same as a stream's events."""
    calls = []
    for call in turn.calls:
        offered = (tool for tool in request.tools if call.name in (tool.name, _bare(tool.name)))
        tool = next(offered, Tool(call.name, None, None))
        args = call.args if isinstance(call.args, str) else json.dumps(call.args)
        calls.append((call.id or f"call_{next(_serial)}", tool, args))
    write = {"anthropic": _anthropic, "chat": _chat, "responses": _responses}[request.wire]
    whole, events = write(request.model, turn, calls)
    if turn.edit:
        turn.edit(whole, events)
    return whole, events


def _counts(turn):
    return [(turn.usage or {}).get(f"{kind}_tokens", 0) for kind in ("input", "output", "cache_read", "cache_write")]


def _anthropic(model, turn, calls):
    blocks = []
    if turn.thinking:
        signed = {"type": "signature_delta", "signature": "signed"}
        deltas = [{"type": "thinking_delta", "thinking": turn.thinking}, signed]
        block = {"type": "thinking", "thinking": turn.thinking, "signature": "signed"}
        blocks.append((block, {"thinking": "", "signature": ""}, deltas))
    if turn.text:
        blocks.append(({"type": "text", "text": turn.text}, {"text": ""}, [{"type": "text_delta", "text": turn.text}]))
    for call_id, tool, args in calls:
        block = {"type": "tool_use", "id": call_id, "name": tool.name, "input": _call("", args, None).args}
        blocks.append((block, {"input": {}}, [{"type": "input_json_delta", "partial_json": args}]))
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    counts = dict(zip(names, _counts(turn), strict=True))
    ending = turn.ending or ("max_tokens" if turn.cut else "tool_use" if calls else "end_turn")
    stop = {"stop_reason": ending, "stop_sequence": None}
    head = {"id": f"msg_{next(_serial)}", "type": "message", "role": "assistant", "model": model}
    events = [{"type": "message_start", "message": head | {"content": [], "usage": counts | {"output_tokens": 0}}}]
    for index, (block, emptied, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block | emptied})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": counts}, {"type": "message_stop"}]
    return head | stop | {"content": [block for block, *_ in blocks], "usage": counts}, events


def _openai_usage(turn, read, written):
    fresh, output, cached, stored = _counts(turn)
    return turn.usage and {
        f"{read}_tokens": fresh + cached + stored,
        f"{read}_tokens_details": {"cached_tokens": cached, "cache_write_tokens": stored},
        f"{written}_tokens": output,
        f"{written}_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": fresh + cached + stored + output,
    }


def _chat(model, turn, calls):
    message = {"role": "assistant", "content": turn.text or None}
    if turn.thinking:
        message["reasoning_content"] = turn.thinking
    if calls:
        message["tool_calls"] = [
            {"index": index, "id": call_id, "type": "function", "function": {"name": tool.name, "arguments": args}}
            for index, (call_id, tool, args) in enumerate(calls)
        ]
    end = {"index": 0, "finish_reason": turn.ending or ("length" if turn.cut else "tool_calls" if calls else "stop")}
    head = {"id": f"chatcmpl-{next(_serial)}", "object": "chat.completion.chunk", "created": 1, "model": model}
    usage = {"usage": _openai_usage(turn, "prompt", "completion")}
    events = [
        head | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        head | {"choices": [end | {"delta": {}}]},
        head | {"choices": []} | usage,
    ]
    return head | {"object": "chat.completion", "choices": [end | {"message": message}]} | usage, events


def _responses(model, turn, calls):
    items = []
    if turn.thinking:
        summary = [{"type": "summary_text", "text": turn.thinking}]
        items.append({"type": "reasoning", "id": f"rs_{next(_serial)}", "summary": summary, "encrypted_content": "x"})
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        message = {"type": "message", "id": f"msg_{next(_serial)}", "role": "assistant", "status": "completed"}
        items.append(message | {"content": content})
    for call_id, tool, args in calls:
        item = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": tool.name}
        items.append(item | {"arguments": args} | ({"namespace": tool.namespace} if tool.namespace else {}))
    head = {"id": f"resp_{next(_serial)}", "object": "response", "created_at": 1, "model": model}
    whole = head | {"status": "completed", "output": items, "usage": _openai_usage(turn, "input", "output")}
    if turn.cut or turn.ending:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": turn.ending or "max_output_tokens"}}
    events = [{"type": "response.created", "response": head | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        place = {"output_index": index, "item_id": item["id"]}
        emptied = {"message": {"content": []}, "reasoning": {"summary": []}}.get(item["type"], {"arguments": ""})
        events.append({"type": "response.output_item.added", "item": item | emptied} | place)
        if item["type"] == "message":
            part = {"type": "output_text", "text": "", "annotations": []}
            events.append({"type": "response.content_part.added", "content_index": 0, "part": part} | place)
            events.append({"type": "response.output_text.delta", "content_index": 0, "delta": turn.text} | place)
        elif item["type"] == "function_call":
            events.append({"type": "response.function_call_arguments.delta", "delta": item["arguments"]} | place)
        events.append({"type": "response.output_item.done", "item": item} | place)
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]
