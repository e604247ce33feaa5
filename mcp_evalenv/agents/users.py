"""The other side of a conversation."""

from collections.abc import Sequence
from typing import Protocol

from evalenv_audit.report import Message


class User(Protocol):
    ended: bool
    """Whether its latest message was a goodbye."""

    async def answer(self, conversation: Sequence[Message]) -> str | None:
        """The next message, or None to end. The conversation follows the task, and ends with the agent's reply."""


class ScriptedUser:
    def __init__(self, messages: Sequence[str]) -> None:
        self._messages = messages
        self.ended = False

    async def answer(self, conversation: Sequence[Message]) -> str | None:
        said = sum(message.role == "user" for message in conversation)
        return self._messages[said] if said < len(self._messages) else None
