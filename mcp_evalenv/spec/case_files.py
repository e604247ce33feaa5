"""Finds the files that a case hands to its agent, and keeps out those that hold answers."""

import os
from pathlib import Path

from evalenv_common.text import show
from mcp_evalenv.limits import CASE_FILE_BYTES, CASE_FILES, MEGABYTE
from mcp_evalenv.spec.folder import SPEC_NAME, Folder
from mcp_evalenv.spec.nodes import Site

PACKAGE_NAMES = (
    "task.md",
    "policy.md",
    "tools.json",
    "attempt.json",
    "mcp.json",
    "SKILL.md",
    "call_tool.sh",
    "outputs",
)
"""What lies beside a case's files in a worker package."""

# What stands in a folder of `compile --out`, and in a home.
_MARKS_OF_ANSWERS = (".mcp-evalenv.json", "compiled/by-source")


class CaseFiles:
    """Make it once `folder` has handed out all of the environment's own files."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        # By identity, so that a link or another spelling does not get past.
        self._sources = {_identity(folder.path / name): name for name in folder.used if folder.holds(name)}

    def resolve(self, patterns: list[str], site: Site) -> list[str]:
        """Their relative paths."""
        names: set[str] = set()
        for index, pattern in enumerate(patterns):
            at = site / index if isinstance(site.value, list) else site
            found = self._found(pattern, at)
            if len(names := names | set(found)) > CASE_FILES:
                at.error(f"the case has more than the limit of {CASE_FILES} files", "Name fewer, or one archive.")
                return []
            if not all(self._may_be_given(name, at) for name in found):
                return []
        if sum((self._folder.path / name).stat().st_size for name in names) > CASE_FILE_BYTES:
            cause = f"the case's files are larger than the limit of {CASE_FILE_BYTES // MEGABYTE} MB"
            site.error(cause, "Leave some out, or serve their content through a tool.")
            return []
        for name in names:
            self._folder.use(name, pinned=False)
        return sorted(names)

    def _found(self, pattern: str, site: Site) -> list[str]:
        folder = self._folder
        if "\0" not in pattern and not folder.holds(pattern):
            if names := folder.files_under(pattern):
                return names
            if set(pattern) & set("*?["):
                return folder.matches(pattern, site, example="inbox/*.pdf")
        return [Path(os.path.normpath(pattern)).as_posix()]

    def _may_be_given(self, name: str, site: Site) -> bool:
        if not self._folder.check(name, site):
            return False
        real = (self._folder.path / name).resolve()
        top = name.partition("/")[0]
        if (source := self._sources.get(_identity(real))) or real.name == SPEC_NAME:
            what = f"is {source}, " if source not in (None, name) else "is "
            cause = f"{name} {what}one of the environment's own files, which may hold answers"
            site.error(cause, "Name only what the agent may read. To share data, give it a copy.")
        elif self._is_generated(real):
            cause = f"{name} was written by mcp-evalenv, and may hold answers"
            site.error(cause, "Name only what the agent may read.")
        elif top.casefold() in map(str.casefold, PACKAGE_NAMES):
            site.error(f"the worker package has a {top} of its own", "Rename it, or move it into a subfolder.")
        elif "\\" in name or not name.isprintable():
            site.error(f"the name {show(name)} would not survive on another system", "Rename the file.")
        else:
            return True
        return False

    def _is_generated(self, real: Path) -> bool:
        top = self._folder.path.resolve()
        inside = [parent for parent in real.parents if top in parent.parents]
        return any(os.path.lexists(parent / mark) for parent in inside for mark in _MARKS_OF_ANSWERS)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
