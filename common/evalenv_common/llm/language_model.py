"""A model, with its endpoint, its key and its settings."""

from dataclasses import dataclass, field
from typing import Literal

Api = Literal["anthropic-messages", "openai-chat", "openai-responses", "other"]
"""`other` is whatever pydantic-ai uses for the provider."""
REQUEST_SECONDS = 240
OWN_URLS = {"ANTHROPIC": "https://api.anthropic.com", "OPENAI": "https://api.openai.com/v1"}


@dataclass(frozen=True)
class Tuning:
    """The settings that are sent with each request to a model. None leaves one at its default."""

    reasoning_effort: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    cache: bool | None = None
    """Whether to ask Anthropic for prompt caching. By default, only at its own endpoint."""
    request_timeout: float = REQUEST_SECONDS
    """For one request with all its retries."""


@dataclass(frozen=True)
class LanguageModel:
    """One model of one provider, with what is needed to reach it."""

    id: str
    """`PROVIDER:NAME`, by which its usage is priced."""
    name: str
    api: Api
    tuning: Tuning
    key_variable: str
    key: str = field(repr=False)
    base_url: str = field(repr=False)
    """For the API `other`, these three are empty unless they were given, as pydantic-ai finds its own."""

    @property
    def at_own_endpoint(self) -> bool:
        return self.base_url in OWN_URLS.values()
