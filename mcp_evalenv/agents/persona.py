"""A user who is played by a model."""

import re
from collections.abc import Sequence

from evalenv_audit.report import Message
from evalenv_judge.chat import Entry, ModelError, ModelSetupError, Reply
from evalenv_judge.models import load_model
from mcp_evalenv.agents.model import TracedModel
from mcp_evalenv.agents.protocol import AgentError
from mcp_evalenv.agents.trace import Trace
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MESSAGE_CHARACTERS

END_MARKER = "###STOP###"

# Models space it out, and set it in bold, code or quotes.
_MARKER = re.compile(r"""([*`"]{0,3})#{2,6} ?STOP ?#{2,6}\1\.?""", re.IGNORECASE)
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


async def check_user_model(model: str) -> None:
    """Raise `EvalEnvError` if it cannot play a user, without spending money."""
    try:
        load_model(model)
    except ModelSetupError as error:
        raise EvalEnvError(f"the simulated user cannot start: {error}") from None


class Persona:
    def __init__(self, model: str, persona: str, task: str, trace: Trace) -> None:
        self.ended = False
        """Once true, the message last given was the user's last."""
        self._model, self._trace = load_model(model), trace
        self._instructions = _INSTRUCTIONS.format(persona=persona.strip(), task=task.strip(), marker=END_MARKER)

    async def answer(self, conversation: Sequence[Message]) -> str | None:
        if self.ended:
            return None
        reply = await self._ask([_seen_by_the_user(message) for message in conversation])
        if reply.cut or len(reply.text) > MESSAGE_CHARACTERS:
            raise AgentError("the simulated user's answer was too long")
        words = reply.text
        while _MARKER.search(words):
            words, self.ended = _MARKER.sub("", words), True
        if not (words.strip() or self.ended):
            raise AgentError("the simulated user's answer was empty")
        return words.strip() or None

    async def _ask(self, history: list[Entry]) -> Reply:
        try:
            async with self._model.connect() as connection:
                return await TracedModel(connection, self._trace).request(self._instructions, history)
        except ModelError as error:
            raise AgentError(f"the simulated user failed: {error}", retry=error.retry) from None


def _seen_by_the_user(message: Message) -> Entry:
    """The roles are swapped: the model speaks as the user. Providers refuse an empty message."""
    if message.role == "user":
        return Reply(message.text)
    return message.text if message.text.strip() else _SILENCE
