"""The rules of a conversation between an agent and a user: whose turn it is, what is logged, and when it ends."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from evalenv_audit.report import Message
from evalenv_common.json import dump_json
from evalenv_common.text import plural
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.spec.models import ScriptStep


class UserAnswer(NamedTuple):
    """What a user does after one of the agent's replies."""

    text: str | None
    """None ends the conversation."""
    intent: Literal["more", "goodbye", "last", "unclear"] = "more"
    """After `last`, the agent gets one more turn and the user none. A `goodbye` may still be taken back."""
    steps: Sequence[ScriptStep] = ()
    """Calls and waits, in place of words. The user is asked again once they are played."""


class UserAct(NamedTuple):
    """A call or a wait of the user's, and what came of it."""

    after: int
    """How many of the conversation's messages came before it."""
    step: ScriptStep
    result: Any = None
    error: str | None = None

    @property
    def told(self) -> str:
        """What the user learned from it, as text."""
        if self.error is not None:
            return self.error
        return self.result if isinstance(self.result, str) and self.result.strip() else dump_json(self.result)


class Conversation:
    """Alternates an agent and a user, with no I/O.

    While `speaker` is set, its driver gets that side's words, hands them in, and plays the returned steps on the
    attempt. It reports each call and wait of the user's to `user_acted`. A shallow copy goes on independently.
    """

    def __init__(
        self, case: Case, past: Iterable[Message] = (), acts: Iterable[UserAct] = (), *, most_turns: int | None = None
    ) -> None:
        """`most_turns` caps a conversation whose case sets no limit."""
        self.messages = tuple(message for message in past if message.role != "aside")
        """Those after the task."""
        self.acts = tuple(acts)
        self.speaker: Literal["agent", "user"] | None = "agent"
        """None once it has ended."""
        self.stopped: str | None = None
        """Why the agent was cut off, if that is how it ended."""
        self._limit = case.limits.turns
        self._most_turns = most_turns if self._limit is None else self._limit
        self._said_goodbye = self._user_left = False
        self._events_to_tell = sum(event.say is not None for event in case.events)

    @property
    def latest_acts(self) -> list[UserAct]:
        """Those since the last message."""
        return [act for act in self.acts if act.after == len(self.messages)]

    @property
    def awaits_events(self) -> bool:
        """Whether an event may still give the user something to say."""
        return self._events_to_tell > 0

    @property
    def turns(self) -> int:
        return sum(message.role == "agent" for message in self.messages)

    @property
    def is_out_of_turns(self) -> bool:
        return self._most_turns is not None and self.turns >= self._most_turns

    def agent_replied(self, text: str) -> list[ScriptStep]:
        if len(text) > MESSAGE_CHARACTERS:
            return self._end(f"its reply is longer than the limit of {MESSAGE_CHARACTERS:,} characters")
        self.messages += (Message(role="agent", text=text, after_call=0),)
        self.speaker = None if self._user_left else "user"
        return [ScriptStep(say=text)]

    def user_acted(self, step: ScriptStep, result: Any = None, error: str | None = None) -> None:
        self.acts += (UserAct(len(self.messages), step, result, error),)

    def user_answered(self, answer: UserAnswer, unsaid: Sequence[str] = ()) -> list[ScriptStep]:
        """`unsaid` is what events have given the user to say. It is added, and keeps the conversation going."""
        if answer.steps:
            return list(answer.steps)
        if unsaid:
            self._events_to_tell -= len(unsaid)
            answer = UserAnswer("\n".join(filter(None, [answer.text, *unsaid])))
        if answer.text is None:
            return self._end()
        if self.is_out_of_turns:
            # Our own cap is no rule of the case, so in doubt the goals decide.
            is_wanted = answer.intent == "more" or (answer.intent == "unclear" and self._limit is not None)
            return self._end(f"the user still wanted more after {plural(self.turns, 'turn')}" if is_wanted else None)
        # One goodbye is not the end, as the agent may yet need an answer.
        is_leaving = answer.intent == "last" or (answer.intent == "goodbye" and self._said_goodbye)
        self._user_left = is_leaving and not self.awaits_events
        self._said_goodbye = answer.intent == "goodbye"
        self.messages += (Message(role="user", text=answer.text, after_call=0),)
        self.speaker = "agent"
        return [ScriptStep(user=answer.text)]

    def _end(self, stopped: str | None = None) -> list[ScriptStep]:
        self.speaker, self.stopped = None, stopped
        return []
