"""The `sandbox` setting, and the providers that it can name."""

from contextlib import suppress
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

import pydantic

from evalenv_common.model import Model, Text
from evalenv_common.text import show, suggestion
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.sandbox.base import Access, SandboxProvider

ENTRY_POINT_GROUP = "mcp_evalenv.sandboxes"
UNCONFINED = "none"
DEFAULT = "local"

_BUILT_IN = {
    **dict.fromkeys(("local", "bubblewrap", "landlock", "seatbelt"), "mcp_evalenv.sandbox.local:LocalProvider"),
    "container": "mcp_evalenv.sandbox.container:ContainerProvider",
    UNCONFINED: "mcp_evalenv.sandbox.local:UnconfinedProvider",
}

M = TypeVar("M", bound=Model)


class SandboxSettings(Model):
    """An agent's choice of sandbox: `NAME`, or `{use: NAME, ...}` with the provider's own options."""

    model_config = pydantic.ConfigDict(extra="allow")

    use: Text

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value

    def options(self, shape: type[M]) -> M:
        """The keys beside `use`, checked against a provider's model of them."""
        return checked_options(shape, self.model_extra or {}, f"the sandbox {self.use}")


def checked_options(shape: type[M], given: dict[str, Any], owner: str) -> M:
    """The options of a sandbox or an agent, which `owner` names in errors."""
    for name in (name for name in given if name not in shape.model_fields):
        mend = suggestion(name, shape.model_fields, "Options") if shape.model_fields else "It takes none."
        raise EvalEnvError(f"{owner} has no option {show(name)}\n  {mend}")
    try:
        return shape.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        fault = "is missing" if first["type"] == "missing" else f"cannot be {show(first['input'])}"
        name = ".".join(map(str, first["loc"]))
        raise EvalEnvError(f"the option {name} of {owner} {fault}\n  {first['msg']}.") from None


def find_provider(settings: SandboxSettings) -> EntryPoint:
    if target := _BUILT_IN.get(settings.use):
        return EntryPoint(settings.use, target, ENTRY_POINT_GROUP)
    installed = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if settings.use not in installed:
        mend = suggestion(settings.use, [*_BUILT_IN, *installed], "Sandboxes")
        raise EvalEnvError(f"there is no sandbox {show(settings.use)}\n  {mend}")
    return installed[settings.use]


def has_image(settings: SandboxSettings | None) -> bool:
    """Whether the sandbox has programs of its own. What is wrong with a provider is for `ready_provider` to say."""
    with suppress(Exception):
        return settings is not None and getattr(find_provider(settings).load(), "has_image", False)
    return False


async def ready_provider(settings: SandboxSettings, access: Access) -> tuple[SandboxProvider, str]:
    """The provider, and its name for the report. Raises `EvalEnvError` if it cannot confine an agent here."""
    try:
        provider = find_provider(settings).load()(settings)
        return provider, str(await provider.check(access))
    except EvalEnvError:
        raise
    except Exception as error:
        raise EvalEnvError(f"the sandbox {settings.use} cannot start: {type(error).__name__}: {error}") from error
