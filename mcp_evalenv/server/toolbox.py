"""An attempt's tools, as every transport offers them."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from mcp import types

from evalenv_common.json import dump_json
from mcp_evalenv.compiler.manifest import ListedServer
from mcp_evalenv.errors import AttemptFinished, EvalEnvError
from mcp_evalenv.limits import RESULT_CHARACTERS
from mcp_evalenv.runtime.attempt import Attempt, log_writer_of
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.runtime.waiting import on_a_thread, without_blocking
from mcp_evalenv.server.transports.protocol import text_result
from mcp_evalenv.store.connection import Store

OnFailure = Callable[[Attempt, Exception], None]
"""Told of a call that the harness could not run or store."""

NEUTRAL_ERROR = {"code": "internal_error", "message": "The call failed because of an internal error."}
_FINISHED = {"code": "attempt_finished", "message": "This attempt is finished, and its tools take no more calls."}

_RETRY_SECONDS = 0.5

# An attempt's calls run in the order in which they came, which threads would not keep.
_queues: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
_syncs: "WeakValueDictionary[object, _SharedSync]" = WeakValueDictionary()
_logger = logging.getLogger("mcp_evalenv.server")


class HarnessFailed(Exception):
    """A call could not be run or stored. The operator has been told the cause. The agent gets `NEUTRAL_ERROR`."""


def tell_operator(what: str, error: Exception) -> None:
    """Only a bug of ours comes with a traceback."""
    _logger.error("%s: %s", what, error, exc_info=None if isinstance(error, EvalEnvError) else error)


def note_lost_call(attempt: Attempt, error: Exception, loop: asyncio.AbstractEventLoop | None = None) -> None:
    """Leave the attempt errored. If not even a note of that can be written, keep trying from the server's loop."""
    log_writer = log_writer_of(attempt)
    unwritten = log_writer.home.attempts.lost_calls.in_memory if log_writer.home else {}

    async def keep_trying() -> None:
        while attempt.id in unwritten:
            await asyncio.sleep(_RETRY_SECONDS)
            with suppress(EvalEnvError):
                await without_blocking(log_writer.current)

    already_trying = attempt.id in unwritten
    log_writer.note_lost_call(str(error) or type(error).__name__)
    if attempt.id in unwritten and not already_trying:
        with suppress(RuntimeError):
            loop = loop or asyncio.get_running_loop()
            asyncio.run_coroutine_threadsafe(keep_trying(), loop)


def log_lost_calls(manager: AttemptManager) -> None:
    """At a server's end: the last chance for those that only this process knows of."""
    unwritten = manager.home.attempts.lost_calls.in_memory
    for attempt in list(unwritten):
        with suppress(EvalEnvError):
            log_writer_of(manager.open(attempt)).current()
    for attempt in unwritten:
        _logger.error("attempt %s lost a call, and its log cannot say so: discard it", attempt)


class _SharedSync:
    """Syncs a store once for all the calls that were committed while the sync before was under way."""

    def __init__(self, store: Store) -> None:
        self._store, self._turn = store, asyncio.Lock()
        self._next: asyncio.Task[None] | None = None

    async def wait(self) -> None:
        self._next = self._next or asyncio.create_task(self._sync())
        await asyncio.shield(self._next)

    async def _sync(self) -> None:
        async with self._turn:
            self._next = None
            await on_a_thread(self._store.sync)


class AttemptToolbox:
    """The toolbox of one attempt: it lists the tools and passes calls to `Attempt.call`."""

    def __init__(
        self,
        attempt: Attempt,
        on_failure: OnFailure | None = None,
        key: str | None = None,
        manager: AttemptManager | None = None,
    ) -> None:
        """`key` is the Idempotency-Key of the one request that this toolbox serves."""
        self.attempt = attempt
        self._on_failure, self._key, self._manager = on_failure, key, manager

    async def call(self, tool: str, args: Any) -> Call:
        """Raises `AttemptFinished` or `HarnessFailed`. A call whose client has gone is still run and kept."""
        loop = asyncio.get_running_loop()
        queue = _queues.setdefault((loop, self.attempt.id), asyncio.Lock())
        async with queue:
            if self._manager:
                await self._manager.before_call(self.attempt)
            call, unsynced = await without_blocking(partial(self._call, tool, args, loop))
            if unsynced:
                try:
                    await _syncs.setdefault((loop, unsynced), _SharedSync(unsynced)).wait()
                except Exception as error:
                    raise self._lost(error, loop) from None
            return call

    def _call(self, tool: str, args: Any, loop: asyncio.AbstractEventLoop) -> tuple[Call, Store | None]:
        call = partial(self.attempt.call, tool, args, idempotency_key=self._key)
        try:
            return log_writer_of(self.attempt).syncing_later(call)
        except AttemptFinished:
            raise
        except Exception as error:
            raise self._lost(error, loop) from None

    def _lost(self, error: Exception, loop: asyncio.AbstractEventLoop) -> HarnessFailed:
        tell_operator(f"a call to attempt {self.attempt.id} was lost", error)
        note_lost_call(self.attempt, error, loop)
        if self._on_failure:
            self._on_failure(self.attempt, error)
        return HarnessFailed()

    @property
    def instructions(self) -> str:
        server = self._server()
        return "\n\n".join(filter(None, [self.attempt.policy, server.instructions if server else ""]))

    def _server(self) -> ListedServer | None:
        backend = log_writer_of(self.attempt).loaded_env.manifest.backend
        return backend.server if backend else None

    async def list_tools(self) -> list[types.Tool]:
        loaded_env = AttemptView(self.attempt).loaded_env
        specs = loaded_env.manifest.tools
        listed = server.tools if (server := self._server()) else {}
        for injection in loaded_env.compiled.case(self.attempt.case).injections if server else ():
            if injection.into and (name := injection.into.result) in listed:
                # A client would refuse a result that the added text makes break the schema.
                listed = listed | {name: listed[name] | {"outputSchema": None}}
        tools = [(tool, loaded_env.own_name(tool["name"])) for tool in self.attempt.tools]
        return [_mcp_tool(tool, specs[name].max_result_chars, listed.get(name, {})) for tool, name in tools]

    async def call_tool(self, name: str, arguments: dict[str, Any] | None) -> types.CallToolResult:
        try:
            call = await self.call(name, arguments)
        except AttemptFinished as error:
            _logger.warning("%s", error)
            return error_result("invalid", _FINISHED)
        except HarnessFailed:
            return error_result("fault", NEUTRAL_ERROR)
        if (reply := call.reply) is not None:
            return types.CallToolResult.model_validate({"content": []} | reply)
        return text_result(call.text, is_error=call.outcome != "ok")


def _mcp_tool(tool: dict[str, Any], longest_result: int, listed: dict[str, Any]) -> types.Tool:
    """`listed` is the tool as a backend's server lists it."""
    return types.Tool(
        name=tool["name"],
        title=listed.get("title"),
        description=tool["description"],
        input_schema=tool["input_schema"],
        output_schema=listed.get("outputSchema"),
        annotations=types.ToolAnnotations(**(listed.get("annotations") or {}) | {"readOnlyHint": tool["read_only"]}),
        _meta={"anthropic/maxResultSizeChars": longest_result} if longest_result > RESULT_CHARACTERS else None,
    )


def error_result(kind: str, error: dict[str, str]) -> types.CallToolResult:
    return text_result(dump_json({"error": {"kind": kind, **error}}), is_error=True)
