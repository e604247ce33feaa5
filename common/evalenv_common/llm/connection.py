"""Makes requests of a model through pydantic-ai, with retries. Importing this takes seconds."""

import asyncio
import inspect
import json
import random
import re
from base64 import b64decode
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any, cast

import httpx2
from pydantic_ai import exceptions, messages
from pydantic_ai.direct import model_request
from pydantic_ai.models import Model, ModelRequestParameters, infer_model, known_model_names
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.providers.gateway import gateway_provider
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from evalenv_common.llm.attachments import PDF
from evalenv_common.llm.chat import (
    ContextOverflow,
    Entry,
    LanguageModel,
    MessageWithFiles,
    ModelError,
    ModelSetupError,
    ModelTool,
    ModelToolCall,
    ModelToolResult,
    Reply,
    ToolChoice,
    ending_of,
    says_overflow,
)
from evalenv_common.llm.usage import Usage
from evalenv_common.tasks import backoff
from evalenv_common.text import show, suggestion

_CONNECT_SECONDS = 15
# pydantic-ai would rewrite tool schemas, and refuse by a model's name what its endpoint may well accept.
_PROFILE = cast(
    ModelProfile, {"json_schema_transformer": None, "openai_chat_function_tools_require_reasoning_off": False}
)
RETRIES = 3
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30
_LONGEST_DETAIL = 2000
_SHORTEST_KEY = 8
# pydantic-ai's profiles do not mark these.
_TEXT_ONLY = re.compile(r"(^|/)(gpt-3\.5|gpt-4(-0613)?$|gpt-oss|o[13]-mini|deepseek-(chat|reasoner)$)")
_CODE = re.compile(r"[a-z_]{3,50}")
_PASSING_STATUSES = (408, 409, 429)
_OVERFLOW_STATUSES = (None, 400, 413, 422, 500)
_tls = cache(httpx2.create_ssl_context)
_COUNTS_OUTPUT = re.compile(r"max_(completion_)?tokens|(in|for) the completion|output tokens")


def http_client() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(verify=_tls(), timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS))


def backend_for(model: LanguageModel, http: httpx2.AsyncClient) -> Model:
    """The SDKs' own retries are off, since they miss a stream that breaks halfway."""
    if model.api == "other":
        return _backend_of_other(model)
    access: dict[str, Any] = {"api_key": model.key, "base_url": model.base_url, "http_client": http, "max_retries": 0}
    if model.api == "anthropic-messages":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        provider = AnthropicProvider(anthropic_client=AsyncAnthropic(**access))
        return AnthropicModel(model.name, provider=provider, profile=_PROFILE)

    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIChatModel if model.api == "openai-chat" else OpenAIResponsesModel
    return kind(model.name, provider=OpenAIProvider(openai_client=AsyncOpenAI(**access)), profile=_PROFILE)


def _backend_of_other(model: LanguageModel) -> Model:
    """It has an HTTP client of its own, and keeps pydantic-ai's changes to schemas, which some providers need."""
    name = model.id.partition(":")[0]
    given: dict[str, Any] = {
        key: value for key, value in (("api_key", model.key), ("base_url", model.base_url)) if value
    }

    def provider(_: str) -> Provider[Any]:
        if name.startswith("gateway/"):
            return gateway_provider(name.removeprefix("gateway/"), **given)
        for key in given.keys() - inspect.signature(kind).parameters.keys():
            raise ModelSetupError(f"the provider {name} takes no {'api_key_env' if key == 'api_key' else key}")
        return cast(Provider[Any], kind(**given))

    try:
        try:
            kind: Any = infer_provider_class(name)
        except ValueError:
            known = dict.fromkeys(["anthropic", "openai", *(known.partition(":")[0] for known in known_model_names())])
            mend = "For a compatible endpoint, write openai:NAME and set OPENAI_BASE_URL."
            raise ModelSetupError(
                f"there is no provider {show(name)}\n  {suggestion(name, known, 'Providers')}\n  {mend}"
            ) from None
        return infer_model(model.id, provider)
    except (ImportError, exceptions.UserError) as error:
        raise ModelSetupError(f"the model {show(model.id)} cannot be set up\n  {error}") from None


def settings_for(model: LanguageModel) -> ModelSettings:
    tuning = model.tuning
    settings: dict[str, Any] = {"temperature": tuning.temperature, "max_tokens": tuning.max_tokens}
    if model.api == "anthropic-messages":
        settings["thinking"] = False if tuning.reasoning_effort == "none" else tuning.reasoning_effort
        settings["cache"] = model.at_own_endpoint if tuning.cache is None else tuning.cache
        if tuning.temperature is not None:
            # Later versions of the API take no temperature.
            settings["extra_headers"] = {"anthropic-version": "2023-06-01"}
    elif model.api == "other":
        effort = tuning.reasoning_effort
        settings["thinking"] = {"none": False, "max": "xhigh"}.get(effort or "", effort)
    else:
        # Given as `thinking`, it would be dropped in silence for a name that pydantic-ai does not know.
        settings["openai_reasoning_effort"] = tuning.reasoning_effort
    return cast(ModelSettings, {name: value for name, value in settings.items() if value is not None})


