"""What the chat agent asks of a way to reach a bot."""

from collections.abc import Callable
from typing import Any, Protocol

from mcp_evalenv.agents.chat.transport import Transport

Values = dict[str, Any]
"""What placeholders stand for, in one conversation."""
Aside = Callable[[str], None]
"""Records text that the bot sent, and that is no reply."""


class ChatSession(Protocol):
    """One conversation with a bot."""

    async def send(self) -> str | None:
        """Deliver the values' `message`, once. Give the reply, or None if it comes later."""

    async def poll(self) -> str | None:
        """The reply to the latest message, or None if it is not there yet."""

    async def finish(self) -> None:
        """After the last reply. Raise `AgentError` if that turns out not to have been whole."""


class Channel(Protocol):
    """A way to reach a bot: it checks the bot's health and opens conversations."""

    poll_seconds: float | None
    """The pause between polls, if it is fixed."""

    async def health(self, transport: Transport) -> str:
        """Raise `AgentError` if the bot cannot be used, without sending it a message. Else give its version."""

    async def open(self, transport: Transport, values: Values, aside: Aside) -> ChatSession:
        """The caller updates the values before each message."""
