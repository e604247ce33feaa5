"""Sets pydantic-ai and each provider's SDK up for a model. Importing this takes seconds."""

import ssl
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import httpx2
from pydantic_ai.models import Model
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings

if TYPE_CHECKING:
    from evalenv_common.llm.language_model import LanguageModel

_CONNECT_SECONDS = 15
# pydantic-ai would rewrite tool schemas, and refuse by a model's name what its endpoint may well accept.
_PROFILE = cast(
    ModelProfile, {"json_schema_transformer": None, "openai_chat_function_tools_require_reasoning_off": False}
)


@cache
def _tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def http_client() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(verify=_tls(), timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS))


def backend_for(model: "LanguageModel", http: httpx2.AsyncClient) -> Model:
    """The SDKs' own retries are off, since they miss a stream that breaks halfway."""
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


def settings_for(model: "LanguageModel") -> ModelSettings:
    tuning = model.tuning
    settings: dict[str, Any] = {"temperature": tuning.temperature, "max_tokens": tuning.max_tokens}
    if model.api == "anthropic-messages":
        settings["thinking"] = False if tuning.reasoning_effort == "none" else tuning.reasoning_effort
        settings["cache"] = model.at_own_endpoint if tuning.cache is None else tuning.cache
        if tuning.temperature is not None:
            # Later versions of the API take no temperature.
            settings["extra_headers"] = {"anthropic-version": "2023-06-01"}
    else:
        # Given as `thinking`, it would be dropped in silence for a name that pydantic-ai does not know.
        settings["openai_reasoning_effort"] = tuning.reasoning_effort
    return cast(ModelSettings, {name: value for name, value in settings.items() if value is not None})


@cache
def warm_up(model: "LanguageModel") -> None:
    """Load now what the libraries would load in the first request, where it would count as the model's time."""
    import evalenv_common.llm.connection  # noqa: F401

    backend: Any = backend_for(model, http_client())
    route = {"anthropic-messages": "beta.messages", "openai-chat": "chat.completions", "openai-responses": "responses"}
    attrgetter("profile", f"client.{route[model.api]}")(backend)