@cache
def warm_up(model: LanguageModel) -> None:
    """Load now what the libraries would load in the first request, where it would count as the model's time."""
    backend: Any = backend_for(model, http_client())
    route = {"anthropic-messages": "beta.messages", "openai-chat": "chat.completions", "openai-responses": "responses"}
    attrgetter("profile", *([f"client.{route[model.api]}"] if model.api in route else []))(backend)


@cache
def takes(model: LanguageModel, media_type: str) -> bool:
    """False where the model is known to take no such file."""
    profile, kind = backend_for(model, http_client()).profile, "document" if media_type == PDF else "image"
    types = cast(frozenset[str] | None, profile.get(f"supported_{kind}_media_types"))
    flags = (f"supports_{kind}_input", f"openai_chat_supports_{kind}_input")
    allowed = all(profile.get(flag, True) for flag in flags) and (types is None or media_type in types)
    return allowed and not _TEXT_ONLY.search(model.name)


@asynccontextmanager
async def open_connection(model: LanguageModel) -> AsyncIterator["Connection"]:
    async with http_client() as http, backend_for(model, http) as backend:
        yield Connection(model, backend)


class Connection:
    """An open connection to one model."""

    def __init__(self, model: LanguageModel, backend: Model) -> None:
        self.model, self._backend = model, backend

    async def request(
        self,
        system: str,
        history: Sequence[Entry],
        tools: Sequence[ModelTool] = (),
        tool_choice: ToolChoice = "auto",
        *,
        schema: dict[str, Any] | None = None,
    ) -> Reply:
        """Raises `ModelError`. `required` falls back to `auto` for a model that is known not to allow forcing.

        `schema` asks for the provider's structured output, where the model `can_structure`.
        """
        sent, settings = self._messages(system, history), settings_for(self.model)
        if tools and (tool_choice == "none" or (tool_choice == "required" and self.can_force)):
            settings["tool_choice"] = tool_choice
        offered = ModelRequestParameters(
            function_tools=[
                ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.schema)
                for tool in tools
            ]
        )
        if schema and self.can_structure:
            offered.output_mode = "native"
            offered.output_object = OutputObjectDefinition(schema, name="answer", strict=True)
        seconds, tried = self.model.tuning.request_timeout, 0
        try:
            async with asyncio.timeout(seconds):
                while True:
                    try:
                        response = await model_request(
                            self._backend,
                            sent,
                            model_settings=settings,
                            model_request_parameters=offered,
                            instrument=False,
                        )
                        return self._reply(response)
                    except Exception as error:
                        failure = error if isinstance(error, ModelError) else self._failure(error)
                        if _wants_room_for_output(failure, history) and settings.pop("max_tokens", 0):
                            continue
                        if not failure.retry or tried == RETRIES:
                            raise failure from None
                        await asyncio.sleep(_pause(error, tried))
                        tried += 1
        except TimeoutError:
            raise self._error(f"gave no answer within {seconds:g} s", retry=True) from None

    @property
    def can_structure(self) -> bool:
        return self._backend.profile.get("supports_json_schema_output", False)

    @property
    def can_force(self) -> bool:
        profile, effort = self._backend.profile, self.model.tuning.reasoning_effort
        thinks = profile.get("thinking_enabled_by_default", False) if effort is None else effort != "none"
        thinks = thinks or profile.get("thinking_always_enabled", False)
        # Anthropic either refuses to force a model that thinks, or stops its thinking.
        alongside = self.model.api != "anthropic-messages" and profile.get(
            "supports_forced_tool_choice_with_thinking", True
        )
        return profile.get("supports_forced_tool_choice", True) and (alongside or not thinks)

    def _messages(self, system: str, history: Sequence[Entry]) -> list[messages.ModelMessage]:
        sent: list[messages.ModelMessage] = []
        for _, run in groupby(history, key=lambda entry: isinstance(entry, Reply)):
            entries = list(run)
            sent += [_response(entry) for entry in entries if isinstance(entry, Reply)]
            if parts := [self._part(entry) for entry in entries if not isinstance(entry, Reply)]:
                opening = [messages.SystemPromptPart(system)] if system.strip() and not sent else []
                sent.append(messages.ModelRequest([*opening, *parts]))
        return sent

    def _part(self, entry: str | MessageWithFiles | ModelToolResult) -> messages.ModelRequestPart:
        if isinstance(entry, str):
            return messages.UserPromptPart(entry)
        if isinstance(entry, MessageWithFiles):
            parts: list[messages.UserContent] = [entry.text]
            for file in entry.attachments:
                parts += [file.label, messages.BinaryContent(file.content, media_type=file.media_type)]
            return messages.UserPromptPart(parts)
        # Only Anthropic has a flag for it. Elsewhere pydantic-ai would wrap the text in an error of its own.
        flagged = entry.is_error and self.model.api == "anthropic-messages"
        images = [messages.BinaryContent(b64decode(data), media_type=kind) for kind, data in entry.images]
        content = [entry.text, *images] if images else entry.text
        return messages.ToolReturnPart(
            entry.call.name, content, entry.call.id, outcome="failed" if flagged else "success"
        )

    def _reply(self, response: messages.ModelResponse) -> Reply:
        details = response.provider_details or {}
        # pydantic-ai maps only the providers' own words, and keeps none where the model refused in words.
        ending, text = ending_of(details.get("finish_reason")), _text(response) or details.get("refusal") or ""
        if ending == "broken" or response.finish_reason == "error" or response.state != "complete":
            raise self._error("broke off its answer", retry=True)
        if ending == "filtered" or (response.finish_reason == "content_filter" and (response.tool_calls or not text)):
            raise self._error("had its answer withheld by the provider's filter", retry=False)
        return Reply(
            text=text,
            calls=tuple(
                ModelToolCall(call.tool_call_id, call.tool_name, _arguments(call)) for call in response.tool_calls
            ),
            thinking=response.thinking or "",
            usage=_usage(response),
            cut=ending == "cut" or response.finish_reason == "length",
            served_by=response.model_name,
            original=response if response.parts else None,
        )

    def _failure(self, error: Exception) -> ModelError:
        status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else None
        code = getattr(error, "provider_error_code", None) or getattr(error, "provider_error_type", None) or ""
        answered = f"answered {status}" + (f" ({code})" if _CODE.fullmatch(code) and code != self.model.key else "")
        overflowed = isinstance(error, exceptions.ModelContextWindowExceededError) or (
            isinstance(error, exceptions.ModelAPIError) and status in _OVERFLOW_STATUSES and says_overflow(str(error))
        )
        if overflowed:
            what, retry = "has no room in its context for the conversation", False
        elif isinstance(error, exceptions.ModelQuotaExceededError):
            what, retry = "is out of quota or credit", False
        elif status in (401, 403):
            what, retry = f"{answered}: check {self.model.key_variable or 'its key'}", False
        elif status == 404:
            what, retry = f"{answered}: check the model's name and the base URL", False
        elif status is not None and status >= 300:
            what, retry = answered, status >= 500 or status in _PASSING_STATUSES
        elif isinstance(error, exceptions.ModelConnectionError):
            what, retry = "could not be reached, or dropped the connection", True
        elif isinstance(error, exceptions.ModelRequestRejectedError | exceptions.UserError):
            what, retry = "does not take such a request", False
        else:
            what, retry = f"gave an answer that cannot be read ({type(error).__name__})", True
        kind = ContextOverflow if overflowed else ModelError
        detail = str(error)
        if len(self.model.key) >= _SHORTEST_KEY:
            detail = detail.replace(self.model.key, f"[{self.model.key_variable}]")
        return self._error(what, kind, retry=retry, status=status, detail=detail[:_LONGEST_DETAIL])

    def _error(self, what: str, kind: type[ModelError] = ModelError, *, retry: bool, **facts: Any) -> ModelError:
        message = f"the model {self.model.id} {what}; a retry {'may' if retry else 'will not'} help"
        return kind(message, retry=retry, **facts)


