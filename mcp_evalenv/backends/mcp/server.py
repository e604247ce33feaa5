"""One running server with its copy of the database."""

import os
import re
import socket
import threading
import time
import weakref
from _thread import start_new_thread
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from evalenv_common.deadlines import Deadline, DeadlineExceeded
from mcp_evalenv.backends.mcp.client import HttpClient, Message, RpcError, ServerClient, ServerGone, StdioClient
from mcp_evalenv.backends.mcp.database import Seed
from mcp_evalenv.backends.mcp.process import ServerProcess
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.limits import IMPORT_SECONDS
from mcp_evalenv.spec.models import BackendSpec

PLACEHOLDER = re.compile(r"\{(database_path|database_url|port)\}|\$\{(\w+)\}")

# As with any MCP client, a server gets no key or address of a real system unless its `env` names it.
_INHERITED = re.compile(r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG|LC_\w+|VIRTUAL_ENV")

_ports: set[int] = set()
_ports_lock = threading.Lock()


class RunningServer:
    """A server that has answered `initialize`. Raises `Fault`, with its stderr, if it does not get that far."""

    def __init__(
        self, spec: BackendSpec, folder: str | Path, seed: Seed, cancelled: threading.Event | None = None
    ) -> None:
        self._spec, self._folder, resources = spec, folder, ExitStack()
        try:
            self._start(seed, resources, Deadline(IMPORT_SECONDS, cancelled))
        except BaseException:
            resources.close()
            raise
        self.close = closing_with(self, resources.close)

    def _start(self, seed: Seed, resources: ExitStack, deadline: Deadline) -> None:
        spec = self._spec
        try:
            self.process = ServerProcess(Path(self._folder))
            resources.callback(self.process.close)
            (folder := self.process.folder / "data").mkdir()
            self.database = seed.copy(folder)
        except OSError as error:
            raise Fault(f"the server did not start: {error}") from None
        resources.callback(self.database.close)
        resources.callback(self.process.stop, gently=False)
        values = dict(self.database.placeholders) | ({"port": str(_free_port(resources))} if spec.url else {})
        variables = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        variables |= {"PYTHONDONTWRITEBYTECODE": "1", **self.database.variables}
        # Only `env` takes variables, as any user can read a command line.
        known = values | {f"${name}": value for name, value in {**os.environ, **self.database.variables}.items()}
        variables |= {name: _filled(text, known) for name, text in spec.env.items()}
        self.process.start([_filled(word, values) for word in spec.command], variables)
        self.client: ServerClient = (
            HttpClient(self.process, _filled(spec.url, values)) if spec.url else StdioClient(self.process)
        )
        resources.callback(self.client.close)
        if spec.url:
            # It may log there, and would block once the pipe was full.
            threading.Thread(target=_drain, args=[os.dup(self.process.stdout.fileno())], daemon=True).start()
        try:
            greeting = deadline.run(self.client.greet, time.monotonic)
            self.about: Message = greeting.get("serverInfo") or {}
            self.instructions: str = greeting.get("instructions") or ""
            self.tools = {str(tool["name"]): tool for tool in deadline.run(self.client.tools, time.monotonic)}
        except DeadlineExceeded:
            raise self.fault(f"the server did not list its tools within {deadline.seconds:g} s") from None
        except (ServerGone, RpcError) as error:
            raise self.fault(f"the server ({spec.command[0]}) did not start: {error}") from None
        except (KeyError, TypeError, ValueError):
            raise self.fault("the server's list of tools is not as MCP has it") from None

    def fault(self, cause: str) -> Fault:
        stderr = self.process.stderr()
        return Fault(f"{cause}. Its stderr ends:\n{stderr}" if stderr else cause)

    def stop(self, *, gently: bool) -> None:
        """The database stays, to be compared."""
        self.process.stop(gently=gently and not self._spec.url)


def closing_with(owner: object, close: Callable[[], None]) -> Callable[[], None]:
    """`close`, to run once and only in this process: when it is called, when `owner` is collected, or at exit.

    The garbage collector may run on a thread that holds a lock which closing needs, so it only starts another thread.
    """
    process, lock, to_do = os.getpid(), threading.Lock(), [close]

    def close_once() -> None:
        if os.getpid() == process:
            with lock:
                if to_do:
                    collected.detach()
                    try:
                        to_do.pop()()
                    finally:
                        at_exit.detach()

    # Unlike `Thread.start`, this takes no lock.
    collected = weakref.finalize(owner, start_new_thread, close_once, ())
    collected.atexit = False
    at_exit = weakref.finalize(closing_with, close_once)
    return close_once


def _drain(pipe: int) -> None:
    with open(pipe, "rb") as output:
        while output.read1():
            pass


def _filled(text: str, values: Mapping[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        if (given := values.get(found[1] or f"${found[2]}")) is None:
            raise Fault(f"the server did not start: {found[0]} has no value here")
        return given

    return PLACEHOLDER.sub(value, text)


def _free_port(resources: ExitStack) -> int:
    """One that no other server of ours was given, as it is free again until its server binds it."""
    with _ports_lock, ExitStack() as tried:
        while (port := tried.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]) in _ports:
            pass
        _ports.add(port)
    resources.callback(_ports.discard, port)
    return int(port)
