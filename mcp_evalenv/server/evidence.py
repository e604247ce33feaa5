"""Serves the evidence tools over HTTP, behind a token of their own."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import anyio
import uvicorn

from evalenv_audit.inquiry import EvidenceTools
from mcp_evalenv.server.access import is_loopback
from mcp_evalenv.server.evidence_app import evidence_app
from mcp_evalenv.server.http import _KEEP_ALIVE_SECONDS, _LOOPBACK_FOR, _STOP_SECONDS, _listen


class EvidenceAddress(NamedTuple):
    url: str
    """The base: MCP is at /mcp."""
    token: str


@asynccontextmanager
async def serving_evidence(
    tools: EvidenceTools,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    token: str | None = None,
    hosts: Collection[str] = (),
) -> AsyncIterator[EvidenceAddress]:
    """Serve from the running event loop. The token is never stored, so it opens no attempt's own tools.

        async with serving_evidence(tools) as (url, token):
            ...

    Port 0 takes a free one. `hosts` are further names to answer to, such as a proxy's. Signals, and closing the tools,
    are left to the caller.
    """
    token = token or f"evj_{secrets.token_urlsafe(24)}"
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        config = uvicorn.Config(
            evidence_app(tools, token, frozenset([host.lower(), *hosts]) if hosts or is_loopback(address) else None),
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,  # A path may hold the token.
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        server = _Server(config)
        running = asyncio.create_task(server.serve([listener]))
        try:
            while not (server.started or running.done()):
                await asyncio.sleep(0.001)
            if running.done():
                running.result()
            name = _LOOPBACK_FOR.get(address, host)
            yield EvidenceAddress(f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}", token)
        finally:
            server.should_exit = True
            hang_up = asyncio.get_running_loop().call_later(_STOP_SECONDS, server.hang_up)
            with anyio.CancelScope(shield=True):
                await running
            hang_up.cancel()


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
