"""`sandbox: {use: container, image: NAME}`. Each attempt gets a container of Docker or podman."""

import asyncio
import os
import shlex
import shutil
import stat
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Literal

import pydantic

from evalenv_common.model import Model, Text
from evalenv_common.text import printable, show
from mcp_evalenv.errors import AgentError, EvalEnvError
from mcp_evalenv.sandbox.base import Access, Finished, OnText, Workspace
from mcp_evalenv.sandbox.guest import GuestSandbox, to_the_end
from mcp_evalenv.sandbox.local import temporary_workspace
from mcp_evalenv.sandbox.paths import TEMPORARY_PREFIX, PathMode, real, user_homes
from mcp_evalenv.sandbox.processes import run_process
from mcp_evalenv.sandbox.registry import SandboxSettings

# On this machine's network, a container reaches the run's server on loopback, and no port has to be opened.
_FLAGS = (
    "--rm --interactive --pull never --network host --ipc private --stop-signal KILL --log-driver none "
    "--no-healthcheck --security-opt no-new-privileges --security-opt label=disable --cap-drop ALL --entrypoint /bin/sh"
)
# What a package manager needs in `setup`.
_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "SETUID", "SETGID", "KILL")
# The container ends with its stdin. The shell waits for a child, as only then does it reap orphans.
_FIRST_PROCESS = "echo ready; while cat; [ $? -gt 128 ]; do :; done"
# Runs in a session of its own. The runner says a line when it is done, and if it dies, its folders are removed too.
_SUPERVISOR = """
{{ read -r _; died=$?; {remove}; [ $died = 0 ] || {{ rm -rf {folders}; rmdir {parent}; }}; }} 2>/dev/null |
    {{ "$@"; echo ended; }}
"""
_NETWORK = "cat /proc/sys/kernel/random/boot_id; readlink /proc/self/ns/net; true"


class ContainerOptions(Model):
    """The keys beside `use: container`."""

    image: Text = pydantic.Field(pattern=r"^\w")
    engine: Literal["docker", "podman"] | None = None
    memory_mb: int = pydantic.Field(default=4096, ge=16)
    cpus: float = pydantic.Field(default=min(2, os.cpu_count() or 1), ge=0.01)
    processes: int = pydantic.Field(default=1024, ge=16)


