"""`sandbox: none`. A process runs as the user, and can read and write whatever the user can."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from evalenv_common.model import Model
from mcp_evalenv.sandbox.base import Access, Finished, Sandbox, Workspace
from mcp_evalenv.sandbox.processes import run_process
from mcp_evalenv.sandbox.registry import UNCONFINED, SandboxSettings


class UnconfinedProvider:
    """Makes sandboxes that confine nothing."""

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
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str],
        stdin: str = "",
        on_line: Callable[[str], None] | None = None,
    ) -> Finished:
        env = {"HOME": os.environ.get("HOME", str(self.workspace.home)), **env}
        folder, log = self.workspace.folder, self.workspace.log
        return await run_process(
            command, cwd=folder, env=env, stdin=stdin, on_line=on_line, log=log, handed=self.handed
        )
