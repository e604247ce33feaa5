"""Tools and messages in the shapes of OpenAI's Chat Completions and Anthropic's Messages."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from evalenv_common.llm.chat import ending_of
from evalenv_common.text import show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.arguments import arguments_from_text
from mcp_evalenv.runtime.call import Call

Api = Literal["openai", "anthropic"]
Message = dict[str, Any]

_SILENT_BLOCKS = ("thinking", "redacted_thinking")
_SPOKEN_BLOCKS = ("text", "refusal")


class ToolCall(NamedTuple):
    """A tool call in a model's response."""

    id: Any
    tool: str
    args: Any


class Response(NamedTuple):
    """A model's response, read from either provider's shape."""

    message: Message
    text: str
    calls: list[ToolCall]
    ending: Any
    """Why the model stopped, in its API's word. Only a whole response tells."""
    refuses: bool = False
    """Its text is marked as the model's own refusal."""

    @property
    def is_cut_off(self) -> bool:
        return ending_of(self.ending) == "cut"

    @property
    def is_withheld(self) -> bool:
        """By the provider, so that it says nothing of the agent. A refusal in words is an ordinary reply."""
        ending = ending_of(self.ending)
        return ending == "broken" or (ending == "filtered" and bool(self.calls or not self.refuses))


def tool_definition(tool: Mapping[str, Any], api: Api) -> dict[str, Any]:
    named = {"name": tool["name"], "description": tool["description"]}
    if api == "anthropic":
        return named | {"input_schema": tool["input_schema"]}
    return {"type": "function", "function": named | {"parameters": tool["input_schema"]}}


def read_response(given: Any, api: Api) -> Response:
    """From text, a message, a choice or a whole response, as data or as an SDK's object."""
    data, ending = {"content": given} if isinstance(given, str) else _data(given), None
    if isinstance(data, Mapping) and "choices" in data:
        if len(choices := _parts(data["choices"], "choices")) != 1:
            raise EvalEnvError(f"a step takes one choice, and got {len(choices)}\n  Give each to a fork of its own.")
        data = choices[0]
    if isinstance(data, Mapping) and "message" in data:
        data, ending = _data(data["message"]), data.get("finish_reason")
    # Taking something else for an empty reply would fail the agent for the caller's slip.
    if not isinstance(data, Mapping) or not {"role", "content", "tool_calls"} & data.keys():
        raise _misshapen(f"a step takes the assistant's message, and got a {type(given).__name__} that is none")
    message = _assistant_message(data)
    blocks = [] if isinstance(message["content"], str) else message["content"]
    refuses = any(part.get("refusal") for part in (data, *blocks))
    return Response(message, *_text_and_calls(message, api), ending or data.get("stop_reason"), refuses)


def _assistant_message(data: Mapping[str, Any]) -> Message:
    """Without what an API would refuse in a later request."""
    if data.get("function_call") and not data.get("tool_calls"):
        raise EvalEnvError("the message has a `function_call`\n  Offer the tools as `tools`, and not as `functions`.")
    if data.get("role", "assistant") != "assistant":
        raise _misshapen(f"a step takes the assistant's message, and this one's role is {show(data['role'])}")
    content = data.get("content") or data.get("refusal") or ""
    message = {"role": "assistant", "content": content if isinstance(content, str) else _parts(content, "content")}
    if data.get("tool_calls"):
        message["tool_calls"] = _parts(data["tool_calls"], "tool_calls")
    return message | {key: data[key] for key in ("reasoning_content", "reasoning") if data.get(key)}


def _text_and_calls(message: Message, api: Api) -> tuple[str, list[ToolCall]]:
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    known = (*_SPOKEN_BLOCKS, *_SILENT_BLOCKS, *(["tool_use"] if api == "anthropic" else []))
    unknown = [block.get("type") for block in blocks if block.get("type") not in known]
    if unknown or (api == "anthropic" and "tool_calls" in message):
        found = f"a block of type {show(unknown[0])}" if unknown else "tool_calls"
        raise EvalEnvError(f"the episode's api is {api}, and the message has {found}\n  Give Episode the right `api`.")
    calls = [ToolCall(b.get("id"), str(b.get("name") or ""), b.get("input")) for b in blocks if b["type"] == "tool_use"]
    for call in message.get("tool_calls", ()):
        if not isinstance(function := call.get("function"), Mapping):
            raise _misshapen("a tool call has no `function`")
        calls.append(ToolCall(call.get("id"), str(function.get("name") or ""), _arguments(function.get("arguments"))))
    return "".join(str(b.get(b["type"]) or "") for b in blocks if b["type"] in _SPOKEN_BLOCKS), calls


def result_messages(made: Sequence[tuple[ToolCall, Call]], api: Api) -> list[Message]:
    if api == "openai":
        results: list[Message] = [
            {"role": "tool", "tool_call_id": asked.id, "content": call.text} for asked, call in made
        ]
        # In this API only a user's message takes images.
        urls = [f"data:{image['mimeType']};base64,{image['data']}" for _, call in made for image in _images(call)]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return [*results, {"role": "user", "content": parts}] if parts else results
    blocks = [
        {"type": "tool_result", "tool_use_id": asked.id, "content": _content(call), "is_error": call.error is not None}
        for asked, call in made
    ]
    return [{"role": "user", "content": blocks}]


def _images(call: Call) -> list[dict[str, Any]]:
    return [block for block in (call.reply or {}).get("content", ()) if block["type"] == "image"]


def _content(call: Call) -> str | list[dict[str, Any]]:
    sources = [{"type": "base64", "media_type": image["mimeType"], "data": image["data"]} for image in _images(call)]
    images = [{"type": "image", "source": source} for source in sources]
    return [{"type": "text", "text": call.text}, *images] if images else call.text


def _arguments(written: Any) -> Any:
    return arguments_from_text(written) if isinstance(written, str) else written


def _data(given: Any) -> Any:
    return given.model_dump(exclude_none=True) if hasattr(given, "model_dump") else given


def _parts(given: Any, key: str) -> list[dict[str, Any]]:
    if not isinstance(given, list | tuple) or not all(isinstance(_data(part), Mapping) for part in given):
        raise _misshapen(f"the message's {key} must be a list of objects")
    return [dict(_data(part)) for part in given]


def _misshapen(cause: str) -> EvalEnvError:
    return EvalEnvError(f"{cause}\n  Pass OpenAI's `ChatCompletion`, Anthropic's `Message`, a message, or text.")
