"""The agent `chat:`, which carries on a conversation over a channel."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mcp_evalenv.agents.base import AgentError, AgentStopped, Briefing, Trace, Turn
from mcp_evalenv.agents.chat.http_channel import HttpChannel
from mcp_evalenv.agents.chat.openai_channel import OpenAiChannel
from mcp_evalenv.agents.chat.transport import Channel, Transport, Values
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError


class Chat:
    """The agent `chat:`, a deployed bot that is reached over a channel."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def check(self) -> str:
        self._channel = _channel_of(self._settings)
        try:
            async with Transport(Trace()) as transport:
                return await self._channel.health(transport)
        except (AgentError, AgentStopped) as error:
            raise EvalEnvError(str(error)) from None

    @asynccontextmanager
    async def session(self, briefing: Briefing) -> AsyncIterator[Turn]:
        values: Values = {
            "conversation": str(uuid.uuid4()),
            "policy": briefing.policy,
            "attempt": briefing.attempt,
            "server_url": briefing.url,
            "mcp_url": briefing.mcp_url,
            "token": briefing.token,
        }
        briefing.trace.details["conversation"] = values["conversation"]
        history: list[dict[str, str]] = []
        transport = Transport(briefing.trace, briefing.token)
        async with transport, self._channel.open(transport, values, briefing.aside) as ask:

            async def turn(message: str) -> str:
                values.update(message=message, message_id=str(uuid.uuid4()), turn=len(history) // 2 + 1)
                values["history"] = history.copy()
                history.append({"role": "user", "content": message})
                values["messages"] = history.copy()
                reply = await ask()
                if not reply.strip():
                    raise AgentStopped("the bot's reply was empty")
                history.append({"role": "assistant", "content": reply})
                return reply

            yield turn


def _channel_of(settings: AgentSettings) -> Channel:
    argument = settings.argument
    if argument.partition(":")[0] == "openai":
        return OpenAiChannel(argument.partition(":")[2].strip(), settings)
    if settings.options.keys() & {"start", "send", "poll"}:
        return HttpChannel("" if argument == "http" else argument, settings)
    if argument in ("", "http"):
        raise EvalEnvError(
            "the agent chat needs a bot\n"
            "  Write chat:URL for an OpenAI-compatible one, or describe its requests under `options.send`."
        )
    return OpenAiChannel(argument, settings)
