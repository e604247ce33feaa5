"""What the chat agent asks of a way to reach a bot."""

from typing import Any, Protocol

from mcp_evalenv.agents.chat.transport import Transport

Values = dict[str, Any]
"""What placeholders stand for, in one conversation."""


class Conversation(Protocol):
    async def send(self) -> str | None:
        """Deliver the values' `message`, once. Give the reply, or None if it comes later."""

    async def poll(self) -> str | None:
        """The reply to the latest message, or None if it is not there yet."""


class Channel(Protocol):
    poll_seconds: float | None
    """The pause between polls, if it is fixed."""

    async def health(self, transport: Transport) -> str:
        """Raise `AgentError` if the bot cannot be used, without sending it a message. Else give its version."""

    async def open(self, transport: Transport, values: Values) -> Conversation:
        """The caller updates the values before each message."""