def _wants_room_for_output(failure: ModelError, history: Sequence[Entry]) -> bool:
    """vLLM and SGLang refuse a conversation that fits, once less than `max_tokens` is left. Without it they go on."""
    has_grown = any(isinstance(entry, Reply) for entry in history)
    return has_grown and isinstance(failure, ContextOverflow) and bool(_COUNTS_OUTPUT.search(failure.detail))


def _text(response: messages.ModelResponse) -> str:
    """The Responses API may give several messages, such as commentary and a final answer, each with its own id."""
    runs = groupby(response.parts, key=lambda part: (part.id,) if isinstance(part, messages.TextPart) else None)
    texts = ("".join(part.content for part in run if isinstance(part, messages.TextPart)) for _, run in runs)
    return "\n\n".join(filter(None, texts))


def _pause(error: Exception, tried: int) -> float:
    first = _FIRST_PAUSE_SECONDS * random.uniform(0.75, 1)
    return backoff(tried, first, _LONGEST_PAUSE_SECONDS, getattr(error, "retry_after", None))


def _response(reply: Reply) -> messages.ModelResponse:
    if isinstance(reply.original, messages.ModelResponse):
        return reply.original
    calls = [messages.ToolCallPart(call.name, call.arguments, call.id) for call in reply.calls]
    return messages.ModelResponse([*([messages.TextPart(reply.text)] if reply.text else []), *calls])


def _arguments(call: messages.ToolCallPart) -> str:
    if isinstance(call.args, str):
        return call.args.strip() or "{}"
    return json.dumps(call.args or {}, ensure_ascii=False)


def _usage(response: messages.ModelResponse) -> Usage | None:
    """pydantic-ai counts cached tokens within the input, and gives zeros where the provider gave nothing."""
    used = response.usage
    if not used.input_tokens:
        return None
    return Usage.of_request(
        input_tokens=max(used.input_tokens - used.cache_read_tokens - used.cache_write_tokens, 0),
        output_tokens=used.output_tokens,
        cache_read_tokens=used.cache_read_tokens,
        cache_write_tokens=used.cache_write_tokens,
    )
