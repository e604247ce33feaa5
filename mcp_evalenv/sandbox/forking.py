"""Makes a Python program's imports once, in a sandbox, and forks each attempt's process from there.

The process that imports is confined like any other, but may write the folders of all attempts. Each fork then enters
its own attempt's Landlock rules, which keep it from the others and from that process.
"""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeGuard

from evalenv_common.tasks import cancel_and_wait, until_one_ends
from mcp_evalenv.errors import AgentError
from mcp_evalenv.limits import AGENT_IMPORT_SECONDS
from mcp_evalenv.sandbox.base import Access, Finished, OnText, Sandbox, SandboxProvider, Workspace
from mcp_evalenv.sandbox.local import LocalSandbox, UnconfinedSandbox, temporary_workspace
from mcp_evalenv.sandbox.paths import PathMode
from mcp_evalenv.sandbox.processes import SUPERVISOR, ProcessOutput, finished, follow

_READ_BYTES = 256 * 1024
_BUSY_SECONDS = 0.01


class Preload(NamedTuple):
    """A Python program that can be forked after its imports.

    With `--check` after its command it only imports. With `--fork SUPERVISOR DESCRIPTOR` it then calls `serve_forks`.
    """

    command: Sequence[str]
    env: Mapping[str, str]
    may_fork: bool


class _Imported(NamedTuple):
    control: socket.socket
    running: asyncio.Task[Finished]
    workspace: Workspace
    attempts: Path
    env: Mapping[str, str]


class ForkServer:
    """The process that has made one agent's imports. Where forks cannot be kept apart, it only tests the imports."""

    def __init__(self, provider: SandboxProvider, access: Access, preload: Preload) -> None:
        self._provider, self._access, self._preload = provider, access, preload
        self._imported: _Imported | None = None
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def running(self, variables: Mapping[str, str]) -> AsyncIterator[None]:
        """Raises `AgentError` if the imports fail."""
        self._env = {**variables, **self._preload.env}
        async with AsyncExitStack() as self._stack:
            try:
                await self._start()
                yield
            finally:
                self._imported = None

    async def attempts_folder(self) -> Path | None:
        """Where a workspace must be, for a fork to reach it. A process that has died is replaced."""
        async with self._starting:
            if self._imported and self._imported.running.done():
                await self._start()
        return self._imported and self._imported.attempts

    def around(self, sandbox: Sandbox) -> Sandbox:
        return _ForkingSandbox(sandbox, self._preload.command, self._imported) if self._imported else sandbox

    async def _start(self) -> None:
        workspace = self._stack.enter_context(temporary_workspace())
        try:
            async with asyncio.timeout(AGENT_IMPORT_SECONDS), self._provider.open(workspace, self._access) as sandbox:
                if self._preload.may_fork and _can_fork(sandbox):
                    failed = await self._serve(sandbox)
                else:
                    done = await sandbox.run([*self._preload.command, "--check"], env=self._env)
                    failed = done if done.code else None
        except TimeoutError:
            raise AgentError(f"its imports had not ended after {AGENT_IMPORT_SECONDS:g} s") from None
        if failed:
            raise AgentError(failed.complaint("its import"))

    async def _serve(self, sandbox: LocalSandbox | UnconfinedSandbox) -> Finished | None:
        """How it ended, if it did before it was ready."""
        workspace = sandbox.workspace
        (attempts := workspace.folder.with_name("attempts")).mkdir()
        control, theirs = map(self._stack.enter_context, socket.socketpair())
        control.setblocking(False)
        if isinstance(sandbox, LocalSandbox):
            sandbox = replace(sandbox, rules=sandbox.rules.changed({attempts: PathMode.WRITE}))
        # Forks may not read its TMPDIR, which bubblewrap shows as /tmp with all attempts' folders under it.
        command = ["/usr/bin/env", f"TMPDIR={workspace.folder}", *self._preload.command]
        command += ["--fork", str(SUPERVISOR), str(theirs.fileno())]
        running = asyncio.create_task(replace(sandbox, handed=(theirs.fileno(),)).run(command, env=self._env))
        ready = asyncio.create_task(asyncio.get_running_loop().sock_recv(control, 1))
        running.add_done_callback(lambda _: theirs.close())
        self._stack.push_async_callback(cancel_and_wait, running, ready)
        await until_one_ends(running, ready)
        if running.done():
            return running.result()
        theirs.close()
        self._imported = _Imported(control, running, workspace, attempts, self._env)
        return None


