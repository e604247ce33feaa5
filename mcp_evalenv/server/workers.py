"""One HTTP server as several processes. They share the home, which is what keeps their attempts in step."""

import asyncio
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.auth import TokenAuth
from mcp_evalenv.server.http import HttpOptions, check_writable, serving_on
from mcp_evalenv.server.listening import listen, local_url
from mcp_evalenv.server.relay import Relay
from mcp_evalenv.server.visits import SharedVisits

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_RESTART_PAUSE_SECONDS = 0.2

_logger = logging.getLogger("mcp_evalenv.server")


def serve_with_workers(
    manager: AttemptManager, host: str, port: int, options: HttpOptions, count: int, announce: Callable[[str], None]
) -> None:
    """Until SIGINT or SIGTERM. A worker that dies is replaced, and none outlives this process."""
    if not hasattr(os, "fork"):
        raise EvalEnvError("--workers needs Linux or macOS\n  Start several servers on the same home instead.")
    check_writable(manager)
    manager.home.store.close()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalenv-")))
        listeners = [stack.enter_context(listener) for listener in _listeners(host, port, count)]
        inner = [stack.enter_context(_unix_listener(scratch / str(number))) for number in range(count)]
        begin_instance = partial(SharedVisits.begin_instance, scratch / "visits")
        begin_instance()

        async def work(number: int, stop: asyncio.Event) -> None:
            auth = TokenAuth(manager, None, options.limits, SharedVisits(scratch / "visits"), Relay(inner, number))
            own = options if number == 0 else replace(options, cleanup=None)
            for other in {*listeners, *inner} - {listeners[number], inner[number]}:
                other.close()
            async with serving_on(listeners[number], host, auth, own):
                await stop.wait()

        def announce_url() -> None:
            announce(local_url(listeners[0], host, secure=bool(options.tls)))

        def stop_listening() -> None:
            for listener in listeners:
                listener.close()

        _Supervisor(work, count).run(announce_url, begin_instance, stop_listening)


def _listeners(host: str, port: int, count: int) -> list[socket.socket]:
    """On one socket, whichever worker woke first would take a whole burst of connections. Only Linux deals them out."""
    alone = listen(host, port)
    if sys.platform != "linux":
        return [alone] * count
    with alone:
        port = alone.getsockname()[1]
    return [listen(host, port, shared=True) for _ in range(count)]


def _unix_listener(path: Path) -> socket.socket:
    try:
        return socket.create_server(str(path), family=socket.AF_UNIX)
    except OSError as error:
        raise EvalEnvError(f"cannot make the socket {path}: {error}\n  Set TMPDIR to a short path.") from None


class _Supervisor:
    def __init__(self, work: Callable[[int, asyncio.Event], Coroutine[Any, Any, None]], count: int) -> None:
        self._work, self._count = work, count
        self._workers: dict[int, int] = {}
        # The workers stop when this pipe closes, which it also does if this process is killed.
        self._lifeline, self._holding = os.pipe()

    def run(
        self, on_started: Callable[[], None], on_death: Callable[[], None], on_stopping: Callable[[], None]
    ) -> None:
        stopping = False

        def stop(*_: object) -> None:
            nonlocal stopping
            if not stopping:
                stopping = True
                os.close(self._holding)
                on_stopping()

        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, stop)
        for number in range(self._count):
            self._start(number, lambda: stopping)
        on_started()
        while self._workers:
            pid, status = os.wait()
            if (number := self._workers.pop(pid, -1)) >= 0 and not stopping:
                on_death()
                _logger.warning("Worker %d ended with %d, and is replaced", pid, os.waitstatus_to_exitcode(status))
                time.sleep(_RESTART_PAUSE_SECONDS)
                self._start(number, lambda: stopping)

    def _start(self, number: int, is_stopping: Callable[[], bool]) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            if not is_stopping():
                if (pid := os.fork()) == 0:
                    self._be_worker(number)
                self._workers[pid] = number
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def _be_worker(self, number: int) -> NoReturn:
        async def main() -> None:
            loop, stop = asyncio.get_running_loop(), asyncio.Event()

            def let_go() -> None:
                loop.remove_reader(self._lifeline)
                stop.set()

            loop.add_reader(self._lifeline, let_go)
            for stop_signal in _STOP_SIGNALS:
                signal.signal(stop_signal, lambda *_: loop.call_soon_threadsafe(stop.set))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
            await self._work(number, stop)

        code = 1
        try:
            os.close(self._holding)
            asyncio.run(main())
            code = 0
        except Exception:
            _logger.exception("A worker broke")
        finally:
            # Unwinding would run the supervisor's own clean-up.
            with suppress(OSError):
                sys.stderr.flush()
            os._exit(code)
