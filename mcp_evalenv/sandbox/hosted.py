"""What hosted sandboxes share. A service gives a `Machine`, and files travel to it and back as tar archives."""

import asyncio
import io
import os
import shutil
import tarfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

import pydantic

from evalenv_common.model import Model
from evalenv_common.tasks import until_one_ends
from evalenv_common.text import printable
from mcp_evalenv.errors import AgentError, AgentStopped, EvalEnvError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.sandbox.base import Access, Finished, OnText, Workspace
from mcp_evalenv.sandbox.guest import GuestSandbox, is_installation, stdout_of, to_the_end
from mcp_evalenv.sandbox.local import temporary_workspace
from mcp_evalenv.sandbox.paths import PathMode, entries, real
from mcp_evalenv.sandbox.processes import ProcessOutput

MOST_SENT_BYTES = 100 * MEGABYTE
MOST_FETCHED_BYTES = 256 * MEGABYTE

_STDOUT = 1
_UNPACK = 'tar -xzof "$1" -C / && rm "$1"'
_FURNISH = f'umask 022; {_UNPACK} && owner=$2 && shift 2 && mkdir -p "$@" && chown "$owner" "$@"'
# Code 1 says that a file changed meanwhile.
_PACK = 'to=$1; shift; chmod -R u+rX "$@"; tar -cf "$to" "$@"; [ $? -le 1 ]'


class Machine(Protocol):
    """One running sandbox of a service. Whatever its methods raise counts as the service's failure."""

    async def execute(self, command: Sequence[str], on_output: Callable[[int, str], None], *, as_root: bool) -> int:
        """Give the exit code. `on_output` takes 1 or 2, for stdout or stderr, and the text as it comes."""

    async def write(self, path: str, content: bytes) -> None: ...

    def read(self, path: str) -> AsyncIterator[bytes]: ...

    async def renew(self, passed: float) -> None:
        """Restore the whole lease, of which so many seconds have passed."""


class HostedOptions(Model):
    """The keys that every hosted sandbox takes."""

    cpus: pydantic.PositiveInt | None = None
    memory_mb: pydantic.PositiveInt | None = None
    lease: int = pydantic.Field(default=120, ge=5, le=3600)
    """The service ends a sandbox so many seconds after it last heard from the runner."""


class HostedProvider(ABC):
    """Makes sandboxes at a service. A subclass says how to rent one machine."""

    has_image = True
    needs_public_url = True

    def __init__(self, name: str, options: HostedOptions) -> None:
        self._name, self._lease = name, options.lease

    @abstractmethod
    def rent(self) -> AbstractAsyncContextManager[Machine]:
        """A machine that ends on exit, or else when its lease runs out."""

    async def check(self, access: Access) -> str:
        for path in access.write:
            mend = "Have the agent leave files in `outputs`, and give a CLI an API key in place of its login."
            raise EvalEnvError(
                f"the sandbox {self._name} cannot write {printable(str(path))} on this machine\n  {mend}"
            )
        try:
            with temporary_workspace() as workspace:
                async with self.open(workspace, access):
                    return self._name
        except AgentError as error:
            raise EvalEnvError(f"the sandbox {self._name} cannot start: {printable(str(error))}") from None

    @asynccontextmanager
    async def open(self, workspace: Workspace, access: Access) -> AsyncIterator["HostedSandbox"]:
        sandbox, stack = HostedSandbox(workspace, access), AsyncExitStack()
        agents_files = await asyncio.to_thread(_archive, _files_to_send(sandbox.shared))
        try:
            with _blaming_the_service():
                machine = await to_the_end(stack.enter_async_context(self.rent()))
                stack.callback(asyncio.create_task(self._keep(machine)).cancel)
                await to_the_end(sandbox.furnish(machine, agents_files))
            yield sandbox
        finally:
            try:
                await to_the_end(stack.aclose())
            except Exception as error:
                workspace.log(f"the sandbox was not removed, and ends within {self._lease} s: {error}")

    async def _keep(self, machine: Machine) -> None:
        renewed = time.monotonic()
        while True:
            await asyncio.sleep(self._lease / 5)
            with suppress(Exception):
                now = time.monotonic()
                await asyncio.wait_for(machine.renew(now - renewed), self._lease / 3)
                renewed = now


