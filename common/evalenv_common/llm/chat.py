"""Models, conversations with them and the ways that a request fails, in one form for every provider."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from evalenv_common.llm.attachments import Attachment
from evalenv_common.llm.usage import Usage

Api = Literal["anthropic-messages", "openai-chat", "openai-responses", "other"]
"""`other` is whatever pydantic-ai uses for the provider."""
REQUEST_SECONDS = 240
OWN_URLS = {"ANTHROPIC": "https://api.anthropic.com", "OPENAI": "https://api.openai.com/v1"}

ToolChoice = Literal["auto", "required", "none"]


# Providers have no standard words for why an answer ended, or why a request was refused.
_TOOLS = re.compile(r"(?<![a-z])(tools?|functions?)(?![a-z])", re.IGNORECASE)
_LACKING = re.compile(r"support|requires|not enabled|not implemented", re.IGNORECASE)

Ending = Literal["whole", "cut", "broken", "filtered"]
"""`cut` is the model's own doing, as when it runs out of tokens. `broken` and `filtered` are the provider's."""

_ENDINGS: dict[Ending, re.Pattern[str]] = {
    "cut": re.compile("length|max_(output_)?tokens|context_window|repetition"),
    "filtered": re.compile("filter|refusal|guardrail|safety|sensitive|recitation|prohibited|blocklist"),
    "broken": re.compile("error|abort|fail|cancel|interrupt|timeout|insufficient"),
}
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|(exceed(s|ed)?|(long|great|larg)er than) [a-z' ]{0,24}context"
    r"|maximum (context|prompt) length|exceeds the maximum (allowed (input )?length|number of tokens)"
    r"|prompt is too long|reduce the length of the messages|request_too_large"
)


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


@dataclass(frozen=True)
class ModelTool:
    """A tool that is offered to a model."""

    name: str
    description: str
    schema: dict[str, Any]


@dataclass(frozen=True)
class ModelToolCall:
    """A model's request to call a tool."""

    id: str
    name: str
    arguments: str
    """As the model wrote them, so they need not be JSON."""


@dataclass(frozen=True)
class ModelToolResult:
    """The result of a tool call, as it is sent back to the model."""

    call: ModelToolCall
    text: str
    is_error: bool = False
    images: tuple[tuple[str, str], ...] = ()
    """The media type and the base64 of each."""


@dataclass(frozen=True)
class Reply:
    """A model's reply: its text, its tool calls and its usage."""

    text: str
    calls: tuple[ModelToolCall, ...] = ()
    thinking: str = ""
    usage: Usage | None = None
    """None if the provider did not say."""
    cut: bool = False
    """It ends at the limit on tokens, so its text or its last call may be incomplete."""
    served_by: str | None = None
    """The model's name, as the provider gave it."""
    original: Any = field(default=None, repr=False, compare=False)
    """What is sent back when this is part of a history: thinking must return with its signature."""


@dataclass(frozen=True)
class MessageWithFiles:
    """A user's message that images or PDFs follow."""

    text: str
    attachments: tuple[Attachment, ...]


Entry = str | MessageWithFiles | Reply | ModelToolResult
"""Of a history. Plain text is the user's."""


class ModelSetupError(Exception):
    """The model cannot be used as it was named. No request has been made."""


class ModelError(Exception):
    """A request failed. The message holds no key and no prompt.

    `detail` has the provider's own words. They hold no key either, but may quote the prompt, so keep them out of logs.
    """

    def __init__(self, message: str, *, retry: bool, status: int | None = None, detail: str = "") -> None:
        super().__init__(message)
        self.retry, self.status, self.detail = retry, status, detail


class ContextOverflow(ModelError):
    """The conversation does not fit in the model's context."""


def is_refusal(error: ModelError) -> bool:
    return (error.status in (400, 422) and not isinstance(error, ContextOverflow)) or refuses_tools(error)


def refuses_tools(error: ModelError) -> bool:
    """No status or code is agreed for it, so this goes by the provider's words."""
    if isinstance(error, ContextOverflow) or not _TOOLS.search(error.detail):
        return False
    return error.status in (400, 422) or (error.status in (404, 500, 501) and bool(_LACKING.search(error.detail)))


def ending_of(reason: object) -> Ending:
    """From a `finish_reason` or a `stop_reason`."""
    word = reason.lower() if isinstance(reason, str) else ""
    return next((ending for ending, words in _ENDINGS.items() if words.search(word)), "whole")


def says_overflow(error: str) -> bool:
    """Whether an error says that the conversation does not fit in the model's context."""
    return bool(_OVERFLOW.search(error.replace("\\'", "'").lower()))
