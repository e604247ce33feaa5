"""What runs in a Python backend's processes: one that does the imports, and a fork of it for each attempt."""

import asyncio
import builtins
import gc
import inspect
import json
import os
import random
import signal
import socket
import struct
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from mcp_evalenv.backends.python.functions import tools_by_name
from mcp_evalenv.backends.python.state import BadState, Snapshot, StateWatcher, rows_hash
from mcp_evalenv.errors import Refusal

ORDER = struct.Struct("q")
"""To the importing process: 0 to fork, or the id of a fork to end. It gives the exit code back in the same form."""

_FINISHING_SECONDS = 1
_PR_SET_CHILD_SUBREAPER = 36
_OURS = tuple(str(Path(__file__).parents[2] / name) for name in ("backends", "__init__.py", "errors.py", "version.py"))
_INSTALLED = [f"{prefix}/{part}/" for prefix in (sys.prefix, sys.base_prefix, "/usr") for part in ("lib", "share")]
_NOT_THE_AUTHORS = (*_OURS, *_INSTALLED, sysconfig.get_path("stdlib"), "/dev/", "/etc/", "/proc/", "/sys/")


class BackendCase:
    """What a backend is told of its case. It notes what was read, as cases that are alike in that start alike."""

    def __init__(self, case_id: str, metadata: dict[str, Any]) -> None:
        self._id, self._metadata = case_id, metadata
        self.waited = timedelta()
        """How far the attempt's clock has moved."""
        self._read: set[str] = set()

    @property
    def id(self) -> str:
        self._read.add("id")
        return self._id

    @property
    def metadata(self) -> dict[str, Any]:
        self._read.add("metadata")
        return self._metadata


class _Imports:
    """The author's class, and the files that it was made from."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._read: set[str] = set()
        self._written: set[str] = set()
        if settings["note_files"]:
            sys.addaudithook(self._note)
        place, _, name = settings["python"].rpartition(":")
        file = Path(place).absolute() if place.endswith(".py") else None
        sys.path[:0] = [*([str(file.parent)] if file else []), *map(os.path.abspath, [".", *settings["path"]])]
        self.module = import_module(file.stem if file else place)
        if file and Path(self.module.__file__ or "") != file:
            raise ImportError(f"{place} has the name of another module, {file.stem}; rename it")
        self.make: Callable[[BackendCase], Any] = getattr(self.module, name)
        self.refusals = tuple(map(self._exception, settings["refusals"]))

    def _exception(self, name: str) -> type[Exception]:
        module, _, last = name.replace(":", ".").rpartition(".")
        found = getattr(import_module(module) if module else self.module, last, getattr(builtins, name, None))
        if not (isinstance(found, type) and issubclass(found, Exception)):
            raise ImportError(f"refusals: {name} is no exception that is built in or in {self.module.__name__}")
        return found

    def _note(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int):
            writes = args[2] & (os.O_WRONLY | os.O_RDWR)
            (self._written if writes else self._read).add(os.path.abspath(os.fsdecode(args[0])))  # noqa: PTH100

    def files(self) -> list[str]:
        """Its modules and what they read. Of an installed library, only the list that changes with its version."""
        modules = (inspect.getattr_static(module, "__file__", None) for module in list(sys.modules.values()))
        own, found, libraries = self.module.__name__.partition(".")[0], set(), set()
        for name in {*self._read, *(name for name in modules if isinstance(name, str))} - self._written:
            site, mark, inside = name.replace("dist-packages", "site-packages").rpartition("site-packages/")
            if name.startswith(_OURS) or name.endswith(".pyc"):
                continue
            if mark and (top := inside.partition("/")[0].removesuffix(".py")) != own:
                libraries.add((name[: len(site) + len(mark)], top))
            elif mark or not name.startswith(_NOT_THE_AUTHORS):
                found.add(Path(name))
        found.update(record for site, top in libraries for record in Path(site).glob(f"{top}-*.dist-info/RECORD"))
        return [str(path) for path in found if path.is_file()]


class _Instance:
    """One attempt's object. Each public method answers the request of its name."""

    def __init__(self, imports: _Imports) -> None:
        self._imports, self._watcher = imports, StateWatcher()

    def start(self, case: str, metadata: dict[str, Any]) -> None:
        random.seed(0)
        self._case = BackendCase(case, metadata)
        self._backend = self._finished(self._imports.make(self._case))
        self._tools = tools_by_name(self._finished(self._backend.tools()))
        self._user_tools = tools_by_name(self._finished(getattr(self._backend, "user_tools", list)()))
        if shared := self._tools.keys() & self._user_tools.keys():
            raise TypeError(f"tools() and user_tools() both gave a tool named {min(shared)}")
        self._tools |= self._user_tools
        self.changes()

    def describe(self) -> dict[str, Any]:
        tools = {}
        for name, tool in self._tools.items():
            try:
                tools[name] = tool.definition()
            except Exception as error:
                cause = str(error).partition("\n")[0]
                raise TypeError(f"no schema can be made for {name} ({cause}); give Tool an input_schema") from None
        entities: dict[str, Any] = {name: {"rows": rows} for name, rows in self._watcher.rows().items()}
        for name, entity in self._watcher.entities.items():
            entities[name]["fixed"] = entity.has_fixed_fields
        return {
            "tools": tools,
            "user_tools": list(self._user_tools),
            "entities": entities,
            "read": sorted(self._case._read),
        }

    def files(self) -> list[str]:
        return self._imports.files()

    def start_hash(self, ignored: dict[str, list[str]]) -> str:
        return rows_hash(self._watcher.rows(), ignored)

    def call(self, tool: str, args: dict[str, Any], waited: int = 0) -> dict[str, Any]:
        """Its changes are asked for apart, so that looking for them does not count against its deadline."""
        self._case.waited = timedelta(seconds=waited)
        try:
            result = self._finished(self._tools[tool].bound(args)())
        except Refusal as refusal:
            return {"refusal": [refusal.code, refusal.message]}
        except self._imports.refusals as error:
            return {"refusal": ["refused", str(error) or type(error).__name__]}
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return _failure(error)
        try:
            return {"result": Snapshot(list(result) if inspect.isgenerator(result) else result).data}
        except Exception as error:
            return _failure(error)

    def changes(self) -> Any:
        """With whether a thread may go on to make more."""
        has_threads = threading.active_count() > 1
        return self._watcher.changes(self._finished(self._backend.state())), has_threads

    def finish_work(self) -> None:
        """Give its tasks and threads a moment, as Python would at its exit."""
        if "_loop" in vars(self) and (tasks := asyncio.all_tasks(self._loop)):
            self._finished(asyncio.wait(tasks, timeout=_FINISHING_SECONDS))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            signal.alarm(_FINISHING_SECONDS)
            # As `multiprocessing` ends a fork. To join them would also wait for the idle threads of a pool.
            threading._shutdown()  # type: ignore[attr-defined]
            signal.alarm(0)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the attempt, as locks and clients that its tools share are bound to it."""
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        return loop

    def _finished(self, result: Any) -> Any:
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result


def _failure(error: BaseException) -> dict[str, Any]:
    """With the last line of the author's code that it passed through."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "<", error.lineno or 1))
    own = [place for place in places if not place[0].startswith(("<", *_NOT_THE_AUTHORS))]
    own = [place for place in own if "-packages/" not in place[0]] or own
    cause = str(error) if isinstance(error, BadState) else f"{type(error).__name__}: {error}"
    return {"failure": cause, "place": own[-1] if own else None}


