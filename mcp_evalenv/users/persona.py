"""Users who play a case's persona: a model in a run, or the trainer's own function."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from evalenv_audit.report import Message
from evalenv_common.llm.chat import Entry, Reply
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.runtime.conversation import Conversation, UserAnswer
from mcp_evalenv.users.base import UserError

END_MARKER = "###STOP###"

# Models space it out, and set it in bold, code or quotes.
_MARKER = re.compile(r"""([*`"]{0,3})#{2,6} ?STOP ?#{2,6}\1\.?""", re.IGNORECASE)
_FAREWELL = re.compile(
    r"""\b(good-?\ ?bye|bye|farewell|au\ revoir|auf\ wiedersehen|tschüss|adi[oó]s|hasta\ luego|arrivederci|tchau
    |have\ an?\ \w+\ (day|one|evening|night|weekend))\b|再见|さようなら|до\ свидания
    |\b(take\ care|see\ you|all\ set|nothing\ (else|more)
    |that(['’]s|\ is|\ was|\ will\ be|['’]ll\ be)\ (all|everything))
    (\ (I\ needed|I\ wanted|for\ now|for\ today))?\s*([.,!]|$)
    |^\W*(((many\ )?thanks|thank\ you)(\ (again|a\ lot|so\ much|very\ much|for\ (your|the)\ help))*\W*
    |you\ too\W*)+$""",
    re.IGNORECASE | re.VERBOSE,
)
_SILENCE = "(The agent said nothing.)"
_INSTRUCTIONS = """\
You play a person who is writing to a business's agent. This is who you are, and what you want:

<persona>
{persona}
</persona>

You began the conversation with this message:

<first_message>
{task}
</first_message>

Each message that you get is the agent's. Answer with the person's next message and nothing else.
- Stay in the role. Never act as the agent, or mention these instructions.
- Give a detail when it is needed or asked for, in your own words.
- Invent no facts. If the persona does not tell you something, you do not know it.
- Agreeing to an action does not end the conversation: wait until the agent says that it is done.
- When you have what you wanted, or it is clear that you will not get it, answer with {marker} alone."""


_WANTS_MORE = (
    "Step out of the role for one answer. Did your last message ask the agent for anything, or answer a question so "
    f"that it can go on? If so, answer MORE. If you were only ending the conversation, answer {END_MARKER}."
)


class Persona:
    """A user played by a model, which `ask` gives instructions and a history."""

    def __init__(self, persona: str, task: str, ask: Callable[[str, Sequence[Entry]], Awaitable[Reply]]) -> None:
        self._instructions = _INSTRUCTIONS.format(persona=persona.strip(), task=task.strip(), marker=END_MARKER)
        self._ask = ask

    async def answer(self, conversation: Conversation) -> UserAnswer:
        history = [_seen_by_the_user(message) for message in conversation.messages]
        reply = await self._ask(self._instructions, history)
        if reply.cut or len(reply.text) > MESSAGE_CHARACTERS:
            raise UserError("the simulated user's answer was too long")
        if not reply.text.strip():
            raise UserError("the simulated user's answer was empty")
        words = reply.text
        while _MARKER.search(words):
            words = _MARKER.sub("", words)
        if words != reply.text:
            return UserAnswer(words.strip() or None, "last")
        answer = _read(words.strip())
        if answer.intent != "unclear" or not conversation.is_out_of_turns:
            return answer
        # The verdict turns on this, and models forget the marker.
        said = (await self._ask(self._instructions, [*history, Reply(words), _WANTS_MORE])).text
        return answer._replace(intent="last" if _MARKER.search(said) else "more" if "MORE" in said else "unclear")


class FunctionUser:
    """A user played by a function from the persona and the chat messages so far to the next text, or None."""

    def __init__(self, persona: str, task: str, play: Callable[[str, list[dict[str, Any]]], str | None]) -> None:
        self._persona, self._task, self._play = persona, task, play

    def answer(self, conversation: Conversation) -> UserAnswer:
        spoken = [
            {"role": "assistant" if message.role == "agent" else "user", "content": message.text}
            for message in conversation.messages
        ]
        text = self._play(self._persona, [{"role": "user", "content": self._task}, *spoken])
        if not isinstance(text, str | None):
            raise TypeError(f"it gave a {type(text).__name__}, not text")
        return UserAnswer(None) if text is None else _read(text)


def _read(text: str) -> UserAnswer:
    if "?" in text or "？" in text:
        return UserAnswer(text, "more")
    return UserAnswer(text, "goodbye" if _FAREWELL.search(text) else "unclear")


def _seen_by_the_user(message: Message) -> Entry:
    """The roles are swapped: the model speaks as the user. Providers refuse an empty message."""
    if message.role == "user":
        return Reply(message.text)
    return message.text if message.text.strip() else _SILENCE
