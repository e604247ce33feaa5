"""`sandbox: vercel`. Each attempt gets a Vercel Sandbox, through its SDK."""

import io
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import TextIO, cast

from evalenv_common.model import Text
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.sandbox.hosted import HostedOptions, HostedProvider, Machine
from mcp_evalenv.sandbox.registry import SandboxSettings

try:
    from vercel import sandbox as sdk
except ImportError:
    _MEND = "Install it with `pip install 'mcp-evalenv[vercel]'`."
    raise EvalEnvError(f"the sandbox vercel needs its SDK\n  {_MEND}") from None


class VercelOptions(HostedOptions):
    """The keys beside `use: vercel`."""

    image: Text | None = None
    region: Text | None = None
    api_url: Text | None = None


class VercelProvider(HostedProvider):
    """Rents machines with `VERCEL_OIDC_TOKEN`, or with `VERCEL_TOKEN`, `VERCEL_TEAM_ID` and `VERCEL_PROJECT_ID`."""

    def __init__(self, settings: SandboxSettings) -> None:
        self._options = settings.options(VercelOptions)
        super().__init__(f"vercel {self._options.image or ''}".strip(), self._options)

    @asynccontextmanager
    async def rent(self) -> AsyncIterator[Machine]:
        given = self._options
        service = sdk.SandboxServiceOptions(base_url=given.api_url, region=given.region)
        size = sdk.SandboxResources(vcpus=given.cpus, memory=given.memory_mb) if given.cpus or given.memory_mb else None
        async with (
            aclosing(sdk.SandboxClient.create(options=service)) as client,
            # A persistent one would leave a snapshot behind.
            client.create_sandbox(
                image=given.image, resources=size, execution_time_limit=given.lease, persistent=False
            ) as sandbox,
        ):
            yield _VercelMachine(sandbox)


class _Stream(io.TextIOBase):
    def __init__(self, number: int, on_output: Callable[[int, str], None]) -> None:
        self._number, self._on_output = number, on_output

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        self._on_output(self._number, text)
        return len(text)


@dataclass(frozen=True)
class _VercelMachine:
    sandbox: sdk.Sandbox

    async def execute(self, command: Sequence[str], on_output: Callable[[int, str], None], *, as_root: bool) -> int:
        stdout, stderr = (cast(TextIO, _Stream(number, on_output)) for number in (1, 2))
        done = await self.sandbox.run_process(command[0], command[1:], sudo=as_root, stdout=stdout, stderr=stderr)
        return done.returncode

    async def write(self, path: str, content: bytes) -> None:
        await self.sandbox.fs.write_bytes(path, content)

    async def read(self, path: str) -> AsyncIterator[bytes]:
        async with self.sandbox.fs.open(path, "rb") as file:
            while chunk := await file.read(MEGABYTE):
                yield chunk

    async def renew(self, passed: float) -> None:
        await self.sandbox.extend_execution_time_limit(passed)
