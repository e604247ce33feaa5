"""How one agent is set up, in a RunSpec or on the command line."""

from pathlib import Path
from typing import Any

import pydantic

from evalenv_audit.model import Model, Names, Text


class AgentSettings(Model):
    use: Text
    """`KIND` or `KIND:ARGUMENT`, as in `claude:MODEL` or `command:python agent.py`."""
    reasoning_effort: Text | None = None
    flags: dict[str, Any] = pydantic.Field(default_factory=dict)
    """The experiment's own switches. They are recorded with the results, and handed to a `command`."""
    options: dict[str, Any] = pydantic.Field(default_factory=dict)
    """Settings that only this kind of agent has."""
    env: Names = pydantic.Field(default_factory=list)
    """The names of environment variables to pass on."""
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

    def within(self, folder: Path) -> "AgentSettings":
        placed = self.model_copy()
        placed._folder = folder.absolute()
        return placed
