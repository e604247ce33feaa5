"""What containers and hosted sandboxes share: a system of their own, with its own programs, driven through `sh`."""

import asyncio
import os
import shlex
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from evalenv_common.tasks import despite_cancellation
from mcp_evalenv.errors import AgentError, AgentStopped
from mcp_evalenv.sandbox.base import Access, Finished, OnText, Workspace
from mcp_evalenv.sandbox.paths import PathMode, PathRules, real
from mcp_evalenv.sandbox.processes import CA_BUNDLES

T = TypeVar("T")

ANSWER_SECONDS = 120
"""For an engine or a service to do one thing of its own, such as to start a sandbox."""

# The image has its own of these.
_SYSTEM = [Path(top, name) for top in ("/", "/usr", "/usr/local") for name in ("bin", "sbin", "lib", "lib64")]
_SYSTEM += map(Path, ("/proc", "/sys", "/etc/ssl", "/etc/pki"))
_ABOVE_SYSTEM = {Path("/var"), Path("/opt"), *(folder for path in _SYSTEM for folder in path.parents)}
_OF_THIS_MACHINE = "PATH LD_LIBRARY_PATH VIRTUAL_ENV CONDA_PREFIX JAVA_HOME USER LOGNAME LANG LANGUAGE LC_ALL LC_CTYPE"

# Ends what was not running when the sandbox opened. Only built-ins, as the limit on processes may be reached.
_END_THE_REST = """
signal() {{
    found=1
    for p in /proc/[0-9]*; do
        case " {standing} /proc/$$ /proc/$PPID " in *" $p "*) ;; *) kill "$1" "${{p#/proc/}}" && found=0 ;; esac
    done 2>/dev/null
    return $found
}}
if signal -0; then (sleep 0.2) 2>/dev/null; fi
for round in 1 2 3 4 5; do signal -9 || break; done
"""
# It is a file, so that no token is on a command line. Its last word tells the agent's failure from the engine's.
_SCRIPT = """
exec <{script}.in; rm -f {script} {script}.in; trap : HUP INT TERM
export {variables}
if cd {folder} && command -v {program} >/dev/null; then (exec {program} {arguments}); code=$?; else code=missing; fi
{end_the_rest}
[ $code = 137 ] && grep -qs 'oom_kill [1-9]' /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control &&
    code=memory
printf %s {mark}$code >&2
"""
_OUT_OF_MEMORY = "The sandbox ran out of memory. Raise its option `memory_mb`."
_REACH = 'if command -v curl >/dev/null; then curl -sS -m 30 -o /dev/null -- "$1"; fi'


def shared_paths(access: Access) -> dict[Path, PathMode]:
    """The paths of this machine that a guest gets, and those in them that it does not, each folder first."""
    rules, modes = PathRules(access), dict[Path, PathMode]()
    given = {Path(os.path.normpath(path)) for path in (*access.read, *access.write) if path.exists()}
    given = {path for path in given if not _is_of_the_system(path) and not _is_of_the_system(real(path))}
    roots = {*given, *map(real, given)}
    # A link inside another of them leads to its target by itself.
    for root in (path for path in roots if path == real(path) or roots.isdisjoint(path.parents)):
        target = real(root)
        inside = [path for path in (target, *rules.modes) if path.is_relative_to(target)]
        modes |= {root / path.relative_to(target): rules.mode_of(path) for path in inside}
    return dict(sorted(modes.items()))


def _is_of_the_system(path: Path) -> bool:
    return path in _ABOVE_SYSTEM or any(map(path.is_relative_to, _SYSTEM))


def is_installation(folder: Path) -> bool:
    """Whether it is a Python environment, which works only on the machine that it was made on."""
    return any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta", "bin/python3"))  # noqa: PTH110


async def to_the_end(work: Awaitable[T]) -> T:
    """Let a cancellation take effect only once the work is done, or is overdue."""
    try:
        return await despite_cancellation(asyncio.wait_for(work, ANSWER_SECONDS))
    except TimeoutError:
        raise AgentError(f"the sandbox gave no answer in {ANSWER_SECONDS} s") from None


