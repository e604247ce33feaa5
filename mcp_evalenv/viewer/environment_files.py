"""An environment's files: their tree, their text, and those that were deleted."""

import codecs
import hashlib
import json
import os
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from evalenv_common.text import show
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import NotFound
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.spec.text_files import marked_encoding
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.references import new_id
from mcp_evalenv.viewer.editing import WritableFolder, is_editable
from mcp_evalenv.viewer.environment_data import Outline
from mcp_evalenv.viewer.environment_list import Source
from mcp_evalenv.viewer.views import Data

EDITOR_BYTES = MEGABYTE // 2
MOST_FILES = 2000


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

    def entries(self) -> list[dict[str, Any]]:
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
