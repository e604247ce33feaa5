"""The protocol between the MCP backend and the kind of database that its server works on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from evalenv_audit.evidence import RowChange


class DatabaseCopy(Protocol):
    """One attempt's private copy of the seed. It is used by one thread at a time."""

    @property
    def placeholders(self) -> Mapping[str, str]:
        """What fills the server's `command` and `env`, by name: `database_url`, and for a file `database_path`."""

    @property
    def variables(self) -> Mapping[str, str]:
        """Environment variables that the server needs to connect."""

    def changes(self) -> list[RowChange]:
        """The net changes that were committed since it was last asked, whole and in the entities' shown form.

        It is asked before and after each call, so it must be quick when there are none.
        """

    def untracked(self) -> list[str]:
        """The final diff: each way in which the copy differs from the seed with all of `changes` applied.

        Each is a short phrase, such as "the table notes was dropped". A change of the schema is always one.
        """

    def close(self) -> None:
        """Remove the copy. Its server has ended."""


class Seed(Protocol):
    """An environment's database as every attempt finds it. Threads share it."""

    def copy(self, folder: Path) -> DatabaseCopy:
        """`folder` is empty and hidden from agents. It is removed after the copy is closed, also after a crash."""

    def close(self) -> None:
        """Free all that it holds. Every copy is closed."""
