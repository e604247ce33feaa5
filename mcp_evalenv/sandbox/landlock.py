"""Confines a process with Landlock, which needs only the Linux kernel.

Landlock allows and cannot deny. So a folder with something hidden in it gets no rule, and its other entries do.
"""

import ctypes
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mcp_evalenv.errors import AgentError
from mcp_evalenv.sandbox.base import Workspace
from mcp_evalenv.sandbox.paths import PathMode, PathRules, entries
from mcp_evalenv.sandbox.processes import Confinement

_CREATE_RULESET, _ADD_RULE = 444, 445
_ASK_VERSION = _PATH_BENEATH = 1
# The first that can keep signals inside.
_LEAST_VERSION = 6
_SIGNALS_AND_ABSTRACT_SOCKETS = 0b11

_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST, _TRUNCATE, _IOCTL = (1 << bit for bit in (0, 1, 2, 3, 14, 15))
_EVERYTHING = (1 << 16) - 1
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL
_RIGHTS = {PathMode.READ: _EXECUTE | _READ_FILE | _LIST, PathMode.WRITE: _EVERYTHING}
# The others include the disks, and the user's terminals.
_DEVICES = ("null", "zero", "full", "random", "urandom")

_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def confine(rules: PathRules, workspace: Workspace) -> Iterator[Confinement]:
    if (version := _libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)) < _LEAST_VERSION:
        cause = "this kernel has it turned off" if version < 0 else "it holds signals in only from Linux 6.12"
        raise AgentError(cause, retry=False)
    handled = struct.pack("=QQQ", _EVERYTHING, 0, _SIGNALS_AND_ABSTRACT_SOCKETS)
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for path, rights in _allowances(rules):
            _allow(ruleset, path, rights)
        yield Confinement(landlock_ruleset=ruleset)
    finally:
        os.close(ruleset)


def _allowances(rules: PathRules) -> Iterator[tuple[Path, int]]:
    modes = {Path("/dev"): PathMode.CLOSED, **{Path("/dev", name): PathMode.WRITE for name in _DEVICES}, **rules.modes}
    split = {folder for path, mode in modes.items() if mode < PathMode.READ for folder in path.parents}
    above_closed = {folder for path, mode in modes.items() if mode == PathMode.CLOSED for folder in path.parents}

    def within(path: Path, mode: PathMode) -> Iterator[tuple[Path, int]]:
        if path not in split:
            yield path, _RIGHTS[mode]
            return
        if path not in above_closed:
            yield path, _LIST
        # A folder on the way may allow no listing, as /home sometimes does.
        for entry in {*entries(path), *(folder for folder in split if folder.parent == path != folder)}:
            if entry not in modes:
                yield from within(entry, mode)

    for path, mode in modes.items():
        if mode >= PathMode.READ:
            yield from within(path, mode)
    # An import lists the folder of its script. That shows the names of what is hidden there, and no more.
    yield from ((path, _LIST) for path in rules.granted if path.name and rules.mode_of(path) != PathMode.HIDDEN)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    with suppress(FileNotFoundError, PermissionError):
        # A link gets no rule, as what it leads to has its own.
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            kind = os.fstat(descriptor).st_mode
            if (rights := rights if stat.S_ISDIR(kind) else rights & _ON_FILES) and not stat.S_ISLNK(kind):
                _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        finally:
            os.close(descriptor)


def _call(number: int, *arguments: int | bytes) -> int:
    if (result := int(_libc.syscall(number, *arguments))) < 0:
        raise AgentError(f"Landlock refused the rules: {os.strerror(ctypes.get_errno())}")
    return result
