"""Asks for the answer, with no tool to call, in a form that the endpoint takes."""

from collections.abc import Callable, Sequence
from typing import Any

from evalenv_common.llm.chat import Entry, ModelError, ModelTool, ModelToolResult, Reply, is_refusal
from evalenv_judge.answers import Unusable
from evalenv_judge.judgment import Judgment
from evalenv_judge.prompts import repair_message
from evalenv_judge.quoting import quote
from evalenv_judge.session import JudgeSession, log


class WrapUp:
    """Gets the judge's final answer."""

    def __init__(
        self, session: JudgeSession, history: list[Entry], tools: Sequence[ModelTool], schema: dict[str, Any]
    ) -> None:
        self._session, self._history = session, history
        self._has_calls = any(isinstance(entry, ModelToolResult) for entry in history)
        # Anthropic wants the tools that a history used to stay defined, and forbids their use by `tool_choice`.
        # Compatible endpoints of OpenAI's may ignore that setting, and OpenAI needs no definitions.
        self._tools = tools if self._has_calls and session.connection.model.api == "anthropic-messages" else ()
        self._schema = schema if session.connection.can_structure else None

    async def answer(self, read: Callable[[str], Judgment | Unusable]) -> Judgment | Unusable:
        reply = await self._ask()
        first = _read(reply, read)
        if isinstance(first, Judgment):
            return first
        log.info("attempt %s: the answer has %d problems; asking again", self._session.attempt, len(first.problems))
        if reply.text.strip():
            self._history.append(Reply(reply.text) if reply.calls or reply.cut else reply)
        self._history.append(message := repair_message(first.problems))
        self._session.record("prompt", message)
        return _read(await self._ask(), read)

    async def _ask(self) -> Reply:
        """A refusal is met by giving up the schema, and then the tool blocks. Neither counts as the repair."""
        while True:
            try:
                reply = await self._session.request(self._history, self._tools, "none", self._schema)
            except ModelError as error:
                if not is_refusal(error) or not (self._schema or self._has_calls):
                    raise
                if self._schema:
                    self._schema = None
                    self._session.record("note", "Asking again without structured output.")
                    continue
            else:
                if not (reply.calls and self._has_calls):
                    return reply
            self._history, self._tools, self._has_calls = [*map(_as_text, self._history)], (), False
            self._session.record("note", "Asking again with the calls and their results as plain text.")


def _read(reply: Reply, read: Callable[[str], Judgment | Unusable]) -> Judgment | Unusable:
    if reply.cut:
        return Unusable(("it was cut off at the limit on tokens (max_tokens), so it must be shorter",))
    return read(reply.text)


def _as_text(entry: Entry) -> Entry:
    if isinstance(entry, ModelToolResult):
        return quote("result", entry.text)
    if isinstance(entry, Reply):
        calls = [f"I called {call.name} with {call.arguments}" for call in entry.calls]
        return Reply("\n".join([entry.text, *calls]).strip())
    return entry
