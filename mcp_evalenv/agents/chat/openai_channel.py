"""A bot behind OpenAI's Chat Completions. It keeps no state, so each request has the whole history."""

import os
from typing import Any
from urllib.parse import unquote

import pydantic

from evalenv_common.llm.chat import ending_of
from evalenv_common.llm.usage import Usage
from evalenv_common.model import Model, Text
from evalenv_common.text import show
from mcp_evalenv.agents.base import AgentError, cut_off
from mcp_evalenv.agents.chat.templates import OF_ATTEMPT, OF_TURN, Template, variable, with_base
from mcp_evalenv.agents.chat.transport import HEALTH_SECONDS, UNHEALTHY_STATUSES, Aside, Transport, Values, text_of
from mcp_evalenv.agents.settings import AgentSettings, checking
from mcp_evalenv.agents.trace import Trace
from mcp_evalenv.spec.nodes import SpecNode

# Not OPENAI_API_KEY, which most shells have, and which was never meant for this URL.
KEY_VARIABLE = "EVALENV_CHAT_API_KEY"

_ROUTE = "/chat/completions"
_ANY_MODEL = "default"
_MOST_TOKENS = 10**12


class OpenAiChannelOptions(Model):
    """The options of a bot that speaks Chat Completions."""

    model: Text | None = None
    api_key_env: Text | None = None
    system: Text = "{{policy}}"
    headers: dict[str, Text] = pydantic.Field(default_factory=dict)
    body: dict[str, Any] = pydantic.Field(default_factory=dict)


class OpenAiChannel:
    """The channel to a bot that speaks Chat Completions."""

    poll_seconds: float | None = None

    def __init__(self, address: str, settings: AgentSettings) -> None:
        address, _, model = address.partition("#")
        self.completions = Template("message", "POST", (*OF_ATTEMPT, *OF_TURN), settings.flags)
        self._models = Template("health check", "GET", (*OF_ATTEMPT, *OF_TURN), settings.flags)
        with checking(OpenAiChannelOptions, settings.options) as (options, node):
            self.model, self.system = options.model or unquote(model), options.system
            use, key = node._replace(path="use"), _key_header(options, node)
            base, mark, query = with_base(address, use).partition("?")
            base = base.rstrip("/")
            base = f"{base}/v1" if base.count("/") == 2 else base.removesuffix(_ROUTE)
            for template, route in ((self.completions, _ROUTE), (self._models, "/models")):
                template.set_url(f"{base}{route}{mark}{query}", use)
                template.add_headers(key, node)
                template.add_headers(options.headers, node / "headers")
            for name in options.body.keys() & {"messages", "stream"}:
                (node / "body" / name).error("the channel sets this itself", "Remove it.")
            effort = {"reasoning_effort": settings.reasoning_effort} if settings.reasoning_effort else {}
            self.completions.set_body(effort | options.body, node / "body")
            self.completions.check_text(options.system, node / "system")

    async def health(self, transport: Transport) -> str:
        """Many bots have no list of models, so only a sure sign counts against one."""
        answer = await transport.ask(self._models.request({}), HEALTH_SECONDS)
        # The bot may take the attempt's token for its key, and there is none yet.
        if answer.status == 401 and self._models.used.isdisjoint(OF_ATTEMPT):
            raise AgentError(f"{answer.error()}\n  Set {KEY_VARIABLE}, or name a variable as the option api_key_env.")
        if answer.status in UNHEALTHY_STATUSES:
            raise answer.error()
        if not self.model:
            try:
                [only] = transport.document(answer)["data"]
                self.model = str(only["id"])
            except (AgentError, LookupError, TypeError, ValueError):
                self.model = _ANY_MODEL
        return f"{self.model} at {answer.request.origin}"

    async def open(self, transport: Transport, values: Values, aside: Aside) -> "_Conversation":
        return _Conversation(self, transport, values, aside)


class _Conversation:
    def __init__(self, channel: OpenAiChannel, transport: Transport, values: Values, aside: Aside) -> None:
        self._channel, self._transport, self._values, self._aside = channel, transport, values, aside

    async def send(self) -> str:
        channel, transport = self._channel, self._transport
        request = channel.completions.request(self._values)
        prompt = channel.completions.text(channel.system, self._values)
        messages = [*([{"role": "system", "content": prompt}] if prompt.strip() else []), *self._values["messages"]]
        body = {"model": channel.model, **request.body, "messages": messages, "stream": False}
        answer = await transport.ask(request._replace(body=body))
        document = transport.document(answer)
        try:
            choice = document["choices"][0]
            message = choice["message"]
            reply = text_of(message.get("content")) or text_of(message.get("refusal"))
        except (LookupError, TypeError, ValueError, AttributeError):
            transport.log_body(answer)
            raise AgentError("the bot's answer is no chat completion") from None
        _note_usage(document.get("usage"), f"openai:{body['model']}", transport.trace)
        if isinstance(thinking := message.get("reasoning_content"), str) and thinking:
            transport.trace.event("thinking", thinking)
        if failure := _why_unfinished(choice.get("finish_reason"), message, reply):
            self._aside(reply)
            raise failure
        return reply

    async def poll(self) -> None:
        """Every reply comes with its send."""

    async def finish(self) -> None:
        """Each completion has said whether it was whole."""


def _why_unfinished(reason: Any, message: dict[str, Any], reply: str) -> Exception | None:
    ending = ending_of(reason)
    if ending == "cut":
        return cut_off()
    if ending == "broken":
        return AgentError(f"the bot broke off its answer, with the finish_reason {show(reason)}")
    if ending == "filtered" and not message.get("refusal"):
        return AgentError("the bot had its answer withheld by a filter", retry=False)
    if message.get("tool_calls") and (reason == "tool_calls" or not reply):
        return AgentError("the bot asks its client to run tools. Test it as model:openai:NAME", retry=False)
    return None


def _key_header(options: OpenAiChannelOptions, node: SpecNode) -> dict[str, str]:
    name = options.api_key_env
    if name is None:
        name = KEY_VARIABLE if os.environ.get(KEY_VARIABLE, "").strip() else None
    elif not name.isupper():
        (node / "api_key_env").error("must be the name of a variable, in capitals", "Do not give the key itself.")
        return {}
    elif not variable(name, node / "api_key_env"):
        return {}
    return {"Authorization": f"Bearer {{{{env.{name}}}}}"} if name else {}


def _note_usage(usage: Any, model: str, trace: Trace) -> None:
    try:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        fresh, output = usage["prompt_tokens"] - cached, usage["completion_tokens"]
        known = all(isinstance(count, int) and 0 <= count < _MOST_TOKENS for count in (fresh, cached, output))
    except (AttributeError, LookupError, TypeError):
        known = False
    if known and not trace.details.get("usage_unknown"):
        used = Usage.of_request(input_tokens=fresh, output_tokens=output, cache_read_tokens=cached)
        trace.usage_by_model[model] = trace.usage_by_model.get(model, Usage()) + used
    else:
        # A part of the usage would pass for the whole.
        trace.details["usage_unknown"] = True
        trace.usage_by_model.clear()
