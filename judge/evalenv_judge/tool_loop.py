"""A judge's requests: their cost and transcript, rounds of tool calls within a budget, and the final answer."""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evalenv_audit.evidence_tools.tools import EvidenceTools
from evalenv_common.llm.chat import (
    ContextOverflow,
    Entry,
    ModelError,
    ModelTool,
    ModelToolCall,
    ModelToolResult,
    Reply,
    ToolChoice,
    is_refusal,
    refuses_tools,
)
from evalenv_common.llm.usage import Price, Usage, estimate_cost
from evalenv_judge.answers import Unusable
from evalenv_judge.judgment import Judgment, Stop, Transcript, TranscriptStep
from evalenv_judge.prompts import BUDGET_SPENT, TOO_MANY_CALLS, encodable, quote, repair_message
from evalenv_judge.settings import JudgeSettings

if TYPE_CHECKING:
    from evalenv_common.llm.connection import Connection

log = logging.getLogger("evalenv_judge")
# Warnings are part of the judgment too. Without this, Python would print them of its own accord.
log.addHandler(logging.NullHandler())

# A call that runs into its deadline takes seconds and gives few characters, so the other caps would not end a flood.
_MOST_CALLS_IN_A_ROUND = 50


class JudgeSession:
    """Records one judgment's requests, cost and transcript, even if it fails."""

    connection: "Connection"
    instructions: str

    def __init__(self, attempt: str, model: str, prices: Mapping[str, Price]) -> None:
        self.attempt, self._model, self._prices = attempt, model, prices
        self.transcript = Transcript()
        self.warnings: list[str] = []
        self.rounds = 0
        self.tool_characters = 0
        self.stopped: Stop | None = None
        self._usages: list[Usage | None] = []

    @property
    def usage(self) -> Usage | None:
        """Unknown stays None: a guess of zero would get past a budget."""
        known = [usage for usage in self._usages if usage is not None]
        return sum(known, Usage()) if len(known) == len(self._usages) else None

    @property
    def cost_usd(self) -> float | None:
        if not self._usages:
            return 0.0
        usage = self.usage
        return None if usage is None else estimate_cost(self._model, usage, self._prices)

    async def request(
        self,
        history: Sequence[Entry],
        tools: Sequence[ModelTool] = (),
        tool_choice: ToolChoice = "auto",
        schema: dict[str, Any] | None = None,
    ) -> Reply:
        try:
            reply = await self.connection.request(self.instructions, history, tools, tool_choice, schema=schema)
        except ModelError as error:
            log.info("attempt %s: %s", self.attempt, error)
            self.record("note", f"{error}\n{error.detail}".strip(), is_error=True)
            raise
        self._usages.append(reply.usage)
        shape = len(self._usages), len(history), len(reply.text), len(reply.calls)
        log.info("attempt %s: response %d, to %d entries, has %d characters and %d calls", self.attempt, *shape)
        for kind, text in (("thinking", reply.thinking), ("text", reply.text)):
            if text:
                self.record(kind, text)
        for call in reply.calls:
            self.record("tool_call", call.arguments, name=encodable(call.name))
        return reply

    def record(self, kind: str, text: str, **details: Any) -> None:
        self.transcript.steps.append(TranscriptStep.model_validate({"kind": kind, "text": encodable(text)} | details))

    def warn(self, warning: str) -> None:
        if (warning := f"attempt {self.attempt}: {warning}") not in self.warnings:
            log.warning("%s", warning)
            self.warnings.append(warning)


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


class NoToolSupport(Exception):
    """The provider refused the first request because of its tools."""


class ToolLoop:
    """Lets a judge call the evidence tools until it is done or its budget is spent."""

    def __init__(self, session: JudgeSession, evidence: EvidenceTools, settings: JudgeSettings) -> None:
        self._session, self._evidence, self._settings = session, evidence, settings
        self.tools = [
            ModelTool(tool["name"], tool["description"], tool["input_schema"]) for tool in evidence.definitions
        ]
        self._spent: Stop | None = None

    async def run(self, history: list[Entry]) -> Stop:
        """Extends the history, and leaves no call in it without a result."""
        session = self._session
        reply = await self._first_reply(history)
        while reply.calls:
            if session.rounds == self._settings.max_rounds:
                session.record("note", "No round is left, so this turn is dropped with its calls.")
                return "rounds"
            session.rounds += 1
            self._check_cost()
            results = [await self._answer(call, place, reply) for place, call in enumerate(reply.calls, 1)]
            history += [reply, *results]
            log.info("attempt %s: round %d, %d characters", session.attempt, session.rounds, session.tool_characters)
            if self._spent:
                return self._spent
            try:
                reply = await session.request(history, self.tools)
            except ContextOverflow:
                history[-len(results) :] = [ModelToolResult(result.call, BUDGET_SPENT, True) for result in results]
                session.record("note", "The last round's results do not fit in the context, and are withdrawn.")
                return "context"
        # Providers refuse a turn with nothing in it.
        if reply.text.strip():
            history.append(reply)
        return "finished"

    async def _first_reply(self, history: list[Entry]) -> Reply:
        if self._session.connection.can_force:
            try:
                return await self._session.request(history, self.tools, "required")
            except ModelError as error:
                if not is_refusal(error):
                    raise
        try:
            return await self._session.request(history, self.tools)
        except ModelError as error:
            if refuses_tools(error):
                raise NoToolSupport from None
            raise

    def _check_cost(self) -> None:
        if (limit := self._settings.max_cost_usd) is None:
            return
        if (cost := self._session.cost_usd) is None:
            self._session.warn("max_cost_usd cannot be held, since the model has no price or reports no usage")
        elif cost >= limit:
            self._spent = "cost"

    async def _answer(self, call: ModelToolCall, place: int, reply: Reply) -> ModelToolResult:
        text, is_error = BUDGET_SPENT, True
        if not self._spent:
            output, failed = await self._output(call, place, reply)
            if self._session.tool_characters + len(output) > self._settings.max_tool_characters:
                self._spent = "characters"
            else:
                self._session.tool_characters += len(output)
                text, is_error = output, failed
        self._session.record("tool_result", text, name=encodable(call.name), is_error=is_error)
        return ModelToolResult(call, text, is_error)

    async def _output(self, call: ModelToolCall, place: int, reply: Reply) -> tuple[str, bool]:
        if place > _MOST_CALLS_IN_A_ROUND:
            return TOO_MANY_CALLS.format(most=_MOST_CALLS_IN_A_ROUND), True
        if reply.cut and place == len(reply.calls):
            return "This call was not made: your response was cut off within it.", True
        try:
            args = json.loads(call.arguments)
        except (ValueError, RecursionError):
            args = None
        if not isinstance(args, dict):
            return "The arguments must be one JSON object.", True
        text, is_error = await asyncio.to_thread(self._evidence.call, call.name, args)
        return encodable(text), is_error
