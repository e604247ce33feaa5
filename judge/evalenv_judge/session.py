"""The requests of one judgment: what they cost, and their transcript."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evalenv_common.llm.chat import Entry, ModelError, ModelTool, Reply, ToolChoice
from evalenv_common.llm.usage import Price, Usage, estimate_cost
from evalenv_judge.judgment import Stop, Transcript, TranscriptStep
from evalenv_judge.quoting import encodable

if TYPE_CHECKING:
    from evalenv_common.llm.connection import Connection

log = logging.getLogger("evalenv_judge")
# Warnings are part of the judgment too. Without this, Python would print them of its own accord.
log.addHandler(logging.NullHandler())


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
