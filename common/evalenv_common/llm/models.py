"""From `PROVIDER:NAME` to a model that can be asked.

    model = load_model("anthropic:NAME")
    async with connect(model) as connection:
        reply = await connection.request("Be brief.", ["Hello"])

`evalenv_common.llm.chat` has the types of a history, and the errors.
"""

import os
import re
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import pydantic

from evalenv_common.llm.chat import OWN_URLS, REQUEST_SECONDS, Api, LanguageModel, ModelSetupError, Tuning
from evalenv_common.model import Model, Text
from evalenv_common.text import show, suggestion

if TYPE_CHECKING:
    from evalenv_common.llm.connection import Connection


EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

# Plain `openai` chooses by its endpoint.
_APIS: dict[str, Api | None] = {
    "anthropic": "anthropic-messages",
    "openai": None,
    "openai-chat": "openai-chat",
    "openai-responses": "openai-responses",
}
_OTHER_PREFIXES = {
    "alibaba": ("DASHSCOPE_",),
    "bedrock": ("AWS_",),
    "cohere": ("CO_",),
    "gateway": ("PYDANTIC_AI_GATEWAY_",),
    "google": ("GEMINI_",),
    "huggingface": ("HF_",),
}


def connect(model: LanguageModel) -> AbstractAsyncContextManager["Connection"]:
    """A connection to the model. The SDKs take seconds to import, so they are imported only here."""
    from evalenv_common.llm.connection import open_connection

    return open_connection(model)


def load_model(
    spelled: str, tuning: Tuning | None = None, *, base_url: str | None = None, key_variable: str | None = None
) -> LanguageModel:
    """Raises `ModelSetupError`, and makes no request. The first call takes seconds, so make it outside any timeout."""
    provider, _, name = (part.strip() for part in spelled.partition(":"))
    if not name:
        raise ModelSetupError(
            f"{show(spelled)} does not name a model\n  Write PROVIDER:NAME. "
            f"Providers: {', '.join(_APIS)}, and the others of pydantic-ai"
        )
    tuning = tuning or Tuning()
    if (effort := tuning.reasoning_effort) not in (None, *EFFORTS):
        raise ModelSetupError(f"{show(effort)} is no reasoning effort\n  {suggestion(str(effort), EFFORTS, 'Choices')}")
    url = _checked_url(base_url, "base_url")
    if provider in _APIS:
        vendor = provider.partition("-")[0].upper()
        key_variable = key_variable or f"{vendor}_API_KEY"
        url = url or _checked_url(os.getenv(f"{vendor}_BASE_URL"), f"{vendor}_BASE_URL")
        # OpenAI's newer models take tools with reasoning only over Responses, which few other endpoints have.
        api = _APIS[provider] or ("openai-chat" if url else "openai-responses")
        url = url or OWN_URLS[vendor]
    else:
        api = "other"
    key = _checked_key(key_variable, spelled) if key_variable else ""
    model = LanguageModel(f"{provider}:{name}", name, api, tuning, key_variable or "", key, url or "")

    from evalenv_common.llm.connection import warm_up

    warm_up(model)
    return model


def provider_variables(spelled: str) -> set[str]:
    """The variables that are set, and by their names may configure a provider that pydantic-ai sets up."""
    provider = spelled.partition(":")[0].strip()
    vendor = re.split("[-/]", provider)[0]
    prefixes = (f"{vendor.upper()}_", *_OTHER_PREFIXES.get(vendor, ()))
    return set() if provider in _APIS else {name for name in os.environ if name.startswith(prefixes)}


def _checked_key(variable: str, model: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key:
        mend = "Set it to your key, or to any word for an endpoint that takes none."
        raise ModelSetupError(f"the model {show(model)} needs {variable}, which is not set\n  {mend}")
    if not (key.isascii() and key.isprintable()):
        raise ModelSetupError(f"{variable} holds a character that no key has\n  Copy the key again.")
    return key


def _checked_url(url: str | None, source: str) -> str | None:
    """An error does not quote it, since it may hold a password."""
    if not (url := (url or "").strip()):
        return None
    if not is_web_url(url):
        raise ModelSetupError(f"{source} is not an http or https URL\n  For example: http://localhost:8000/v1")
    return url.rstrip("/")


def is_web_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False


class ModelOptions(Model):
    """The model's options that a judge and the `model` agent share."""

    temperature: float | None = pydantic.Field(default=None, ge=0, le=2)
    max_tokens: pydantic.PositiveInt | None = None
    request_timeout: pydantic.PositiveFloat = REQUEST_SECONDS
    cache: bool | None = None
    base_url: Text | None = None
    api_key_env: Text | None = None

    @pydantic.field_validator("api_key_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name is not None and not (name.isidentifier() and name.isupper()):
            raise ValueError("must be the name of an environment variable, in capitals\nDo not give the key itself.")
        return name

    def load(self, model: str, reasoning_effort: str | None) -> LanguageModel:
        tuning = Tuning(reasoning_effort, self.temperature, self.max_tokens, self.cache, self.request_timeout)
        return load_model(model, tuning, base_url=self.base_url, key_variable=self.api_key_env)
