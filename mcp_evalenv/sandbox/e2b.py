"""`sandbox: e2b`. Each attempt gets a virtual machine at E2B, through its SDK."""

import shlex
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from evalenv_common.model import Text
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.sandbox.hosted import HostedOptions, HostedProvider, Machine
from mcp_evalenv.sandbox.registry import SandboxSettings

try:
    from e2b import AsyncSandbox, CommandExitException
except ImportError:
    raise EvalEnvError("the sandbox e2b needs its SDK\n  Install it with `pip install 'mcp-evalenv[e2b]'`.") from None


class E2bOptions(HostedOptions):
    """The keys beside `use: e2b`."""

    template: Text = "base"


class E2bProvider(HostedProvider):
    """Rents machines with the key in `E2B_API_KEY`."""

    def __init__(self, settings: SandboxSettings) -> None:
        self._options = settings.options(E2bOptions)
        super().__init__(f"e2b {self._options.template}", self._options)

    @asynccontextmanager
    async def rent(self) -> AsyncIterator[Machine]:
        given = self._options
        # In its debug mode, the SDK would run commands on this machine.
        sandbox = await AsyncSandbox.create(
            given.template, timeout=given.lease, cpu_count=given.cpus, memory_mb=given.memory_mb, debug=False
        )
        try:
            yield _E2bMachine(sandbox, given.lease)
        finally:
            await sandbox.kill()


@dataclass(frozen=True)
class _E2bMachine:
    sandbox: AsyncSandbox
    lease: int

    async def execute(self, command: Sequence[str], on_output: Callable[[int, str], None], *, as_root: bool) -> int:
        process = await self.sandbox.commands.run(
            f"exec {shlex.join(command)}",
            background=True,
            user="root" if as_root else None,
            on_stdout=partial(on_output, 1),
            on_stderr=partial(on_output, 2),
            timeout=0,
            retain_output=False,
        )
        try:
            return (await process.wait()).exit_code
        except CommandExitException as ended:
            return ended.exit_code
        finally:
            await process.disconnect()

    async def write(self, path: str, content: bytes) -> None:
        await self.sandbox.files.write(path, content)

    async def read(self, path: str) -> AsyncIterator[bytes]:
        async with await self.sandbox.files.read(path, format="stream") as chunks:
            async for chunk in chunks:
                yield chunk

    async def renew(self, passed: float) -> None:
        await self.sandbox.set_timeout(self.lease)