class ContainerProvider:
    """Makes containers from an image that is on this machine."""

    has_image = True
    shares_files = True
    needs_public_url = False

    def __init__(self, settings: SandboxSettings) -> None:
        self._options = settings.options(ContainerOptions)
        self._user = "0:0"

    async def check(self, access: Access) -> str:
        self._engine, self._image = await self._find_image()
        with temporary_workspace() as workspace:
            try:
                async with self.open(workspace, access) as sandbox:
                    inside = await sandbox.shell(f': > "$1" && {{ {_NETWORK}; }}', made := workspace.tmp / "made")
                # Under a rootless engine, root inside is the user. Under another, its files would be root's.
                if made.stat().st_uid != os.getuid():
                    self._user = f"{os.getuid()}:{os.getgid()}"
            except (AgentError, FileNotFoundError) as error:
                mend = "The image needs /bin/sh, and the engine must be able to mount this machine's folders."
                raise EvalEnvError(f"{printable(str(error))}\n  {mend}") from None
        # An engine in a virtual machine, as on macOS, has a loopback of its own.
        self.needs_public_url = inside != (await _on_this_machine(["/bin/sh", "-c", _NETWORK])).stdout
        return f"{self._engine} {self._options.image} {self._image.removeprefix('sha256:')[:12]}"

    async def _find_image(self) -> tuple[str, str]:
        """The first engine that has it, and its id, so that a tag which moves during a run changes nothing."""
        image, faults = self._options.image, []
        wanted = [self._options.engine] if self._options.engine else ["docker", "podman"]
        if not (engines := [engine for engine in wanted if shutil.which(engine)]):
            raise EvalEnvError(f"the sandbox container needs {' or '.join(wanted)} on the PATH")
        for engine in engines:
            done = await to_the_end(_on_this_machine([engine, "image", "inspect", "--format", "{{.Id}}", image]))
            if not done.code:
                return engine, done.stdout.strip()
            faults.append(printable(done.complaint(engine)))
        mend = f"Build it, or get it with `{engines[0]} pull {printable(image)}`."
        raise EvalEnvError("\n  ".join([f"cannot find the image {show(image)}", *faults, mend]))

    @asynccontextmanager
    async def open(self, workspace: Workspace, access: Access) -> AsyncIterator["Container"]:
        container = Container(self._engine, workspace, access, is_remote=self.needs_public_url)
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, ignore_cleanup_errors=True) as masks:
            async with AsyncExitStack() as stack:
                await to_the_end(stack.enter_async_context(self._running(container, real(masks))))
                await to_the_end(container.note_processes())
                yield container

    @asynccontextmanager
    async def _running(self, container: "Container", masks: Path) -> AsyncIterator[None]:
        own = container.workspace
        script = _SUPERVISOR.format(
            remove=f"{self._engine} rm --force --volumes {container.name} >/dev/null",
            folders=shlex.join(map(str, (*own.folders, masks))),
            parent=shlex.quote(str(own.folder.parent)),
        )
        command = [self._engine, "run", *self._flags(), "--name", container.name, *_mounts(container, masks)]
        supervisor = await asyncio.create_subprocess_exec(
            "/bin/sh", "-c", script, "sh", *command, self._image, "-c", _FIRST_PROCESS,
            stdin=PIPE, stdout=PIPE, stderr=STDOUT, cwd="/", start_new_session=True,
        )  # fmt: skip
        try:
            said = b""
            while supervisor.stdout and (line := await supervisor.stdout.readline()) != b"ready\n":
                if line in (b"ended\n", b""):
                    cause = said.decode(errors="replace").strip()
                    raise AgentError(f"{self._engine} cannot start a container: {cause}")
                said += line
            yield
        finally:
            with suppress(AgentError):
                await to_the_end(supervisor.communicate(b"\n"))

    def _flags(self) -> list[str]:
        options, memory = self._options, f"{self._options.memory_mb}m"
        flags = [*_FLAGS.split(), "--user", self._user, *(f"--cap-add={name}" for name in _CAPABILITIES)]
        flags += [f"--memory={memory}", f"--memory-swap={memory}", f"--cpus={options.cpus}"]
        # Its configuration could share this machine's processes and variables. Docker's cannot.
        flags += ["--pid=private", "--env-host=false"] if self._engine == "podman" else []
        return [*flags, f"--pids-limit={options.processes}"]


class Container(GuestSandbox):
    """One attempt's container, in which the workspace is mounted."""

    def __init__(self, engine: str, workspace: Workspace, access: Access, *, is_remote: bool) -> None:
        super().__init__(workspace, access, is_remote=is_remote)
        self._engine, self.name = engine, f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"

    async def execute(self, command: Sequence[str], on_line: OnText = None, log: OnText = None) -> Finished:
        return await _on_this_machine([self._engine, "exec", self.name, *command], on_line, log)


async def _on_this_machine(command: Sequence[str], on_line: OnText = None, log: OnText = None) -> Finished:
    """An engine's client needs the user's variables, and hands none of them on."""
    return await run_process(command, cwd=Path("/"), env=os.environ, on_line=on_line, log=log)


def _mounts(container: Container, masks: Path) -> Iterator[str]:
    modes = container.shared | dict.fromkeys(container.workspace.folders, PathMode.WRITE)
    sources: dict[Path, Path] = {}
    for number, (path, mode) in enumerate(sorted(modes.items())):
        above = next((folder for folder in path.parents if folder in sources), None)
        if mode >= PathMode.READ:
            sources[path] = real(path)
        elif above or path in user_homes():
            sources[path] = _placeholder(masks / str(number), path)
        if above and modes[above] < PathMode.READ:
            _placeholder(sources[above] / path.relative_to(above), path)
        elif above and modes[above] == PathMode.WRITE:
            # As mount points, the folders between cannot be renamed, which would unmask them for the next attempt.
            sources |= {folder: real(folder) for folder in path.parents if above in folder.parents}
            modes |= {folder: PathMode.WRITE for folder in path.parents if above in folder.parents}
    for path, source in sorted(sources.items()):
        fields = ["type=bind", f"source={source}", f"target={path}", *["readonly"] * (modes[path] < PathMode.WRITE)]
        yield "--mount=" + ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)


def _placeholder(path: Path, like: Path) -> Path:
    """For a file it is a socket, which even root fails to open. An empty file would be taken for the real one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if like.is_dir():
        path.mkdir(exist_ok=True)
    elif sys.platform == "linux":
        os.mknod(path, stat.S_IFSOCK)
    else:
        path.touch(mode=0)
    return path
