"""Sandboxes on this machine: the default, by the first mechanism that is seen to hide a file, and `none`."""

import asyncio
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from evalenv_common.model import Model
from evalenv_common.text import printable
from mcp_evalenv.errors import AgentError, EvalEnvError
from mcp_evalenv.sandbox.base import Access, Finished, OnText, Sandbox, Workspace
from mcp_evalenv.sandbox.paths import TEMPORARY_PREFIX, PathMode, PathRules, real
from mcp_evalenv.sandbox.processes import SUPERVISOR, run_process
from mcp_evalenv.sandbox.registry import UNCONFINED, SandboxSettings
from mcp_evalenv.sandbox.toolchains import link_toolchains, program_paths, toolchain_paths

_MECHANISMS = {"linux": ("bubblewrap", "landlock"), "darwin": ("seatbelt",)}
_PROBE = 'cat "$1"; cat "$2"; echo changed > "$1"'
_PROBE_SECONDS = 60
_WAY_OUT = "--sandbox none (`sandbox: none`) runs the agent as you, where it can read the answers and change results."


class LocalProvider:
    """Makes sandboxes with bubblewrap, Landlock or Seatbelt, each of which has a module here with a `confine`."""

    shares_files = True

    def __init__(self, settings: SandboxSettings) -> None:
        settings.options(Model)
        self._wanted = [name for name in _MECHANISMS.get(sys.platform, ()) if settings.use in ("local", name)]
        self._name = settings.use
        self._rules: dict[Access, PathRules] = {}

    async def check(self, access: Access) -> str:
        self._tools = (SUPERVISOR, *program_paths(Path(sys.executable)), *toolchain_paths())
        faults = []
        for mechanism in self._wanted:
            self._mechanism = mechanism
            if (fault := await self._probe(access)) is None:
                return self._mechanism
            faults.append(f"{self._mechanism}: {printable(fault)}")
        mend = ["Install bubblewrap, and allow unprivileged user namespaces."] if "bubblewrap" in self._wanted else []
        headline = f"the sandbox {self._name} cannot confine the agent on this machine"
        raise EvalEnvError("\n  ".join([headline, *faults, *mend, _WAY_OUT]))

    @asynccontextmanager
    async def open(self, workspace: Workspace, access: Access) -> AsyncIterator[Sandbox]:
        link_toolchains(workspace.home)
        if access not in self._rules:
            self._rules[access] = PathRules(replace(access, read=(*access.read, *self._tools)))
        own = dict.fromkeys(workspace.folders, PathMode.WRITE)
        yield LocalSandbox(workspace, self._rules[access].changed(own), self._mechanism)

    async def _probe(self, access: Access) -> str | None:
        """What goes wrong with the agent's own rules, and two planted files of which one is hidden."""
        with temporary_workspace() as workspace:
            (planted := workspace.folder.with_name("planted")).mkdir()
            shown, hidden = planted / "shown", planted / "hidden"
            for file in (shown, hidden):
                file.write_text(file.name)
            access = replace(access, read=(*access.read, planted), hidden=(*access.hidden, hidden))
            command = ["/bin/sh", "-c", _PROBE, "sh", str(shown), str(hidden)]
            try:
                async with asyncio.timeout(_PROBE_SECONDS), self.open(workspace, access) as sandbox:
                    done = await sandbox.run(command, env={"PATH": "/usr/bin:/bin:/run/current-system/sw/bin"})
            except (AgentError, TimeoutError) as error:
                return str(error) or f"no answer in {_PROBE_SECONDS} s"
            if hidden.name in done.stdout or shown.read_text() != shown.name:
                return "it let a process read a hidden file, or change a protected one"
            return None if done.stdout == shown.name else done._replace(blocked=None).complaint("the probe")


@dataclass(frozen=True)
class LocalSandbox:
    """Starts processes on this machine, each confined by the same rules."""

    workspace: Workspace
    rules: PathRules
    mechanism: str
    handed: tuple[int, ...] = ()
    """Descriptors that its processes inherit."""

    async def url(self, outside: str) -> str:
        return outside

    async def run(
        self, command: Sequence[str], *, env: Mapping[str, str], stdin: str = "", on_line: OnText = None
    ) -> Finished:
        own = self.workspace
        with import_module(f"{__package__}.{self.mechanism}").confine(self.rules, own) as confinement:
            start = partial(run_process, cwd=own.folder, log=own.log, confinement=confinement, handed=self.handed)
            return self.explained(await start(command, env=own.environment(env), stdin=stdin, on_line=on_line))

    def explained(self, done: Finished) -> Finished:
        if blocked := self.rules.explain(done.stderr, self.workspace.home):
            self.workspace.log(blocked)
        return done._replace(blocked=blocked if done.code else None)


class UnconfinedProvider:
    """Makes sandboxes for `sandbox: none`, in which a process can read and write whatever the user can."""

    shares_files = True

    def __init__(self, settings: SandboxSettings) -> None:
        settings.options(Model)

    async def check(self, access: Access) -> str:
        return UNCONFINED

    @asynccontextmanager
    async def open(self, workspace: Workspace, access: Access) -> AsyncIterator[Sandbox]:
        yield UnconfinedSandbox(workspace)


@dataclass(frozen=True)
class UnconfinedSandbox:
    """Starts processes with the user's own home and temporary folder."""

    workspace: Workspace
    handed: tuple[int, ...] = ()
    """Descriptors that its processes inherit."""

    async def url(self, outside: str) -> str:
        return outside

    async def run(
        self, command: Sequence[str], *, env: Mapping[str, str], stdin: str = "", on_line: OnText = None
    ) -> Finished:
        env = {"HOME": os.environ.get("HOME", str(self.workspace.home)), **env}
        folder, log = self.workspace.folder, self.workspace.log
        return await run_process(
            command, cwd=folder, env=env, stdin=stdin, on_line=on_line, log=log, handed=self.handed
        )


@contextmanager
def temporary_workspace(log: Callable[[str], None] = lambda _: None, parent: Path | None = None) -> Iterator[Workspace]:
    prefix = f"{TEMPORARY_PREFIX}agent-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as root:
        folder, home, tmp = folders = [real(root) / name for name in ("work", "home", "tmp")]
        for path in folders:
            path.mkdir(mode=0o700)
        yield Workspace(folder, home, tmp, log)
