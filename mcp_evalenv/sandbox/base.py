"""What a sandbox and its provider must do. Every provider passes the suite in tests/sandbox/test_conformance.py."""

import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from mcp_evalenv.errors import AgentError

OnText = Callable[[str], None] | None

_QUOTED_CHARACTERS = 1500
_NEEDS_ACCESS = "to use `briefing.sandbox`, an adapter needs the method `access`"


@dataclass(frozen=True)
class Access:
    """The paths of this machine that an agent needs, and those that it must not have. All are absolute."""

    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    hidden: tuple[Path, ...] = ()
    """The answers. They stay hidden also inside a path of `read` or `write`."""
    closed: tuple[Path, ...] = ()
    """Entries of a folder in `write` that the agent must not read, unless `read` or `write` names them."""


@dataclass(frozen=True)
class Workspace:
    """One attempt's three folders, which have the same paths inside the sandbox as outside.

    What the runner puts in them is there for the next process, and what a process leaves is there once it has ended.
    """

    folder: Path
    """The working folder."""
    home: Path
    tmp: Path
    log: Callable[[str], None]
    """Takes the end of each process's stderr, also of one that is cut off."""

    @property
    def folders(self) -> tuple[Path, Path, Path]:
        return self.folder, self.home, self.tmp

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """The variables of a confined process, which may name another `HOME` and no other `TMPDIR`."""
        return {"HOME": str(self.home), **env, "TMPDIR": str(self.tmp)}


class Finished(NamedTuple):
    """How a process ended."""

    code: int
    """Negative for a signal."""
    stdout: str
    stderr: str
    """Only its end."""
    blocked: str | None = None
    """If it seems to have failed on what the sandbox keeps from it: what, and the mend. This is no proof."""

    def complaint(self, program: str) -> str:
        """How it ended, and its last words."""
        ending = f"exited with code {self.code}"
        if self.code < 0:
            ending = f"was ended by signal {-self.code} ({signal.strsignal(-self.code)})"
        said = self.stderr.strip()
        if len(said) > _QUOTED_CHARACTERS:
            said = from_a_whole_word(said[-_QUOTED_CHARACTERS:])
        return self.after_block(f"{program} {ending}" + (f": {said}" if said else ""))

    def after_block(self, failure: str) -> str:
        """The failure, after what the sandbox may have had to do with it."""
        return f"{self.blocked} Then {failure}" if self.blocked else failure


class Sandbox(Protocol):
    """Starts the processes of one attempt. What one of them installs is there for the next."""

    @property
    def workspace(self) -> Workspace: ...

    async def url(self, outside: str) -> str:
        """The URL at which its processes reach the server that this machine reaches at `outside`."""

    async def run(
        self, command: Sequence[str], *, env: Mapping[str, str], stdin: str = "", on_line: OnText = None
    ) -> Finished:
        """Run a command in the working folder. However this ends, so have the process and all that it started.

        The sandbox sets `TMPDIR`, and `HOME` unless `env` has it. `on_line` takes the lines of stdout in place of the
        result, and what it raises ends the process. A flood raises `AgentStopped`. A program that cannot start, or a
        sandbox that breaks, raises `AgentError`.
        """


class NoSandbox:
    """The sandbox of an adapter that has not said that it starts processes. It refuses to start any."""

    @property
    def workspace(self) -> Workspace:
        raise AgentError(_NEEDS_ACCESS, retry=False)

    async def url(self, outside: str) -> str:
        return outside

    async def run(self, command: Sequence[str], **_: object) -> Finished:
        raise AgentError(_NEEDS_ACCESS, retry=False)


class SandboxProvider(Protocol):
    """Makes sandboxes for one agent. Its entry point in `mcp_evalenv.sandboxes` takes the `SandboxSettings`."""

    async def check(self, access: Access) -> str:
        """Raise `EvalEnvError` if it cannot confine an agent here. Else give the name that the report records."""

    def open(self, workspace: Workspace, access: Access) -> AbstractAsyncContextManager[Sandbox]:
        """One attempt's sandbox. Several are open at once, and any may be cancelled: on exit, leave nothing behind."""


def from_a_whole_word(tail: str) -> str:
    """Drop the word that a cut went through, as half a key would get past the redaction."""
    return "… " + "".join(f"x{tail}".split(maxsplit=1)[1:])
