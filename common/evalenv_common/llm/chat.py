"""A conversation with a model, and how a request can fail, in one form for every provider."""

from dataclasses import dataclass, field
from typing import Any, Literal

from evalenv_common.llm.usage import Usage

ToolChoice = Literal["auto", "required", "none"]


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


Entry = str | Reply | ModelToolResult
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
