"""What a RunSpec may say of each channel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from evalenv_common.model import Model, Text
from mcp_evalenv.errors import EvalEnvError, SpecError
from mcp_evalenv.spec.nodes import Problems, SpecNode
from mcp_evalenv.spec.validation import validated

M = TypeVar("M", bound=Model)

_Method = Annotated[
    Literal["GET", "POST", "PUT", "PATCH"], pydantic.BeforeValidator(lambda v: v.upper() if isinstance(v, str) else v)
]


class RequestStep(Model):
    """The template of one HTTP request to a bot."""

    url: Text
    method: _Method | None = None
    headers: dict[str, Text] = pydantic.Field(default_factory=dict)
    body: Any = None
    failed: Text | None = None


class HealthRequest(RequestStep):
    """The request that asks whether a bot is ready."""

    ready: Text | None = None
    version: Text | None = None


class Start(RequestStep):
    """The request that starts a conversation."""

    keep: dict[str, Text] = pydantic.Field(default_factory=dict)


class Send(Start):
    """The request that sends the user's message."""

    reply: Text | None = None


class Poll(Start):
    """The request that looks for the bot's reply."""

    reply: Text
    ready: Text | None = None
    id: Text | None = None
    messages: Text | None = None
    from_bot: Text | None = None
    every: pydantic.PositiveFloat | None = None
    look_first: bool = True


class HttpChannelOptions(Model):
    """The options of a bot with a JSON API of its own."""

    headers: dict[str, Text] = pydantic.Field(default_factory=dict)
    health: HealthRequest | None = None
    start: Start | None = None
    send: Send
    poll: Poll | None = None


class OpenAiChannelOptions(Model):
    """The options of a bot that speaks Chat Completions."""

    model: Text | None = None
    api_key_env: Text | None = None
    system: Text = "{{policy}}"
    headers: dict[str, Text] = pydantic.Field(default_factory=dict)
    body: dict[str, Any] = pydantic.Field(default_factory=dict)


@contextmanager
def checking(shape: type[M], given: dict[str, Any]) -> Iterator[tuple[M, SpecNode]]:
    """The options and their node. All the problems that were put there are raised at the end."""
    node = SpecNode.root(given, "", Problems())._replace(path="options")
    try:
        options = validated(shape, node)
        if options is None:
            raise SpecError(node.problems.errors)
        yield options, node
        node.problems.raise_any()
    except SpecError as error:
        if all(problem.file for problem in error.problems):
            raise
        # Some values have lost their lines, so the caller names the agent's.
        raise EvalEnvError("\n".join(str(problem).removeprefix(":1: ") for problem in error.problems)) from None
