"""Logs the text that an agent sends beside its tool calls."""

import asyncio
from collections.abc import Awaitable, Callable

from mcp_evalenv.agents.base import AgentStopped
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.runner.message_redaction import MessageRedactor
from mcp_evalenv.spec.models import ScriptStep


class Asides:
    """A queue from an adapter, which may be in a callback and unable to wait, to the attempt, which may be remote."""

    def __init__(self, play: Callable[[ScriptStep], Awaitable[None]], redact: MessageRedactor) -> None:
        self._play, self._redact = play, redact
        self._last: asyncio.Task[None] | None = None

    def add(self, text: str) -> None:
        if len(text) > MESSAGE_CHARACTERS:
            raise AgentStopped(f"its text is longer than the limit of {MESSAGE_CHARACTERS:,} characters")
        if text.strip():
            self._last = asyncio.create_task(self._log(self._redact("aside", text), self._last))

    async def flush(self) -> None:
        """Wait until all are logged. A timeout does not lose them."""
        if self._last:
            await asyncio.shield(self._last)

    async def _log(self, text: str, previous: asyncio.Task[None] | None) -> None:
        if previous:
            await previous
        await self._play(ScriptStep(aside=text))
