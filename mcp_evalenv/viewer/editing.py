"""What every page that writes goes through: where it may write, how much, and where an environment's code runs.

`ViewerAuth` has asked each POST for the token and the origin already.
"""

import os
import tempfile
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from evalenv_common.child_processes import ChildEnded, ChildProcess
from evalenv_common.deadlines import Deadline, DeadlineExceeded
from evalenv_common.text import show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.runner.named_agents import PROJECT_FILE
from mcp_evalenv.spec.folder import bundled_environments
from mcp_evalenv.store.home import Home
from mcp_evalenv.viewer.environment_list import Source, find_source
from mcp_evalenv.viewer.rendering import API, json_response
from mcp_evalenv.viewer.views import Data, Visit

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")

UPLOAD_BYTES = 256 * MEGABYTE
_COMPILE_SECONDS = 600.0
# The project file may hold a key, and has a page of its own.
_LEFT_OUT = ("__pycache__", "node_modules", "site-packages", PROJECT_FILE)
_WRITING = threading.RLock()


def is_editable(source: Source) -> bool:
    """A run may have come in an archive, and name any path as its spec."""
    return source.origin == "working folder" or (source.origin == "earlier run" and source.is_trusted)


def editable_source(home: Home, reference: str) -> Source:
    source = find_source(home, reference)
    if not is_editable(source):
        if source.origin == "bundled":
            raise HTTPException(403, f"{reference} is bundled, and so read-only\nMake a copy of it, and edit that.")
        raise HTTPException(403, f"{source.place} was never compiled in this home\nStart the viewer in its folder.")
    return source


def is_shown(name: str) -> bool:
    """Whether a file or a folder of this name counts as an environment's own."""
    # Spaces other than ASCII's do not count as printable, and are usual in Chinese names and in screenshots'.
    is_printable = all(letter.isprintable() or unicodedata.category(letter) == "Zs" for letter in name)
    return is_printable and not name.startswith(".") and "\\" not in name and name.lower() not in _LEFT_OUT


class WritableFolder:
    """The part of a folder that the viewer may read and write."""

    def __init__(self, home: Home, folder: Path) -> None:
        self.top = folder.resolve()
        self._closed = [home.path.resolve(), *(spec.parent.resolve() for spec in bundled_environments().values())]

    def holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        if self.top not in real.parents or not all(map(is_shown, real.relative_to(self.top).parts)):
            return False
        return not any(real.is_relative_to(closed) for closed in self._closed)

    def path(self, name: str) -> Path:
        """Where this relative path is, or would be. Only its last part may still be a link."""
        if not all(part.strip() not in ("", "..") and is_shown(part) for part in name.split("/")):
            mend = f"Give a path such as cases/refunds.yaml. Hidden files and {PROJECT_FILE} are left out."
            raise EvalEnvError(f"{show(name)} is no name for a file of the environment\n  {mend}")
        path = Path(os.path.realpath((self.top / name).parent), Path(name).name)
        if not (self.holds(path) and (path.parent == self.top or self.holds(path.parent))):
            raise HTTPException(403, f"{show(name)} leads out of the environment's own files")
        return path

    def movable(self, name: str) -> Path:
        path = self.path(name)
        if any(closed.is_relative_to(path) for closed in self._closed):
            raise HTTPException(403, f"{show(name)} holds the home or a bundled environment")
        return path


@contextmanager
def writing(name: str) -> Iterator[None]:
    """One write at a time, so that none comes between another's look and its write."""
    with _WRITING:
        try:
            yield
        except OSError as error:
            raise EvalEnvError(f"cannot write {show(name)}: {error.strerror or error}") from None


def upload(path: str, act: Callable[[Visit, Path], Data]) -> list[Route]:
    """A POST under /api whose body is a file. `act` gets a temporary copy, once all of it has come."""
    too_large = f"A file has at most {UPLOAD_BYTES // MEGABYTE} MB here.\nCopy it into the folder yourself."

    async def endpoint(request: Request) -> Response:
        if int(request.headers.get("content-length", 0)) > UPLOAD_BYTES:
            raise HTTPException(413, too_large)
        with tempfile.TemporaryDirectory(prefix="mcp-evalenv-") as scratch:
            with (body := Path(scratch, "body")).open("wb") as file:
                async for chunk in request.stream():
                    if file.tell() + len(chunk) > UPLOAD_BYTES:
                        raise HTTPException(413, too_large)
                    file.write(chunk)
            return json_response(await run_in_threadpool(act, Visit(request), body))

    return [Route(API + path, endpoint, methods=["POST"])]


def in_child(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a module's function in a new process, as whatever compiles must be. Its `EvalEnvError` is raised here."""
    child = ChildProcess(__name__)
    try:
        with Deadline(_COMPILE_SECONDS):
            answer = child.ask((function, args, kwargs))
    except DeadlineExceeded:
        raise EvalEnvError(f"compiling had not ended after {_COMPILE_SECONDS:g} s") from None
    except ChildEnded as ending:
        raise EvalEnvError(f"the process that compiles ended with {ending}") from None
    finally:
        child.kill()
    if isinstance(answer, EvalEnvError):
        raise answer
    return cast(T, answer)


def serve(connection: "Connection") -> None:
    """The child's side of `in_child`."""
    function, args, kwargs = connection.recv()
    try:
        connection.send(function(*args, **kwargs))
    except EvalEnvError as error:
        connection.send(error)
