"""Passes an attempt's calls to its own server, and finds what each did to the database."""

import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from evalenv_common.deadlines import DeadlineExceeded, search
from evalenv_common.json import load_json
from mcp_evalenv.backends.base import Observation, ObservedSession, StartsAhead, ToolRequest, ToolResult
from mcp_evalenv.backends.mcp.client import Message, RpcError, ServerGone
from mcp_evalenv.backends.mcp.database import Seed
from mcp_evalenv.backends.mcp.seeds import open_seed
from mcp_evalenv.backends.mcp.server import RunningServer, closing_with
from mcp_evalenv.backends.results import checked_json, reply_text
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.outside import changed_file
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.errors import Refusal
from mcp_evalenv.limits import LATE_WRITE_SECONDS, SPARE_SERVERS
from mcp_evalenv.spec.models import ErrorText

_INVALID_PARAMS = -32602


class McpBackend(StartsAhead):
    """The `Backend` of a spec with `backend: {command: ...}`."""

    rewindable = False

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._pools: dict[int, _ServerPool] = {}
        """By process, as a fork of this one has none of its threads."""

    def prepare(self) -> None:
        self._pool().add()

    def start(self, case: str) -> "McpSession":
        assert self._compiled.manifest.backend
        return McpSession(self._pool().take(), self._compiled.manifest.backend.errors)

    def _pool(self) -> "_ServerPool":
        if os.getpid() not in self._pools:
            pool = self._pools.setdefault(os.getpid(), _ServerPool(self._compiled))
            closing_with(self, pool.close)
        return self._pools[os.getpid()]


class _ServerPool:
    """Servers that are starting or ready. None serves twice, as a server may keep state outside its database."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._spares: deque[Future[RunningServer]] = deque()
        self._closed, self._seed_lock = threading.Event(), threading.Lock()
        self._seed: Seed | None = None
        self._taken = 0

    def add(self) -> None:
        if len(self._spares) < SPARE_SERVERS:
            self._spares.append(self._starting())

    def take(self) -> Future[RunningServer]:
        try:
            server = self._spares.popleft()
        except IndexError:
            server = self._starting()
        self._taken += 1
        # Where several attempts have come, more will. `check` makes them one by one, and waits for each start.
        if len(self._spares) < min(self._taken - 1, os.cpu_count() or 1):
            self.add()
        return server

    def close(self) -> None:
        self._closed.set()
        for spare in self._spares:
            if not spare.exception():
                spare.result().close()

    def _starting(self) -> Future[RunningServer]:
        future: Future[RunningServer] = Future()

        def start() -> None:
            try:
                future.set_result(self._start())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=start, name="mcp-evalenv server start", daemon=True).start()
        return future

    def _start(self) -> RunningServer:
        manifest = self._compiled.manifest
        spec = manifest.backend
        assert spec and spec.server
        self._compiled.handlers.require_trust()
        with self._seed_lock:
            # The seed is read once, and may be large.
            code = {path: digest for path, digest in spec.files.items() if path not in spec.server.database}
            if file := changed_file(spec.model_copy(update={"files": code}) if self._seed else spec):
                raise Fault(f"the backend's {file} is missing, or has changed since the spec was compiled")
            self._seed = self._seed or open_seed(spec.server, manifest.entities)
        server = RunningServer(spec, spec.folder, self._seed, self._closed)
        if server.tools.keys() != spec.server.tools.keys() or server.about != spec.server.about:
            server.close()
            raise Fault("the server has another version, or other tools, than when the spec was compiled")
        return server


class McpSession(ObservedSession):
    """One attempt's server. Once that has died or hung, it gets no more calls."""

    def __init__(self, starting: Future[RunningServer], errors: ErrorText | None) -> None:
        self._errors = errors
        self._broken: str | None = None
        self._last_call = 0.0
        self._is_stopped = False
        if error := starting.exception():
            self._server, self._broken = None, str(error)
        else:
            self._server = starting.result()

    def call(self, request: ToolRequest) -> ToolResult:
        if self._broken or not self._server:
            return ToolResult(failure=Fault(self._broken))
        try:
            result = self._result(self._ask(self._server, request))
        except Fault as fault:
            result = ToolResult(failure=fault)
        except Exception as error:
            result = ToolResult(failure=self._server.fault(f"the server's answer cannot be used: {error!r}"))
        self._last_call = time.monotonic()
        try:
            return result._replace(changes=self._server.database.changes())
        except Exception as error:
            self._broken = f"its database cannot be read: {error}"
            return ToolResult(failure=Fault(self._broken))

    def _ask(self, server: RunningServer, request: ToolRequest) -> Message:
        ask = partial(server.client.ask, "tools/call", {"name": request.tool, "arguments": request.sent or {}})
        try:
            return request.scope.run(ask, time.monotonic)
        except RpcError as error:
            if error.code == _INVALID_PARAMS or self._reads_as_error(str(error)):
                return {"content": [{"type": "text", "text": str(error)}], "isError": True}
            raise server.fault(f"the server answered with the error {error.code}: {error}") from None
        except ServerGone as error:
            cause = f"the server ended during a call: {error}"
        except DeadlineExceeded:
            if request.scope.spent < request.scope.seconds:
                raise Fault("it still ran when its attempt ended") from None
            cause = f"it ran past its deadline of {request.scope.seconds:g} s"
        server.stop(gently=False)
        self._broken = str(server.fault(cause))
        raise Fault(self._broken)

    def _result(self, reply: Message) -> ToolResult:
        text, reply_json = reply_text(reply), checked_json(reply)
        if reply.get("isError") or self._reads_as_error(text):
            return ToolResult(failure=Refusal("tool_error", text or "The tool failed."), reply_json=reply_json)
        if (structured := reply.get("structuredContent")) is not None:
            return ToolResult(checked_json(structured), reply_json=reply_json)
        with suppress(ValueError, RecursionError, Fault):
            return ToolResult(checked_json(load_json(text)), reply_json=reply_json)
        return ToolResult(checked_json(text), reply_json=reply_json)

    def _reads_as_error(self, text: str) -> bool:
        return self._errors is not None and search(self._errors.regex, text)

    def observe(self, *, thorough: bool = False) -> Observation:
        if not (server := self._server):
            return Observation(broken=self._broken)
        if not (self._broken or self._is_stopped) and (ending := server.process.ending()):
            self._broken = str(server.fault(f"the server ended between calls: {ending}"))
        changes, untracked = [], []
        try:
            changes = server.database.changes()
            if thorough:
                untracked = server.database.untracked()
                # A write that came during the comparison would look like one that was missed.
                if meanwhile := server.database.changes():
                    changes, untracked = [*changes, *meanwhile], []
        except Exception as error:
            self._broken = self._broken or f"its database cannot be read: {error}"
        return Observation(changes, untracked, self._broken)

    def stop(self) -> None:
        if self._server and not (self._is_stopped or self._broken):
            wait = max(self._last_call + LATE_WRITE_SECONDS - time.monotonic(), 0)
            if ending := self._server.process.ending(wait):
                self._broken = str(self._server.fault(f"the server ended between calls: {ending}"))
        if self._server:
            self._is_stopped = True
            self._server.stop(gently=True)

    def has_own_state(self) -> bool:
        return True

    def close(self) -> None:
        if self._server:
            self._server.close()