def _serve_attempt(imports: _Imports, channel: int, output: int) -> NoReturn:
    try:
        os.setsid()
        _adopt_orphans()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.set_inheritable(channel, False)
        connection, instance = Connection(channel), _Instance(imports)
        connection.send_bytes(json.dumps({"value": os.getpid()}).encode())
        while True:
            request, arguments = json.loads(connection.recv_bytes())
            try:
                answer = json.dumps({"value": getattr(instance, request)(*arguments)})
            except (Exception, SystemExit) as error:
                answer = json.dumps(_failure(error))
            connection.send_bytes(answer.encode())
    finally:
        os._exit(0)


def _end(pid: int) -> int:
    """With all that it started. It may not have made its group yet."""
    for kill in (os.kill, os.killpg):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _adopt_orphans() -> None:
    """So that a descendant which leaves the process group, as a daemon does, can still be found."""
    with suppress(ImportError, OSError, AttributeError):
        import_module("ctypes").CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> set[int]:
    """Only Linux lists them."""
    with suppress(OSError):
        return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
    return set()


def _end_children(but: set[int]) -> None:
    """A fork holds its own orphans while it lives, so the others are those of forks that have ended."""
    with suppress(OSError):
        while orphans := _children() - but:
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def main(descriptor: int, lifeline: int) -> None:
    """Import, then fork on request. When the owner's end closes, however the owner ended, every fork ends too."""
    import fcntl

    control, forks = socket.socket(fileno=descriptor), set[int]()
    control.set_inheritable(False)
    connection = Connection(os.dup(descriptor))
    # While the author's code runs here, only this fatal signal can tell of the owner's end.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    try:
        try:
            imports = _Imports(json.loads(connection.recv_bytes()))
            with suppress(ImportError):
                import_module("pydantic").create_model("Warm", field=(int, 0))
        except (Exception, SystemExit) as error:
            connection.send_bytes(json.dumps(_failure(error)).encode())
            return
        os.close(lifeline)
        _adopt_orphans()
        from_imports = _children()
        gc.freeze()
        connection.send_bytes(b'{"value": null}')
        connection.close()
        while (message := socket.recv_fds(control, ORDER.size, 2))[0]:
            (pid,), descriptors = ORDER.unpack(message[0]), message[1]
            if pid:
                forks.remove(pid)
                with suppress(OSError):
                    code = _end(pid)
                    _end_children(but=forks | from_imports)
                    os.write(descriptors[0], ORDER.pack(code))
            elif pid := os.fork():
                forks.add(pid)
            else:
                control.close()
                _serve_attempt(imports, *descriptors)
            for used in descriptors:
                os.close(used)
    finally:
        for pid in forks:
            _end(pid)
        _end_children(but=set())
        os.killpg(0, signal.SIGKILL)
