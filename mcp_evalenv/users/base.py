"""The protocol of a simulated user, and the user who follows a case's script."""

from collections.abc import Awaitable
from typing import Protocol

from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.runtime.conversation import Conversation, UserAnswer


class ScriptedUser:
    """Sends the script's messages in order, one after each reply. Without a script, it ends the conversation."""

    def __init__(self, case: Case) -> None:
        self._script = (case.user and case.user.script) or ()

    def answer(self, conversation: Conversation) -> UserAnswer:
        said = sum(message.role == "user" for message in conversation.messages)
        return UserAnswer(self._script[said] if said < len(self._script) else None)


class UserError(Exception):
    """The simulated user failed. That is not the agent's fault, so the attempt is errored."""


class SimulatedUser(Protocol):
    """The user's side of a conversation. It keeps no state, so a fork of the conversation can share it."""

    def answer(self, conversation: Conversation) -> UserAnswer | Awaitable[UserAnswer]:
        """Respond to the agent's latest reply."""