class GuestSandbox(ABC):
    """Starts processes in a container or a virtual machine, one at a time."""

    def __init__(self, workspace: Workspace, access: Access, *, is_remote: bool) -> None:
        self.workspace, self.shared = workspace, shared_paths(access)
        self._is_remote, self._turn = is_remote, asyncio.Lock()

    @abstractmethod
    async def execute(self, command: Sequence[str], on_line: OnText = None, log: OnText = None) -> Finished:
        """Start a program inside, as `run_process` does here. Cancelling need not end it."""

    async def exchange_files(self, *, inwards: bool) -> None:  # noqa: B027
        """Bring the workspace up to date on one side, unless it is mounted."""

    async def shell(self, script: str, *arguments: object) -> str:
        return stdout_of(await self.execute(["/bin/sh", "-c", script, "sh", *map(str, arguments)]))

    async def note_processes(self) -> None:
        """Those that run at the start are the system's own."""
        standing = await self.shell('for p in /proc/[0-9]*; do [ "$p" = /proc/$$ ] || echo "$p"; done')
        self._end_the_rest = _END_THE_REST.format(standing=" ".join(standing.split()))

    async def url(self, outside: str) -> str:
        if self._is_remote and (done := await self.execute(["/bin/sh", "-c", _REACH, "sh", outside])).code:
            raise AgentError(f"the sandbox cannot reach the tools at {outside}: {done.stderr.strip()}")
        return outside

    async def run(
        self, command: Sequence[str], *, env: Mapping[str, str], stdin: str = "", on_line: OnText = None
    ) -> Finished:
        mark, program = uuid.uuid4().hex, self._program(command[0])

        def log(stderr: str) -> None:
            if (said := stderr.partition(mark)[0]).strip():
                self.workspace.log(said)

        async with self._turn:
            script = self._write_script(mark, program, command[1:], env, stdin)
            await self.exchange_files(inwards=True)
            try:
                done = await self.execute(["/bin/sh", str(script)], on_line, log)
            except BaseException:
                with suppress(AgentError, AgentStopped):
                    await to_the_end(self._cut_off())
                raise
            stderr, marked, ending = done.stderr.partition(mark)
            if not marked:
                raise AgentError(done.complaint(f"the sandbox broke while {program} ran, and"))
            await self.exchange_files(inwards=False)
        if (ending := ending.split()[0]) == "missing":
            raise AgentError(f"{program} could not run: the sandbox's image has no such program", retry=False)
        if ending == "memory":
            return Finished(-9, done.stdout, stderr, _OUT_OF_MEMORY)
        return Finished(int(ending), done.stdout, stderr)

    async def _cut_off(self) -> None:
        await self.shell(self._end_the_rest)
        await self.exchange_files(inwards=False)

    def _has(self, path: Path) -> bool:
        return not {*self.shared, *self.workspace.folders}.isdisjoint((path, *path.parents))

    def _program(self, name: str) -> str:
        """A program that is installed on this machine stands for the image's own of that name."""
        path = Path(name)
        is_installed = shutil.which(path.name) == name or is_installation(path.parent.parent) or not self._has(path)
        return path.name if path.is_absolute() and path.exists() and is_installed else name

    def _passes(self, name: str, value: str) -> bool:
        if name in CA_BUNDLES.split():
            return self._has(Path(value))
        is_local_proxy = self._is_remote and name.upper().endswith("_PROXY")
        return name.isidentifier() and name not in _OF_THIS_MACHINE.split() and not is_local_proxy

    def _write_script(
        self, mark: str, program: str, arguments: Sequence[str], env: Mapping[str, str], stdin: str
    ) -> Path:
        own = self.workspace
        script, env = own.tmp / f".{uuid.uuid4().hex}", own.environment(env)
        text = _SCRIPT.format(
            script=shlex.quote(str(script)),
            variables=shlex.join(f"{name}={value}" for name, value in env.items() if self._passes(name, value)),
            folder=shlex.quote(str(own.folder)),
            program=shlex.quote(program),
            arguments=shlex.join(arguments),
            end_the_rest=self._end_the_rest,
            mark=mark,
        )
        script.write_bytes(text.encode(errors="replace"))
        Path(f"{script}.in").write_bytes(stdin.encode(errors="replace"))
        return script


def stdout_of(done: Finished) -> str:
    if done.code:
        raise AgentError(done.complaint("the sandbox's shell"))
    return done.stdout
