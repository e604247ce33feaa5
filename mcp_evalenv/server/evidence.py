"""Serves the evidence tools over HTTP, behind a token of their own."""

import secrets
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import NamedTuple

from evalenv_audit.evidence_tools.tools import EvidenceTools
from mcp_evalenv.server.addresses import is_loopback
from mcp_evalenv.server.evidence_app import evidence_app
from mcp_evalenv.server.listening import Server, listen, local_url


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
    with listen(host, port) as listener:
        is_private = hosts or is_loopback(listener.getsockname()[0])
        app = evidence_app(tools, token, frozenset([host.lower(), *hosts]) if is_private else None)
        async with Server(app).running([listener]):
            yield EvidenceAddress(local_url(listener, host), token)
