"""A user who follows the case's script."""

from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.runtime.conversation import Conversation, UserAnswer


class ScriptedUser:
    """Sends the script's messages in order, one after each reply. Without a script, it ends the conversation."""

    def __init__(self, case: Case) -> None:
        self._script = (case.user and case.user.script) or ()

    def answer(self, conversation: Conversation) -> UserAnswer:
        said = sum(message.role == "user" for message in conversation.messages)
        return UserAnswer(self._script[said] if said < len(self._script) else None)
