"""What the /admin routes take."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic

from evalenv_common.model import Model
from evalenv_common.text import printable
from mcp_evalenv.server.rejections import Rejected

M = TypeVar("M", bound=Model)

_Label = Annotated[str, pydantic.Field(min_length=1, max_length=2000)]
_Whole = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
_MOST_PROBLEMS = 5


class Opening(Model):
    """The fields that the requests for a new attempt and for a fork share."""

    ttl: float | None = pydantic.Field(default=None, gt=0, le=1e9)
    owner: _Label | None = None
    run: _Label | None = None
    labels: dict[_Label, _Label | _Whole] = pydantic.Field(default_factory=dict, max_length=20)
    all_messages: bool = False
    """The caller will record every message, so an attempt without any was silent, not unseen."""


class NewAttempt(Opening):
    """A request to start an attempt."""

    environment: str
    case: str
    spec_hash: str | None = None


class Fork(Opening):
    """A request to fork an attempt at a call."""

    at: int | None = None


class NewMessage(Model):
    """A request to log a message."""

    role: Literal["agent", "user", "aside"]
    text: str


class NewUserCall(Model):
    """A request to call a tool as the user."""

    tool: str
    args: Any = None


class Wait(Model):
    """A request to move an attempt's clock on."""

    duration: str


class Finish(Model):
    """A request to finish an attempt."""

    reply: str | None = None
    stopped: str | None = None
    error: str | None = None


class ListQuery(Model):
    """The filters and the page of a list of attempts."""

    owner: str | None = None
    run: str | None = None
    open: bool | None = None
    limit: int = pydantic.Field(default=100, ge=1, le=1000)
    cursor: _Whole | None = None


class Auditing(Model):
    """The options of a request for an audit."""

    strict: bool = False


class Packing(Model):
    """Whether a packed attempt comes with its environment."""

    environment: bool = False


def parsed(model: type[M], given: bytes | dict[str, str]) -> M:
    """From a body or a query. Raises `Rejected`."""
    try:
        if isinstance(given, dict):
            return model.model_validate(given)
        return model.model_validate_json(given.removeprefix(b"\xef\xbb\xbf").strip() or b"{}", strict=True)
    except pydantic.ValidationError as error:
        problems = [
            f"{printable('.'.join(map(str, problem['loc']))[:100]) or 'the body'}: {problem['msg']}"
            for problem in error.errors()[:_MOST_PROBLEMS]
        ]
        message = f"{'; '.join(problems)}. This route takes {', '.join(model.model_fields)}."
        raise Rejected(400, "bad_request", message) from None
