"""What an agent needs in order to run on a machine that has none of the driver's files or variables."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import isdir, isfile  # Unlike Path's, these answer no to a word that is too long to be a name.
from pathlib import Path

from evalenv_common.text import printable, show
from mcp_evalenv.agents.command_words import COMMAND_KINDS, command_line_of, python_target, split_option
from mcp_evalenv.agents.registry import load_agent
from mcp_evalenv.agents.sandboxing import ready_sandbox
from mcp_evalenv.agents.scripted import ScriptedAgent
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.runner.fingerprints import scan_agent
from mcp_evalenv.runner.plan import ReadyAgent
from mcp_evalenv.sandbox.answers import answer_paths
from mcp_evalenv.sandbox.toolchains import interpreter_line
from mcp_evalenv.store.home import Home

_MOST_BYTES = 64 * MEGABYTE
_IMPORTING = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".bash", ".rb", ".pl", ".php", ".R")
_PROMPTS = (".txt", ".md", ".j2", ".jinja")


@dataclass(frozen=True, eq=False)
class PackedAgent:
    """An agent's settings and files, ready to be sent to a Ray worker."""

    name: str
    settings: AgentSettings
    version: str
    timeout: float
    scripted: ScriptedAgent | None
    """It holds its steps already."""
    files: dict[Path, tuple[bytes, int]] = field(repr=False)
    """The content and the mode."""
    hidden: tuple[Path, ...]
    """The driver's answers, as a node may share its disk."""

    @classmethod
    def of(cls, ready_agent: ReadyAgent) -> "PackedAgent":
        settings = ready_agent.settings
        paths = set(_files_of(settings)) if settings.kind in COMMAND_KINDS else set()
        # A handler may lie beside the agent's script, and its copy on a node would not be hidden.
        hidden = ready_agent.sandbox.access.hidden if ready_agent.sandbox else ()
        paths = {path for path in paths if {path.resolve(), *path.resolve().parents}.isdisjoint(hidden)}
        try:
            if sum(path.stat().st_size for path in paths) > _MOST_BYTES:
                raise EvalEnvError(
                    f"the files of the agent {show(ready_agent.name)} are more than {_MOST_BYTES // MEGABYTE} MB\n"
                    "  Install them on every node, and give their absolute paths."
                )
            files = {path: (path.read_bytes(), path.stat().st_mode) for path in paths}
        except OSError as error:
            raise EvalEnvError(f"cannot read {printable(str(error.filename))}: {error.strerror}") from None
        scripted = ready_agent.agent if isinstance(ready_agent.agent, ScriptedAgent) else None
        return cls(ready_agent.name, settings, ready_agent.version, ready_agent.timeout, scripted, files, hidden)

    async def unpacked(self, root: Path, home: Home) -> ReadyAgent:
        if self.scripted:
            return ReadyAgent(self.name, self.settings, self.scripted, self.version, self.timeout)
        # In their own place, the files find whatever else they need beside them.
        is_here = isdir(self.settings.folder) and all(map(self._is_here, self.files))  # noqa: PTH112
        settings = self.settings if is_here else self._copied_to(root)
        agent, version = await load_agent(settings)
        if version != self.version:
            raise EvalEnvError(
                f"the agent {show(self.name)} is {show(version)} there, and {show(self.version)} on the driver\n"
                "  Install the same version on every node."
            )
        sandbox = await ready_sandbox(agent, settings, lambda: (*self.hidden, *answer_paths(home)))
        return ReadyAgent(self.name, settings, agent, version, self.timeout, sandbox)

    def _is_here(self, path: Path) -> bool:
        return isfile(path) and os.access(path, os.R_OK) and path.read_bytes() == self.files[path][0]  # noqa: PTH113

    def _copied_to(self, root: Path) -> AgentSettings:
        def copy_of(path: Path) -> Path:
            return root / _plain(path).relative_to(path.anchor)

        copy_of(self.settings.folder).mkdir(parents=True, exist_ok=True)
        for path, (content, mode) in self.files.items():
            copy_of(path).parent.mkdir(parents=True, exist_ok=True)
            copy_of(path).write_bytes(content)
            copy_of(path).chmod(mode & 0o700 | 0o600)
        settings = self.settings.within(copy_of(self.settings.folder))
        settings.read, settings.write = self.settings.absolute("read"), self.settings.absolute("write")
        if settings.kind == "command":
            words = []
            for option, given in map(split_option, shlex.split(settings.argument)):
                is_copied = given[:1] == "/" and _plain(given) in self.files
                words.append(f"{option}{copy_of(Path(given)) if is_copied else given}")
            settings.use = f"command:{shlex.join(words)}"
        elif settings.kind == "python":
            target, name = python_target(settings)
            if _plain(target) in self.files:
                settings.use = f"python:{copy_of(Path(target))}:{name}"
        return settings


def _plain(path: str | Path) -> Path:
    return Path(os.path.normpath(path))


def _files_of(settings: AgentSettings) -> Iterator[Path]:
    line = command_line_of(settings)
    # Without a module that it imports, the agent would crash there and be blamed.
    for path in scan_agent(None, settings, ()).files:
        if path.suffix in (*_IMPORTING, *_PROMPTS) and path.is_relative_to(_plain(settings.folder)):
            yield path
    for path in map(_plain, line.files):
        # A compiled program is the node's to have.
        if path != _plain(line.words[0]) or interpreter_line(path):
            yield path
            if path.suffix in _IMPORTING:
                yield from filter(isfile, path.parent.glob(f"*{path.suffix}"))
