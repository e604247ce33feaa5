"""Blade as an agent: a session for each attempt, whose sandbox calls the tools through the worker package."""

import asyncio
import hashlib
import os
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakValueDictionary, finalize

import pydantic

from evalenv_common.llm.models import is_web_url
from evalenv_common.model import Model, Names, Text
from mcp_evalenv.agents.base import AgentError, Briefing, Turn
from mcp_evalenv.agents.blade.link import Account, BladeClient, as_blades_failure, require_sdk
from mcp_evalenv.agents.blade.session import BladeSession
from mcp_evalenv.agents.settings import AgentSettings, read_options
from mcp_evalenv.compiler.folder_locks import lock_folder
from mcp_evalenv.errors import EvalEnvError

_CHECK_SECONDS = 20
_sandboxes: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, Account], asyncio.Lock] = WeakValueDictionary()
_reservations: "WeakValueDictionary[Account, _Reservation]" = WeakValueDictionary()


class _Reservation:
    """Keeps this machine's other runs from a Blade user's sandbox, for as long as an agent holds it."""

    def __init__(self, account: Account) -> None:
        name = hashlib.sha256(f"{account.url} {account.token}".encode()).hexdigest()[:16]
        folder = Path(tempfile.gettempdir(), f"mcp-evalenv-blade-{name}")
        folder.mkdir(exist_ok=True)
        try:
            if (descriptor := lock_folder(folder, wait=False)) is not None:
                finalize(self, os.close, descriptor)
        except BlockingIOError:
            raise EvalEnvError(
                f"another run is using this user of Blade at {account.url}, and their attempts would share a sandbox\n"
                "  Wait for it, or use the key of another user."
            ) from None


class _Options(Model):
    url: Text | None = None
    # Only a variable with such a name is kept out of what is stored.
    token_env: str = pydantic.Field(default="BLADE_AGENT_TOKEN", pattern=r"^\w*(KEY|TOKEN|SECRET)$")
    solution: Text | None = None
    role: Text | None = None
    thinking: bool | None = None
    disable_tools: Names | None = None
    patience: pydantic.PositiveFloat = 300
    reconnect: pydantic.PositiveFloat = 30


class Blade:
    """The agent `blade`, which runs on a Blade server."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._options = read_options(_Options, settings)
        # One user's sessions share a sandbox, in which attempts could read each other's files and tokens.
        settings.concurrency = settings.concurrency or 1

    @property
    def lane(self) -> Account | None:
        """Equal for agents that must not run at the same time."""
        return self._account() if self._settings.concurrency == 1 else None

    async def check(self) -> str:
        require_sdk()
        if self._settings.reasoning_effort:
            raise EvalEnvError("blade has no reasoning_effort\n  Remove it, and set the option `thinking` instead.")
        account = self._account()
        if self.lane:
            self._reservation = _reservations[account] = _reservations.get(account) or _Reservation(account)
        try:
            with as_blades_failure(account, "pass the check"):
                async with asyncio.timeout(_CHECK_SECONDS), BladeClient(account, self._options.reconnect) as link:
                    await link.sdk.health()
                    # The health route takes any token.
                    await link.sdk.list_sessions(limit=1)
                    await link.open_socket()
                    server = await link.fact("/api/version", "version") or "of unknown version"
                    model = self._settings.argument or await link.fact("/api/config/models", "default")
        except AgentError as error:
            mend = "Check the address, and that the server runs." if error.retry else "Check the address and the key."
            raise EvalEnvError(f"{error}\n  {mend}") from None
        return f"blade {server}, SDK {version('blade-agent-kit')}" + (f", {model}" if model else "")

    @asynccontextmanager
    async def session(self, briefing: Briefing) -> AsyncIterator[Turn]:
        account, trace = self._account(), briefing.trace
        if _is_this_machine(briefing.url) and not _is_this_machine(account.url):
            raise AgentError(
                f"the sandbox of Blade at {account.url} cannot reach the tools at {briefing.url}. Give the run an"
                " address that it can reach, with --listen and --public-url, or use such a server with --server",
                retry=False,
            )
        began, session = time.monotonic(), None
        try:
            async with AsyncExitStack() as stack:
                if self.lane:
                    key = asyncio.get_running_loop(), account
                    await stack.enter_async_context(_sandboxes.setdefault(key, asyncio.Lock()))
                queued = time.monotonic() - began
                session = BladeSession(account, briefing, self._options.patience, self._options.reconnect)
                async with session.opened(self._fields()):
                    yield session.turn
        except asyncio.CancelledError:
            # By this the runner tells an agent that was slow from one that was kept waiting.
            # While it queued, or once the conversation was over, none of the time counts against it.
            silence = session.unanswered_seconds if session else None
            waited = time.monotonic() - began if silence is None else queued + silence
            trace.details["unanswered_seconds"] = round(waited, 3)
            raise

    def _fields(self) -> dict[str, Any]:
        fields = {
            "model": self._settings.argument or None,
            "solution_id": self._options.solution,
            "biz_role_id": self._options.role,
            "enable_thinking": self._options.thinking,
            "disable_tools": self._options.disable_tools,
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _account(self) -> Account:
        url = (self._options.url or os.environ.get("BLADE_API_URL", "")).strip().rstrip("/")
        if not url:
            raise EvalEnvError("blade needs the address of a server\n  Set BLADE_API_URL, or the option `url`.")
        if not is_web_url(url) or any(mark in url for mark in "@?# "):
            place = "the option `url`" if self._options.url else "BLADE_API_URL"
            mend = "Write it as http://HOST:PORT or https://HOST, without a password or a query."
            raise EvalEnvError(f"{place} is not the address of a Blade server\n  {mend}")
        name = self._options.token_env
        if not (token := os.environ.get(name, "").strip()):
            raise EvalEnvError(f"blade needs {name}, which is not set\n  Set it to an API key of Blade's (sk-blade-…).")
        if not (token.isascii() and token.isprintable()):
            raise EvalEnvError(f"{name} holds characters that no key has\n  Copy the key again, on one line.")
        return Account(url, token, name)


def _is_this_machine(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
