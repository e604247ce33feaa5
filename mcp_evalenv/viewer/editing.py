"""What every page that writes goes through: which of an environment's files it may touch, their text, and the trash.

`ViewerAuth` has asked each POST for the token and the origin already.
"""

import codecs
import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
import time
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from evalenv_common.text import show
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.runner.named_agents import PROJECT_FILE
from mcp_evalenv.spec.folder import bundled_environments
from mcp_evalenv.spec.text_files import marked_encoding
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.references import new_id
from mcp_evalenv.viewer.environments import Outline, Source, find_source
from mcp_evalenv.viewer.views import API, Data, Visit, json_response, link, segment

UPLOAD_BYTES = 256 * MEGABYTE
# The project file may hold a key, and has a page of its own.
_LEFT_OUT = ("__pycache__", "node_modules", "site-packages", PROJECT_FILE)
_WRITING = threading.RLock()

EDITOR_BYTES = MEGABYTE // 2
MOST_FILES = 2000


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


def require_name(name: str, of: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,59}", name):
        raise EvalEnvError(f"{show(name)} is no name for {of}\n  Use up to 60 letters, digits, - and _.")


def file_link(environment: str, name: str) -> str:
    return link(f"/environments/{segment(environment)}/file", path=name)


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


def files_of(home: Home, environment: Source | Compiled, outline: Outline) -> dict[str, Path]:
    """Those that the spec uses, and the rest of its folder if that can be edited."""
    if not (isinstance(environment, Source) and is_editable(environment)):
        return dict(outline.files)
    return {**outline.files, **dict(islice(_walk(WritableFolder(home, environment.spec.parent)), MOST_FILES))}


def _walk(folder: WritableFolder) -> Iterator[tuple[str, Path]]:
    for top, folders, names in os.walk(folder.top):
        folders[:] = sorted(name for name in folders if folder.holds(Path(top, name)))
        for path in (Path(top, name) for name in sorted(names)):
            with suppress(OSError):
                if not path.name.startswith(".") and folder.holds(path) and path.is_file():
                    yield path.relative_to(folder.top).as_posix(), path


def tree_of(sizes: Mapping[str, int], above: str = "") -> list[Data]:
    """Folders first, each with its `entries`."""
    folders: dict[str, dict[str, int]] = defaultdict(dict)
    files: list[Data] = []
    for name, size in sorted(sizes.items()):
        first, _, rest = name.partition("/")
        if rest:
            folders[first][rest] = size
        else:
            files.append({"name": name, "path": above + name, "size": size})
    inner = [
        {"name": name, "path": above + name, "count": len(held), "entries": tree_of(held, f"{above}{name}/")}
        for name, held in folders.items()
    ]
    return [*inner, *files]


def version_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def text_of(content: bytes, *, whole: bool) -> str | None:
    """With plain newlines. None for what is not text."""
    try:
        text = codecs.getincrementaldecoder(marked_encoding(content) or "utf-8")().decode(content, whole)
    except UnicodeError:
        return None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")


def encoded_like(old: bytes, text: str) -> bytes:
    """In the old content's encoding. A line keeps its end, as a CSV file's rows may end unlike the lines in a cell."""
    encoding = marked_encoding(old) or "utf-8"
    old_lines = old.decode(encoding, "replace").encode().splitlines(keepends=True)
    known: dict[bytes, deque[bytes]] = defaultdict(deque)
    for line in old_lines:
        if line.endswith((b"\r", b"\n")):
            known[line.rstrip(b"\r\n")].append(line)
    usual = b"\r\n" if old_lines and old_lines[0].endswith(b"\r\n") else b"\n"
    *lines, last = text.replace("\r\n", "\n").encode().split(b"\n")
    ended = (known[line].popleft() if known[line] else line + usual for line in lines)
    return b"".join([*ended, last]).decode().encode(encoding)


class Trash:
    """What was deleted or replaced in one environment. It is kept in the home, which sandboxes hide."""

    def __init__(self, home: Home, source: Source) -> None:
        self._home = home
        self._top = home.path / "trash" / source.id

    def entries(self) -> list[Data]:
        """Newest first."""
        found = []
        for note in self._top.glob("*/note.json"):
            with suppress(OSError, ValueError):
                if os.path.lexists(note.with_name("content")):
                    found.append(json.loads(note.read_bytes()) | {"id": note.parent.name})
        return sorted(found, key=lambda entry: -entry["at"])

    def keep(self, name: str, path: Path, *, replaced: bool) -> None:
        """What is to be replaced is copied, so that it is still in its place if the write fails."""
        self._home.prepare()
        (entry := self._top / new_id()).mkdir(parents=True)
        (entry / "note.json").write_text(json.dumps({"path": name, "at": time.time(), "replaced": replaced}))
        (shutil.copy2 if replaced else shutil.move)(path, entry / "content")

    def restore(self, reference: str, folder: WritableFolder) -> None:
        """Whatever has taken its name comes here in turn."""
        entry = next((entry for entry in self.entries() if entry["id"] == reference), None)
        if entry is None:
            raise NotFound(f"there is no deleted file {show(reference)}\n  It may have been put back already.")
        path, kept = folder.movable(entry["path"]), self._top / reference / "content"
        if path.is_file() and kept.is_file() and not kept.is_symlink():
            path = path.resolve()
            self.keep(entry["path"], path, replaced=True)
        elif os.path.lexists(path):
            self.keep(entry["path"], path, replaced=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(kept, path)
        shutil.rmtree(kept.parent)