class HostedSandbox(GuestSandbox):
    """One attempt's machine, with a copy of the workspace."""

    def __init__(self, workspace: Workspace, access: Access) -> None:
        super().__init__(workspace, access, is_remote=True)
        self._folders = workspace.folders
        self._parcel = f"/tmp/.{uuid.uuid4().hex}.tar"
        self._on_both_sides: dict[Path, int] = {}

    async def furnish(self, machine: Machine, agents_files: bytes) -> None:
        """It takes root to give files the paths that they have on this machine."""
        self._machine = machine
        owner = await self.shell('printf %s "$(id -u):$(id -g)"')
        await machine.write(self._parcel, agents_files)
        command = ["/bin/sh", "-c", _FURNISH, "sh", self._parcel, owner, *map(str, self._folders)]
        stdout_of(await self.execute(command, as_root=True))
        await self.note_processes()

    async def execute(
        self, command: Sequence[str], on_line: OnText = None, log: OnText = None, *, as_root: bool = False
    ) -> Finished:
        output = ProcessOutput(on_line)

        def take(stream: int, text: str) -> None:
            output.pipe_data_received(stream, text.encode(errors="replace"))

        process = asyncio.create_task(self._machine.execute(command, take, as_root=as_root))
        try:
            await until_one_ends(process, output.failure)
        finally:
            process.cancel()
            output.pipe_connection_lost(_STDOUT, None)
            if log:
                log(output.stderr)
        if output.failure.done():
            raise output.failure.result()
        with _blaming_the_service():
            return Finished(process.result(), output.stdout.decode(errors="replace"), output.stderr)

    async def exchange_files(self, *, inwards: bool) -> None:
        with _blaming_the_service():
            await (self._send() if inwards else self._fetch())
        self._on_both_sides = self._changed_at()

    def _changed_at(self) -> dict[Path, int]:
        return {path: path.lstat().st_ctime_ns for folder in self._folders for path in folder.rglob("*")}

    async def _send(self) -> None:
        changed = sorted(path for path, _ in self._changed_at().items() - self._on_both_sides.items())
        await self._machine.write(self._parcel, await asyncio.to_thread(_archive, changed, is_own=True))
        await self.shell(_UNPACK, self._parcel)

    async def _fetch(self) -> None:
        await self.shell(_PACK, self._parcel, *self._folders)
        parcel = io.BytesIO()
        async for chunk in self._machine.read(self._parcel):
            parcel.write(chunk)
            _check_fetched(parcel.tell())
        parcel.seek(0)
        with tarfile.open(fileobj=parcel, mode="r:") as archive:
            self._unpack(archive)

    def _unpack(self, archive: tarfile.TarFile) -> None:
        """The agent may have made this archive. Only plain files and folders are taken, so no link can be followed."""
        for entry in (entry for folder in self._folders for entry in entries(folder)):
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        size = 0
        for member in archive:
            path = Path(os.path.normpath(Path("/", member.name)))
            if set(self._folders).isdisjoint(path.parents):
                continue
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
            elif (member.isfile() or member.islnk()) and (file := archive.extractfile(member)):
                _check_fetched(size := size + file.seek(0, os.SEEK_END))
                file.seek(0)
                path.write_bytes(file.read())


def _check_fetched(size: int) -> None:
    if size > MOST_FETCHED_BYTES:
        raise AgentError(f"the sandbox's three folders hold more than {MOST_FETCHED_BYTES // MEGABYTE} MB", retry=False)


@contextmanager
def _blaming_the_service() -> Iterator[None]:
    try:
        yield
    except (AgentError, AgentStopped):
        raise
    except Exception as error:
        raise AgentError(f"the sandbox's service failed: {type(error).__name__}: {error}") from error


def _files_to_send(shared: dict[Path, PathMode]) -> Iterator[Path]:
    """Hidden files such as `.env` stay on this machine, unless they are named."""
    size = 0

    def within(path: Path) -> Iterator[Path]:
        yield path
        for entry in entries(path) if path in shared or not path.is_symlink() else ():
            if entry not in shared and not entry.name.startswith(".") and not is_installation(entry):
                yield from within(entry)

    for root in (path for path, mode in shared.items() if mode >= PathMode.READ and not is_installation(path)):
        for path in within(root):
            if (size := size + path.lstat().st_size + tarfile.BLOCKSIZE) > MOST_SENT_BYTES:
                cause = f"with {printable(str(root))}, the agent's files are more than {MOST_SENT_BYTES // MEGABYTE} MB"
                raise AgentError(f"{cause}. Give the agent a folder of its own, or put them in the image.", retry=False)
            yield path


def _archive(paths: Iterable[Path], *, is_own: bool = False) -> bytes:
    parcel, seen = io.BytesIO(), set[Path]()
    with tarfile.open(fileobj=parcel, mode="w:gz", compresslevel=1) as archive:
        for path in paths:
            seen.add(path)
            source = path if is_own or path.parent in seen else real(path)
            archive.add(source, str(path), recursive=False, filter=None if is_own else _readable_by_all)
    return parcel.getvalue()


def _readable_by_all(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return None if member.isdev() else member
