"""Gives an agent its sandbox: checked once before a run, then opened and set up for each attempt."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from pathlib import Path

from evalenv_common.text import printable, show
from mcp_evalenv.agents.base import Trace
from mcp_evalenv.agents.command_words import COMMAND_KINDS
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.agents.settings import AgentSettings
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.errors import AgentError, AgentStopped, EvalEnvError
from mcp_evalenv.limits import SETUP_SECONDS
from mcp_evalenv.sandbox.base import Access, NoSandbox, Sandbox, SandboxProvider
from mcp_evalenv.sandbox.forking import ForkServer
from mcp_evalenv.sandbox.local import temporary_workspace
from mcp_evalenv.sandbox.paths import is_private, real
from mcp_evalenv.sandbox.processes import CA_BUNDLES, allowed_environment
from mcp_evalenv.sandbox.registry import DEFAULT, UNCONFINED, SandboxSettings, find_provider, ready_provider
from mcp_evalenv.sandbox.toolchains import INTERPRETER_VARIABLES, link_into

_TEARDOWN_SECONDS_ON_STOP = 5


@dataclass(frozen=True)
class ReadySandbox:
    """An agent's provider, which has passed its check, and the paths that the agent gets."""

    name: str
    provider: SandboxProvider
    access: Access
    settings: AgentSettings
    forks: ForkServer | None = None
    """For an agent whose imports can be made before its attempts."""

    @asynccontextmanager
    async def preloaded(self, name: str, variables: Mapping[str, str]) -> AsyncIterator[None]:
        """Raises `EvalEnvError` if the agent's imports fail."""
        async with AsyncExitStack() as stack:
            try:
                if self.forks:
                    await stack.enter_async_context(self.forks.running(variables))
            except (AgentError, AgentStopped) as error:
                lines = Redactor()(f"the agent {show(name)} cannot start: {error}").splitlines()
                raise EvalEnvError("\n  ".join(map(printable, lines))) from None
            yield

    def check_reach(self, public_url: str | None) -> None:
        """Raises `EvalEnvError` if the agent would have no way to its tools."""
        if getattr(self.provider, "needs_public_url", False) and not public_url:
            raise EvalEnvError(
                f"the sandbox {self.name} cannot reach this machine's loopback, where the tools are served\n"
                "  Give --listen HOST:PORT, and as --public-url the URL that leads there from the sandbox."
            )


async def ready_sandbox(
    agent: object, settings: AgentSettings, answers: Callable[[], Sequence[Path]]
) -> ReadySandbox | None:
    """None for an agent that starts no process. Raises `EvalEnvError` if it cannot be confined as its settings say."""
    chosen = settings.sandbox or SandboxSettings(use=DEFAULT)
    find_provider(chosen)
    if not hasattr(agent, "access"):
        for key in ("setup", "teardown"):
            if getattr(settings, key):
                raise EvalEnvError(f"the agent {settings.kind} starts no process here, so `{key}` has nowhere to run")
        return None
    needed: Access = agent.access()
    read, write = settings.paths("read"), settings.paths("write")
    hidden = () if chosen.use == UNCONFINED else tuple(answers())
    for key, paths in (("read", read), ("write", write)):
        for given, path in zip(getattr(settings, key), paths, strict=True):
            _check_path(key, given, path, hidden)
    read += [settings.folder, *_named_by(CA_BUNDLES.split()), *filterfalse(is_private, _named_by(settings.env))]
    access = Access((*needed.read, *read), (*needed.write, *write), (*needed.hidden, *hidden), needed.closed)
    provider, name = await ready_provider(chosen, access)
    # Its imports may need what its `setup` installs.
    forks = ForkServer(provider, access, agent.preload()) if hasattr(agent, "preload") and not settings.setup else None
    return ReadySandbox(name, provider, access, settings, forks)


def _named_by(variables: Sequence[str]) -> list[Path]:
    values = (os.environ.get(name, "") for name in variables)
    return [Path(value) for value in values if value.startswith("/") and os.path.exists(value)]  # noqa: PTH110


