"""What a server does between requests: it closes abandoned attempts, and logs the calls that it lost."""

import asyncio
import json
import logging
import time
from dataclasses import dataclass
from functools import partial

from evalenv_common.deadlines import WouldBlock, quickly
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.attempt import log_writer_of
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.auth import TokenAuth
from mcp_evalenv.server.toolbox import tell_operator
from mcp_evalenv.store.attempts import AttemptRow

_TICK_SECONDS = 0.25
_SWEEP_SECONDS = 60
# Whoever drives an attempt finishes it after its token has ended, and needs time for that.
_EXPIRED_SECONDS = 600

_logger = logging.getLogger("mcp_evalenv.server")


@dataclass(frozen=True)
class Cleanup:
    """The settings by which a server closes idle attempts."""

    idle: float | None = None
    """Close any attempt that is idle for so many seconds. Without it, only a run's expired attempts are closed."""


class PeriodicCleanup:
    """The server's background task that closes abandoned attempts and logs lost calls."""

    def __init__(self, manager: AttemptManager, auth: TokenAuth, cleanup: Cleanup | None) -> None:
        self._manager, self._auth, self._cleanup = manager, auth, cleanup
        self._idle = cleanup.idle if cleanup else None
        self._started = time.monotonic()
        self._unclosable: set[str] = set()

    async def run(self) -> None:
        next_sweep = 0.0
        while True:
            self._auth.place_lost_calls()
            if self._cleanup and time.monotonic() >= next_sweep:
                try:
                    await self._close_abandoned()
                except EvalEnvError as error:
                    tell_operator("abandoned attempts could not be looked for", error)
                next_sweep = time.monotonic() + min(_SWEEP_SECONDS, (self._idle or float("inf")) / 4)
            await asyncio.sleep(_TICK_SECONDS)

    async def _close_abandoned(self) -> None:
        for row, last_entry in self._manager.home.attempts.holding_tokens():
            if reason := self._why_abandoned(row, last_entry):
                try:
                    log_writer = log_writer_of(self._manager.attempt_at(row))
                    quickly(partial(log_writer.abandon, f"it was abandoned: {reason}"), _TICK_SECONDS)
                    _logger.warning("Closed attempt %s as abandoned: %s", row.id, reason)
                except WouldBlock:
                    # One of its calls is still running.
                    continue
                except EvalEnvError as error:
                    if row.id not in self._unclosable:
                        self._unclosable.add(row.id)
                        tell_operator(f"attempt {row.id} is abandoned, and could not be closed", error)
                await asyncio.sleep(0)

    def _why_abandoned(self, row: AttemptRow, last_entry: float) -> str | None:
        now = time.time()
        if row.expires and now - max(row.expires, last_entry) > _EXPIRED_SECONDS and "run" in json.loads(row.labels):
            return "its token expired, and its run never finished it"
        # While the server was down, nobody could have come.
        unvisited = self._auth.seconds_since_visit(row.id)
        unvisited = time.monotonic() - self._started if unvisited is None else unvisited
        if self._idle and min(now - last_entry, unvisited) > self._idle:
            return f"nothing happened in it for {self._idle:g} s"
        return None
