"""A bot behind OpenAI's Chat Completions. It keeps no state, so each request has the whole history."""

import os
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

import pydantic

from evalenv_common.llm.chat import ending_of
from evalenv_common.llm.usage import Usage
from evalenv_common.model import Model, Text
from evalenv_common.text import show
from mcp_evalenv.agents.base import AgentError, cut_off
from mcp_evalenv.agents.chat.templates import OF_ATTEMPT, OF_TURN, Template, variable, with_base
from mcp_evalenv.agents.chat.transport import HEALTH_SECONDS, UNHEALTHY_STATUSES, Aside, Ask, Transport, Values, text_of
from mcp_evalenv.agents.settings import AgentSettings, checking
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

    def __init__(self, address: str, settings: AgentSettings) -> None:
        address, _, model = address.partition("#")
        self._completions = Template("message", "POST", (*OF_ATTEMPT, *OF_TURN), settings.flags)
        self._models = Template("health check", "GET", (*OF_ATTEMPT, *OF_TURN), settings.flags)
        with checking(OpenAiChannelOptions, settings.options) as (options, node):
            self._model, self._system = options.model or unquote(model), options.system
            use, key = node._replace(path="use"), _key_header(options, node)
            base, mark, query = with_base(address, use).partition("?")
            base = base.rstrip("/")
            base = f"{base}/v1" if base.count("/") == 2 else base.removesuffix(_ROUTE)
            for template, route in ((self._completions, _ROUTE), (self._models, "/models")):
                template.set_url(f"{base}{route}{mark}{query}", use)
                template.add_headers(key, node)
                template.add_headers(options.headers, node / "headers")
            for name in options.body.keys() & {"messages", "stream"}:
                (node / "body" / name).error("the channel sets this itself", "Remove it.")
            effort = {"reasoning_effort": settings.reasoning_effort} if settings.reasoning_effort else {}
            self._completions.set_body(effort | options.body, node / "body")
            self._completions.check_text(options.system, node / "system")

    async def health(self, transport: Transport) -> str:
        """Many bots have no list of models, so only a sure sign counts against one."""
        answer = await transport.ask(self._models.request({}), HEALTH_SECONDS)
        # The bot may take the attempt's token for its key, and there is none yet.
        if answer.status == 401 and self._models.used.isdisjoint(OF_ATTEMPT):
            raise AgentError(f"{answer.error()}\n  Set {KEY_VARIABLE}, or name a variable as the option api_key_env.")
        if answer.status in UNHEALTHY_STATUSES:
            raise answer.error()
        if not self._model:
            try:
                [only] = transport.document(answer)["data"]
                self._model = str(only["id"])
            except (AgentError, LookupError, TypeError, ValueError):
                self._model = _ANY_MODEL
        return f"{self._model} at {answer.request.origin}"

    def open(self, transport: Transport, values: Values, aside: Aside) -> AbstractAsyncContextManager[Ask]:
        return nullcontext(partial(self._ask, transport, values, aside))

    async def _ask(self, transport: Transport, values: Values, aside: Aside) -> str:
        request, prompt = self._completions.request(values), self._completions.text(self._system, values)
        messages = [*([{"role": "system", "content": prompt}] if prompt.strip() else []), *values["messages"]]
        body = {"model": self._model, **request.body, "messages": messages, "stream": False}
        answer = await transport.ask(request._replace(body=body))
        document = transport.document(answer)
        try:
            choice = document["choices"][0]
            message = choice["message"]
            reply = text_of(message.get("content")) or text_of(message.get("refusal"))
        except (LookupError, TypeError, ValueError, AttributeError):
            transport.log_body(answer)
            raise AgentError("the bot's answer is no chat completion") from None
        transport.trace.add_request(f"openai:{body['model']}", _usage_in(document))
        if isinstance(thinking := message.get("reasoning_content"), str) and thinking:
            transport.trace.event("thinking", thinking)
        if failure := _why_unfinished(choice.get("finish_reason"), message, reply):
            aside(reply)
            raise failure
        return reply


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


def _usage_in(completion: Any) -> Usage | None:
    with suppress(AttributeError, LookupError, TypeError):
        usage = completion["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        fresh, output = usage["prompt_tokens"] - cached, usage["completion_tokens"]
        if all(isinstance(count, int) and 0 <= count < _MOST_TOKENS for count in (fresh, cached, output)):
            return Usage.of_request(input_tokens=fresh, output_tokens=output, cache_read_tokens=cached)
    return None