def _can_fork(sandbox: Sandbox) -> TypeGuard[LocalSandbox | UnconfinedSandbox]:
    """On macOS, system libraries crash in a fork."""
    if sys.platform != "linux":
        return False
    from mcp_evalenv.sandbox import landlock

    return isinstance(sandbox, UnconfinedSandbox) or (isinstance(sandbox, LocalSandbox) and landlock.is_available())


@dataclass(frozen=True)
class _ForkingSandbox:
    """Forks the preloaded command, and leaves any other to the attempt's own sandbox."""

    inner: Sandbox
    command: Sequence[str]
    imported: _Imported

    @property
    def workspace(self) -> Workspace:
        return self.inner.workspace

    async def url(self, outside: str) -> str:
        return await self.inner.url(outside)

    async def run(
        self, command: Sequence[str], *, env: Mapping[str, str], stdin: str = "", on_line: OnText = None
    ) -> Finished:
        if command != self.command:
            return await self.inner.run(command, env=env, stdin=stdin, on_line=on_line)
        # The imports may have changed the others.
        env = {name: value for name, value in env.items() if self.imported.env.get(name) != value}
        if not isinstance(self.inner, LocalSandbox):
            return await self._fork(env, on_line, [])
        from mcp_evalenv.sandbox import landlock

        own, theirs = self.workspace, self.imported.workspace
        rules = self.inner.rules.changed(dict.fromkeys((theirs.folder, theirs.home), PathMode.READ))
        with landlock.confine(rules, own) as confinement:
            assert confinement.landlock_ruleset is not None
            return self.inner.explained(await self._fork(own.environment(env), on_line, [confinement.landlock_ruleset]))

    async def _fork(self, env: Mapping[str, str], on_line: OnText, ruleset: list[int]) -> Finished:
        loop, output = asyncio.get_running_loop(), ProcessOutput(on_line)

        def read(number: int, pipe: int) -> None:
            if data := os.read(pipe, _READ_BYTES):
                output.pipe_data_received(number, data)
            else:
                loop.remove_reader(pipe)
                output.pipe_connection_lost(number, None)

        def note_exit() -> None:
            loop.remove_reader(lifeline)
            output.process_exited()

        with ExitStack() as ours:
            with ExitStack() as theirs:
                lifeline, other_end = socket.socketpair()
                ours.enter_context(lifeline)
                ours.callback(loop.remove_reader, lifeline)
                loop.add_reader(lifeline, note_exit)
                handed = [theirs.enter_context(other_end).fileno()]
                for number in (1, 2):
                    pipe, writing = os.pipe()
                    theirs.callback(os.close, writing)
                    ours.callback(os.close, pipe)
                    ours.callback(loop.remove_reader, pipe)
                    loop.add_reader(pipe, read, number, pipe)
                    handed.append(writing)
                await self._hand_over([*handed, *ruleset])
            await follow(lifeline, {"env": dict(env), "cwd": str(self.workspace.folder)}, output, self.workspace.log)
            return finished("the forked process", lifeline, output)

    async def _hand_over(self, descriptors: list[int]) -> None:
        while True:
            try:
                socket.send_fds(self.imported.control, [b"f"], descriptors)
                return
            except BlockingIOError:
                await asyncio.sleep(_BUSY_SECONDS)
            except OSError as error:
                raise AgentError(f"the process that made the agent's imports has ended: {error.strerror}") from None
