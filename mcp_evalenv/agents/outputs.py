"""Collects what a worker left in its output folder. Nothing there is trusted to be a small, plain file."""

import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from evalenv_common.text import listing
from mcp_evalenv.limits import MEGABYTE, OUTPUT_BYTES, OUTPUT_ENTRIES, OUTPUT_FILE_BYTES, OUTPUT_FILES
from mcp_evalenv.store.outputs import Output

_OPEN_PLAINLY = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_UTF8_RUN = re.compile(r"[^\udc80-\udcff]{8,}")
_TOO_LARGE = (
    f"past the limit of {OUTPUT_FILE_BYTES // MEGABYTE} MB a file or {OUTPUT_BYTES // MEGABYTE} MB in all, "
    "only the name and size were kept"
)


class Collection:
    """The files in an agent's output folder.

    Reads the folder when it is made. A folder that is not there has no outputs.
    """

    def __init__(self, folder: Path) -> None:
        self.outputs: list[Output] = []
        self._left_out: dict[str, list[str]] = {}
        self._room = OUTPUT_BYTES
        files = list(self._files_in(folder))
        for name, _ in files[OUTPUT_FILES:]:
            self._leave_out(name, f"past the limit of {OUTPUT_FILES} files")
        # Small ones first, so that a few large files do not crowd out the rest.
        for name, _ in sorted(files[:OUTPUT_FILES], key=lambda file: file[1]):
            self._read(folder / name, name)

    @property
    def notes(self) -> list[str]:
        """What was left out, and why."""
        return [f"outputs left out ({why}): {listing(names)}" for why, names in self._left_out.items()]

    def redacted(self, redact: Callable[[str], str]) -> list[Output]:
        """With secrets replaced in names, and in any UTF-8 that a file holds. Other bytes stay as they are."""
        kept: dict[str, Output] = {}
        for name, size, content in self.outputs:
            path = redact(name)
            while path in kept:
                path += "~"
            if content is not None:
                text = _UTF8_RUN.sub(lambda run: redact(run[0]), content.decode(errors="surrogateescape"))
                content = text.encode(errors="surrogateescape")
            kept[path] = Output(path, size if content is None else len(content), content)
        return sorted(kept.values())

    def _files_in(self, folder: Path) -> Iterator[tuple[str, int]]:
        """With their sizes, and the shallowest first."""
        waiting, entries_left = deque([Path()] if os.path.lexists(folder) else []), OUTPUT_ENTRIES
        while waiting:
            relative = waiting.popleft()
            name = relative.as_posix()
            try:
                status = (folder / relative).lstat()
                if stat.S_ISDIR(status.st_mode):
                    with os.scandir(folder / relative) as found:
                        names = sorted(entry.name for entry in islice(found, entries_left + 1))
                    if len(names) > entries_left:
                        self._leave_out(f"{name}/…", f"past the limit of {OUTPUT_ENTRIES:,} names to look at")
                    waiting.extend(relative / child for child in names[:entries_left])
                    entries_left = max(entries_left - len(names), 0)
                elif stat.S_ISREG(status.st_mode) and relative.parts:
                    yield name, status.st_size
                elif relative.parts:
                    self._leave_out(name, "a link or a special file")
                else:
                    self._leave_out(folder.name, "not a plain folder")
            except OSError as error:
                self._leave_out(name, error.strerror or "unreadable")

    def _read(self, path: Path, name: str) -> None:
        most = min(OUTPUT_FILE_BYTES, self._room)
        try:
            # A worker that still runs may have swapped the file since it was listed.
            with os.fdopen(os.open(path, _OPEN_PLAINLY), "rb") as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    self._leave_out(name, "a link or a special file")
                    return
                content = file.read(status.st_size) if status.st_size <= most else None
        except OSError as error:
            self._leave_out(name, error.strerror or "unreadable")
            return
        if content is None:
            self._leave_out(name, _TOO_LARGE)
        self._room -= len(content or b"")
        self.outputs.append(Output(_storable(name), status.st_size, content))

    def _leave_out(self, name: str, why: str) -> None:
        self._left_out.setdefault(why, []).append(_storable(name))


def _storable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
