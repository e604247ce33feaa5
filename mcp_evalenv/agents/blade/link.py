"""A connection to a Blade server: its SDK, the few routes that the SDK lacks, and whose failure an error is."""

import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self

import httpx2

from evalenv_common.text import printable
from mcp_evalenv.agents.base import AgentError, AgentStopped
from mcp_evalenv.errors import EvalEnvError

_REQUEST_SECONDS = 60
_LONGEST_DETAIL = 500
_NO_USE_RETRYING = (400, 413, 422)


@dataclass(frozen=True)
class Account:
    """A Blade server's URL and the token for it."""

    url: str
    token: str = field(repr=False)
    token_env: str = field(compare=False)


def require_sdk() -> None:
    install = "pip install 'mcp-evalenv[blade]'"
    if (running := tuple(sys.version_info[:2])) != (3, 12):
        raise EvalEnvError(
            f"blade needs Python 3.12, as its SDK runs on no other, and this is Python {running[0]}.{running[1]}\n"
            f"  In a Python 3.12, install the extra `blade`: {install}"
        )
    if find_spec("blade_agent_kit") is None:
        raise EvalEnvError(f"blade needs its SDK, blade-agent-kit\n  In this Python 3.12, install the extra: {install}")


@contextmanager
def as_blades_failure(account: Account, action: str) -> Iterator[None]:
    """The SDK passes on what httpx, Socket.IO and the JSON parser raise. None of that is the agent's doing."""
    try:
        yield
    except (AgentError, AgentStopped):
        raise
    except Exception as error:
        response: Any = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if status in (401, 403):
            refusal = f"Blade at {account.url} refused the key in {account.token_env} (HTTP {status})"
            raise AgentError(refusal, retry=False) from None
        if status:
            cause = f"HTTP {status} {response.text}"
        else:
            cause = str(error) or ("no answer in time" if "Timeout" in type(error).__name__ else type(error).__name__)
        cause = printable(cause.replace(account.token, f"[{account.token_env}]").strip()[:_LONGEST_DETAIL])
        retry = status not in _NO_USE_RETRYING
        raise AgentError(f"Blade at {account.url} did not {action}: {cause}", retry=retry) from None


class BladeClient:
    """An open connection to a Blade server."""

    def __init__(self, account: Account, reconnect_seconds: float) -> None:
        self.sdk = import_module("blade_agent_kit").BladeAgentClient(
            account.url, token=account.token, timeout=_REQUEST_SECONDS, reconnect_grace_seconds=reconnect_seconds
        )
        # The SDK's own socket takes Ctrl-C over and stops the loop, so that no session would be deleted.
        self._socket = self.sdk._socket._sio = import_module("socketio").AsyncClient(handle_sigint=False)
        headers = {"Authorization": f"Bearer {account.token}"}
        self.http = httpx2.AsyncClient(base_url=account.url, headers=headers, timeout=_REQUEST_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def connected(self) -> bool:
        return bool(self._socket.connected)

    async def open_socket(self) -> None:
        await self.sdk._socket.connect()
        self._socket.on("connect", self._resume)

    def _resume(self) -> None:
        """The SDK subscribes again only if the socket calls itself connected, which it does a moment too late."""
        self._socket.connected = True
        self.sdk._socket._dispatch_connect()

    async def fact(self, path: str, name: str) -> str | None:
        """From a route that not every server has."""
        try:
            value = (await self.http.get(path)).raise_for_status().json()[name]
        except (httpx2.HTTPStatusError, ValueError, LookupError, TypeError):
            return None
        return printable(value[:100]) if isinstance(value, str) else None

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.http.aclose)
            # The SDK leaves a socket that is connecting or reconnecting to go on for ever.
            stack.push_async_callback(self._socket.eio.disconnect, abort=True)
            stack.push_async_callback(self._socket.shutdown)
            await self.sdk.close()