def _check_path(key: str, given: str, path: Path, hidden: Sequence[Path]) -> None:
    """A path to write is made if its folder is there, as a sandbox can open only what exists."""
    try:
        if not {real(path), *real(path).parents}.isdisjoint(hidden):
            raise EvalEnvError(f"`{key}` cannot open {show(given)}, as it may hold the answers\n  Choose another path.")
        if key == "write" and not path.exists():
            path.mkdir() if given.endswith("/") else path.touch()
        path.stat()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise EvalEnvError(f"`{key}` cannot open {show(given)}: {cause}\n  It is {printable(str(path))}") from None


def write_afresh(path: Path, text: str) -> None:
    """Write a file where an agent has been. It may have left a link there, to have the runner write somewhere else."""
    try:
        path.unlink(missing_ok=True)
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except IsADirectoryError:
        raise AgentStopped(f"it put a folder in the place of {path.name}") from None


def setup_allowance(ready: ReadySandbox | None, case: Case) -> float:
    """The seconds that set-up and teardown may add to an attempt, beyond the agent's timeout."""
    steps = ready and (ready.settings.setup, ready.settings.teardown, case.setup, case.teardown)
    return 2 * SETUP_SECONDS if steps and any(steps) else 0


@asynccontextmanager
async def attempt_sandbox(
    ready: ReadySandbox | None, trace: Trace, case: Case | None = None, files: Mapping[str, bytes] | None = None
) -> AsyncIterator[tuple[Path, Sandbox]]:
    """The working folder, and the sandbox with the case's files in it and all set-up done. Raises `AgentError`."""
    forks = ready.forks if ready else None
    parent = await forks.attempts_folder() if forks else None
    with temporary_workspace(partial(trace.event, "log"), parent) as workspace:
        if ready is None:
            yield workspace.folder, NoSandbox()
            return
        settings, trace.details["sandbox"] = ready.settings, ready.name
        for name, content in (files or {}).items():
            (workspace.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace.folder / name).write_bytes(content)
        async with ready.provider.open(workspace, ready.access) as sandbox:
            link_into(workspace.home, [*settings.paths("read"), *settings.paths("write")])
            steps, seconds = _Steps(sandbox, ready, trace), SETUP_SECONDS
            try:
                await steps.run("setup", [*settings.setup, *(case.setup if case else ())], seconds)
                yield workspace.folder, forks.around(sandbox) if forks else sandbox
            except asyncio.CancelledError:
                seconds = _TEARDOWN_SECONDS_ON_STOP
                raise
            finally:
                await steps.run("teardown", [*(case.teardown if case else ()), *settings.teardown], seconds)


class _Steps:
    """Runs `setup` and `teardown` commands, and records each in the trace."""

    def __init__(self, sandbox: Sandbox, ready: ReadySandbox, trace: Trace) -> None:
        self._sandbox, self._trace, settings = sandbox, trace, ready.settings
        self._env = allowed_environment([*INTERPRETER_VARIABLES, *settings.env])
        self._env["EVALENV_AGENT_FOLDER"] = str(settings.folder)
        # They get the agent's own HOME, which only for an unconfined command is the user's.
        if ready.name != UNCONFINED or settings.kind not in COMMAND_KINDS:
            self._env["HOME"] = str(sandbox.workspace.home)

    async def run(self, key: str, commands: Sequence[str], seconds: float) -> None:
        """A failed teardown is only noted, as the attempt is over."""
        deadline = time.monotonic() + seconds
        for command in commands:
            began, code, name = time.monotonic(), None, f"the {key} command {show(command)}"
            try:
                async with asyncio.timeout(deadline - began):
                    done = await self._sandbox.run(["/bin/sh", "-c", command], env=self._env)
                code, fault = done.code, done.complaint(name) if done.code else None
                if done.stdout.strip():
                    self._trace.event("log", done.stdout)
            except TimeoutError:
                fault = f"{name} ran past the limit of {seconds:g} s"
            except (AgentError, AgentStopped) as error:
                fault = f"{name} broke: {error}"
            record = {"command": command, "exit_code": code, "seconds": round(time.monotonic() - began, 3)}
            self._trace.details.setdefault(key, []).append(record)
            if fault and key == "setup":
                raise AgentError(fault)
            if fault:
                self._trace.event("log", fault)
