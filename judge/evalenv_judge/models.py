"""From `PROVIDER:NAME` to a model that can be asked.

    model = load_model("anthropic:NAME")
    async with model.connect() as connection:
        reply = await connection.request("Be brief.", ["Hello"])

`evalenv_judge.chat` has the types of a history, and the errors.
"""

import os
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from evalenv_audit.wording import show, suggestion
from evalenv_judge.chat import ModelSetupError

if TYPE_CHECKING:
    from evalenv_judge.connection import Connection

Api = Literal["anthropic-messages", "openai-chat", "openai-responses"]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
REQUEST_SECONDS = 240

# Plain `openai` chooses by its endpoint.
_APIS: dict[str, Api | None] = {
    "anthropic": "anthropic-messages",
    "openai": None,
    "openai-chat": "openai-chat",
    "openai-responses": "openai-responses",
}
_OWN_URLS = {"ANTHROPIC": "https://api.anthropic.com", "OPENAI": "https://api.openai.com/v1"}


@dataclass(frozen=True)
class Tuning:
    """None leaves a setting at its default."""

    reasoning_effort: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    cache: bool | None = None
    """Whether to ask Anthropic for prompt caching. By default, only at its own endpoint."""
    request_timeout: float = REQUEST_SECONDS
    """For one request with all its retries."""


@dataclass(frozen=True)
class LanguageModel:
    id: str
    """`PROVIDER:NAME`, by which its usage is priced."""
    name: str
    api: Api
    tuning: Tuning
    key_variable: str
    key: str = field(repr=False)
    base_url: str = field(repr=False)

    @property
    def at_own_endpoint(self) -> bool:
        return self.base_url in _OWN_URLS.values()

    def connect(self) -> AbstractAsyncContextManager["Connection"]:
        from evalenv_judge.connection import connect

        return connect(self)


def load_model(
    spelled: str, tuning: Tuning | None = None, *, base_url: str | None = None, key_variable: str | None = None
) -> LanguageModel:
    """Raises `ModelSetupError`, and makes no request. The first call takes seconds, so make it outside any timeout."""
    provider, _, name = (part.strip() for part in spelled.partition(":"))
    if not name:
        raise ModelSetupError(
            f"{show(spelled)} does not name a model\n  Write PROVIDER:NAME. Providers: {', '.join(_APIS)}"
        )
    if provider not in _APIS:
        mend = "For a compatible endpoint, write openai:NAME and set OPENAI_BASE_URL."
        raise ModelSetupError(
            f"there is no provider {show(provider)}\n  {suggestion(provider, _APIS, 'Providers')}\n  {mend}"
        )
    tuning = tuning or Tuning()
    if (effort := tuning.reasoning_effort) not in (None, *EFFORTS):
        raise ModelSetupError(f"{show(effort)} is no reasoning effort\n  {suggestion(str(effort), EFFORTS, 'Choices')}")
    vendor = provider.partition("-")[0].upper()
    key_variable = key_variable or f"{vendor}_API_KEY"
    url = _checked_url(base_url, "base_url") or _checked_url(os.getenv(f"{vendor}_BASE_URL"), f"{vendor}_BASE_URL")
    # OpenAI's newer models take tools with reasoning only over Responses, which few other endpoints have.
    api = _APIS[provider] or ("openai-chat" if url else "openai-responses")
    key = _checked_key(key_variable, spelled)
    model = LanguageModel(f"{provider}:{name}", name, api, tuning, key_variable, key, url or _OWN_URLS[vendor])

    from evalenv_judge.providers import warm_up

    warm_up(model)
    return model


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
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        sound = False
    if not sound:
        raise ModelSetupError(f"{source} is not an http or https URL\n  For example: http://localhost:8000/v1")
    return url.rstrip("/")
