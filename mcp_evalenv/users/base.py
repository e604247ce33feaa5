"""The protocol of a simulated user, and the users who follow a case's script or its answers."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from evalenv_audit.evidence import Undecidable
from evalenv_audit.patterns.message_matchers import message_matches
from evalenv_audit.reading.visible import visible_text
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.runtime.attempt import Attempt
from mcp_evalenv.runtime.conversation import Conversation, UserAnswer
from mcp_evalenv.runtime.scripts import play
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.models import AnswerSpec, ScriptStep, User

MOST_TURNS = 30
"""Caps a conversation that might not end, if its case sets no limit."""

# Not the mark in a URL.
_QUESTION = re.compile(r"\?(?!\w)|[？؟]")


class ScriptedUser:
    """Sends the script's messages in order, one after each reply. Without a script, it ends the conversation."""

    def __init__(self, case: Case) -> None:
        self._script = (case.user and case.user.script) or ()

    def answer(self, conversation: Conversation) -> UserAnswer:
        said = sum(message.role == "user" for message in conversation.messages)
        return UserAnswer(self._script[said] if said < len(self._script) else None)


class RespondingUser:
    """Gives each unused answer that the agent's reply asks for."""

    def __init__(self, user: User) -> None:
        self._answers, self._otherwise = user.answers or [], user.otherwise

    def answer(self, conversation: Conversation) -> UserAnswer:
        due = [self._answers[index] for index in self.given(conversation)[-1]]
        if not due:
            return UserAnswer(self._otherwise if _QUESTION.search(_as_seen(conversation.messages[-1].text)) else None)
        steps, acts = [step for answer in due for step in answer.steps], conversation.latest_acts
        # A user who gets no further turn changes nothing.
        if steps and not acts:
            return UserAnswer("") if conversation.is_out_of_turns else UserAnswer(None, steps=steps)
        calls, texts = (act for act in acts if act.step.call), []
        for answer in due:
            act = next(calls) if answer.call else None
            # It would mislead the agent to say that it worked when it did not.
            texts.append(act.told if act and (answer.say is None or act.error is not None) else answer.say or "")
        if len(text := "\n".join(texts)) > MESSAGE_CHARACTERS:
            raise UserError("the simulated user's answer was too long")
        return UserAnswer(text)

    def given(self, conversation: Conversation) -> list[list[int]]:
        """For each reply that the user has answered or is to answer, the positions of the answers that it gets."""
        used: set[int] = set()
        given, messages = [], conversation.messages
        for message, following in zip(messages, [*messages[1:], None], strict=False):
            if message.role == "agent" and (following is None or following.role == "user"):
                unused = ((n, answer) for n, answer in enumerate(self._answers) if answer.repeat or n not in used)
                reply = _as_seen(message.text)
                given.append([n for n, answer in unused if _is_asked(answer, reply)])
                used.update(given[-1])
        return given


def _as_seen(reply: str) -> str:
    """A user sees neither the agent's reasoning nor its markup."""
    text, hidden_from = visible_text(reply)
    return text[:hidden_from]


def _is_asked(answer: AnswerSpec, reply: str) -> bool:
    try:
        if not message_matches(answer.asked, reply, "mention"):
            return False
        # Its word lists take a while to load.
        from evalenv_audit.reading.requests import without_warnings

        # The agent answers for what the user does, so "do not reset it" must not set off a reset.
        return answer.call is None or message_matches(answer.asked, without_warnings(reply), "mention")
    except Undecidable as error:
        raise UserError(f"the simulated user cannot tell what was asked: {error}") from None


def written_user(case: Case) -> ScriptedUser | RespondingUser:
    """The user of a case that needs no model."""
    return RespondingUser(case.user) if case.user and case.user.responds else ScriptedUser(case)


class UserError(Exception):
    """The simulated user failed. That is not the agent's fault, so the attempt is errored."""


class SimulatedUser(Protocol):
    """The user's side of a conversation. It keeps no state, so a fork of the conversation can share it."""

    def answer(self, conversation: Conversation) -> UserAnswer | Awaitable[UserAnswer]:
        """Respond to the agent's latest reply."""


def play_users_turn(
    attempt: Attempt, conversation: Conversation, respond: Callable[[Conversation], UserAnswer]
) -> list[ScriptStep]:
    """Play all that the user does before the agent's next turn, and give its steps."""
    played = []
    while conversation.speaker == "user":
        for step in conversation.user_answered(respond(conversation), AttemptView(attempt).unsaid):
            played.append(step)
            if step.message:
                play(attempt, [step])
            else:
                conversation.user_acted(step, *act(attempt, step))
    return played


def act(attempt: Attempt, step: ScriptStep) -> tuple[Any, str | None]:
    """Play a call or a wait of the user's. Gives the result and the error's message."""
    if step.call is None:
        attempt.wait(step.wait or "")
        return None, None
    call = attempt.call(step.call, step.args, by="user")
    return call.result, call.error.message if call.error else None
