"""The protocol of a simulated user."""

from collections.abc import Awaitable
from typing import Protocol

from mcp_evalenv.runtime.conversation import Conversation, UserAnswer


class UserError(Exception):
    """The simulated user failed. That is not the agent's fault, so the attempt is errored."""


class SimulatedUser(Protocol):
    """The user's side of a conversation. It keeps no state, so a fork of the conversation can share it."""

    def answer(self, conversation: Conversation) -> UserAnswer | Awaitable[UserAnswer]:
        """Respond to the agent's latest reply."""
