"""How one agent is set up, in a RunSpec or on the command line."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic

from evalenv_common.model import Model, Names, Text
from mcp_evalenv.errors import EvalEnvError, SpecError
from mcp_evalenv.sandbox.registry import SandboxSettings, checked_options
from mcp_evalenv.spec.nodes import Problems, SpecNode
from mcp_evalenv.spec.validation import validated

M = TypeVar("M", bound=Model)


class AgentSettings(Model):
    """One agent's adapter, options, environment variables and sandbox."""

    use: Text
    """`KIND` or `KIND:ARGUMENT`, as in `claude:MODEL` or `command:python agent.py`."""
    reasoning_effort: Text | None = None
    flags: dict[str, Any] = pydantic.Field(default_factory=dict)
    """The experiment's own switches. They are recorded with the results, and handed to a `command`."""
    options: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Settings that only this kind of agent has."""
    env: Names = pydantic.Field(default_factory=list)
    """The names of environment variables to pass on."""
    sandbox: SandboxSettings | None = None
    """Where its processes run. Without it, the run's."""
    read: Names = pydantic.Field(default_factory=list)
    """Paths that its sandbox lets it read, beyond the usual."""
    write: Names = pydantic.Field(default_factory=list)
    setup: Names = pydantic.Field(default_factory=list)
    """Shell commands that run in its sandbox before each attempt."""
    teardown: Names = pydantic.Field(default_factory=list)
    concurrency: pydantic.PositiveInt | None = None
    timeout: pydantic.PositiveFloat | None = None
    _folder: Path = pydantic.PrivateAttr(default_factory=Path.cwd)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value

    @property
    def kind(self) -> str:
        return self.use.partition(":")[0]

    @property
    def argument(self) -> str:
        return self.use.partition(":")[2].strip()

    @property
    def folder(self) -> Path:
        """Where relative paths in these settings start."""
        return self._folder

    def absolute(self, key: Literal["read", "write"]) -> list[str]:
        """The paths under the key, with any last slash, which marks a folder."""
        return [os.path.join(self.folder, os.path.expanduser(path)) for path in getattr(self, key)]  # noqa: PTH111, PTH118

    def paths(self, key: Literal["read", "write"]) -> list[Path]:
        return [Path(path) for path in self.absolute(key)]

    def in_sandbox(self, sandbox: SandboxSettings | None) -> "AgentSettings":
        """With this one, unless it names its own."""
        return self if self.sandbox or not sandbox else self.model_copy(update={"sandbox": sandbox})

    def within(self, folder: Path) -> "AgentSettings":
        placed = self.model_copy()
        placed._folder = folder.absolute()
        return placed


def read_options(shape: type[M], settings: AgentSettings) -> M:
    """Reads the `options` that only one kind of agent has."""
    return checked_options(shape, settings.options, f"the agent {settings.kind}")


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
