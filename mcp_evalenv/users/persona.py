"""Users who play a case's persona: a model in a run, or the trainer's own function."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from evalenv_audit.report import Message
from evalenv_common.json import dump_json, load_json
from evalenv_common.llm.chat import Entry, ModelTool, ModelToolCall, ModelToolResult, Reply
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.runtime.conversation import Conversation, UserAct, UserAnswer
from mcp_evalenv.spec.models import ScriptStep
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

_TOOLS = """
- Your tools are what the person can do and check for themselves. Use one only when the agent asks you to, and then \
tell the agent what you saw. The agent sees neither your calls nor their results."""
_MOST_CALLS_IN_A_TURN = 20

_WANTS_MORE = (
    "Step out of the role for one answer. Did your last message ask the agent for anything, or answer a question so "
    f"that it can go on? If so, answer MORE. If you were only ending the conversation, answer {END_MARKER}."
)


class Persona:
    """A user played by a model, which `ask` gives instructions and a history."""

    def __init__(
        self,
        persona: str,
        task: str,
        ask: Callable[[str, Sequence[Entry], Sequence[ModelTool]], Awaitable[Reply]],
        tools: Sequence[dict[str, Any]] = (),
    ) -> None:
        self._instructions = _INSTRUCTIONS.format(persona=persona.strip(), task=task.strip(), marker=END_MARKER)
        self._instructions += _TOOLS if tools else ""
        self._tools = [ModelTool(tool["name"], tool["description"], tool["input_schema"]) for tool in tools]
        self._ask = ask

    async def answer(self, conversation: Conversation) -> UserAnswer:
        history = list(_history(conversation))
        reply = await self._ask(self._instructions, history, self._tools)
        if reply.cut or len(reply.text) > MESSAGE_CHARACTERS:
            raise UserError("the simulated user's answer was too long")
        if reply.calls and self._tools:
            return _calling(conversation, [(call.name, _arguments(call)) for call in reply.calls])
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
        said = (await self._ask(self._instructions, [*history, Reply(words), _WANTS_MORE], self._tools)).text
        return answer._replace(intent="last" if _MARKER.search(said) else "more" if "MORE" in said else "unclear")


class FunctionUser:
    """A user played by a function from the persona and the chat messages so far to the next text, a call, or None."""

    def __init__(self, persona: str, task: str, play: Callable[[str, list[dict[str, Any]]], object]) -> None:
        self._persona, self._task, self._play = persona, task, play

    def answer(self, conversation: Conversation) -> UserAnswer:
        spoken = [
            {"role": "tool", "name": part.step.call, "args": part.step.args, "content": part.told}
            if isinstance(part, UserAct)
            else {"role": "assistant" if part.role == "agent" else "user", "content": part.text}
            for part in _messages_and_calls(conversation)
        ]
        text = self._play(self._persona, [{"role": "user", "content": self._task}, *spoken])
        if isinstance(text, dict) and isinstance(text.get("call"), str):
            return _calling(conversation, [(text["call"], text.get("args"))])
        if not isinstance(text, str | None):
            raise TypeError(f"it gave a {type(text).__name__}, not text")
        return UserAnswer(None) if text is None else _read(text)


def _read(text: str) -> UserAnswer:
    if "?" in text or "？" in text:
        return UserAnswer(text, "more")
    return UserAnswer(text, "goodbye" if _FAREWELL.search(text) else "unclear")


def _calling(conversation: Conversation, calls: Sequence[tuple[str, Any]]) -> UserAnswer:
    if len(conversation.latest_acts) + len(calls) > _MOST_CALLS_IN_A_TURN:
        raise UserError(f"the simulated user made more than {_MOST_CALLS_IN_A_TURN} calls in one turn")
    return UserAnswer(None, steps=[ScriptStep(call=tool, args=args, by="user") for tool, args in calls])


def _arguments(call: ModelToolCall) -> Any:
    """Text that is no JSON goes on as it is, and makes the call invalid."""
    with suppress(ValueError, RecursionError):
        return load_json(call.arguments or "{}")
    return call.arguments


def _messages_and_calls(conversation: Conversation) -> Iterator[Message | UserAct]:
    for position, message in enumerate(conversation.messages, 1):
        yield message
        yield from (act for act in conversation.acts if act.after == position and act.step.call)


def _history(conversation: Conversation) -> Iterator[Entry]:
    """The roles are swapped: the model speaks as the user. Providers refuse an empty message."""
    for position, part in enumerate(_messages_and_calls(conversation)):
        if isinstance(part, UserAct):
            args = part.step.args if isinstance(part.step.args, dict) else {}
            call = ModelToolCall(f"call{position:05}", part.step.call or "", dump_json(args))
            yield from (Reply("", (call,)), ModelToolResult(call, part.told, part.error is not None))
        elif part.role == "user":
            yield Reply(part.text)
        else:
            yield part.text if part.text.strip() else _SILENCE
