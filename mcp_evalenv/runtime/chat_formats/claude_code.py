"""Rewrites a session file of Claude Code as messages."""

from collections.abc import Iterator
from typing import Any

from evalenv_common.text import show
from mcp_evalenv.runtime.chats import items_of
from mcp_evalenv.spec.nodes import SpecNode

# These load tools' definitions and keep notes, and reach no server.
_BOOKKEEPING = ("ToolSearch", "TodoWrite")
_DELEGATING = ("Agent", "Task")
_NOT_TYPED = ("<command-name>", "<local-command-", "<task-notification>", "[Request interrupted by user")


def is_session(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(line, dict) and line.keys() >= {"sessionId", "message"} for line in value
    )


def session_messages(session: SpecNode) -> list[SpecNode]:
    """In the file's order, so calls that the user later rewound past count too: they did run."""
    messages: list[SpecNode] = []
    responses: dict[str, list[Any]] = {}
    lines = list({str((line / "uuid").value or line.path): line for line in items_of(session)}.values())
    calls = {
        str(call.get("id")): call.get("name") for line in lines if _is_message(line) for call in _calls(line.value)
    }
    for line in lines:
        message = line / "message"
        if not _is_message(line):
            if unread := [call for call in _calls(line.value) if str(call.get("id")) not in calls]:
                line.error(f"this line has a call of {show(unread[0].get('name'))} that no message has")
            if (queued := line / "attachment").value and (queued / "commandMode").value == "prompt":
                messages.append(queued._replace(value={"role": "user", "content": (queued / "prompt").value}))
            continue
        if any(call.get("name") in _DELEGATING for call in _calls(message.value)):
            line.error("a subagent's calls are in another file", "Replay would skip them. Write one script of all.")
        content = message / "content"
        blocks = [
            block.value
            for block in (items_of(content) if isinstance(content.value, list) else [content])
            if calls.get(str((block / "id").value or (block / "tool_use_id").value)) not in _BOOKKEEPING
            and not _is_inserted(block, line)
        ]
        # Each block of a response has a line, and results may stand between them.
        response = str([(message / "id").value or line.path, (line / "requestId").value])
        if response in responses:
            responses[response] += blocks
        elif blocks:
            responses[response] = blocks
            messages.append(message._replace(value={"role": (line / "type").value, "content": blocks}))
    return messages


def _is_message(line: SpecNode) -> bool:
    return (line / "type").value in ("user", "assistant")


def _is_inserted(block: SpecNode, line: SpecNode) -> bool:
    """Whether it is text of Claude Code's own, in the place of the user's or the model's."""
    if not isinstance(text := block.value if isinstance(block.value, str) else (block / "text").value, str):
        return False
    if (line / "type").value == "assistant":
        return bool((line / "message" / "model").value == "<synthetic>")
    return bool((line / "isMeta").value or (line / "isCompactSummary").value or text.startswith(_NOT_TYPED))


def _calls(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and value.get("type") == "tool_use":
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _calls(part)
