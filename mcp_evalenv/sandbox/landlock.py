"""Confines a process with Landlock, which needs only the Linux kernel.

Landlock allows and cannot deny. So a folder with something hidden in it gets no rule, and its other entries do.
"""

import ctypes
import errno
import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mcp_evalenv.errors import AgentError
from mcp_evalenv.sandbox.base import Workspace
from mcp_evalenv.sandbox.paths import PathMode, PathRules, engine_sockets, entries
from mcp_evalenv.sandbox.processes import Confinement

_CREATE_RULESET, _ADD_RULE = 444, 445
_ASK_VERSION = _PATH_BENEATH = 1
# The first that can keep signals inside.
_LEAST_VERSION = 6
# The first that has a right to connect to a Unix socket.
_SOCKETS_VERSION = 9
_SIGNALS_AND_ABSTRACT_SOCKETS = 0b11

_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST, _REMOVE_FOLDER, _REMOVE_FILE = (1 << bit for bit in range(6))
_MAKE_FOLDER, _MAKE_FILE, _TRUNCATE, _IOCTL, _CONNECT = (1 << bit for bit in (7, 8, 14, 15, 16))
_EVERYTHING = (1 << 17) - 1
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL | _CONNECT
_RIGHTS = {PathMode.READ: _EXECUTE | _READ_FILE | _LIST | _CONNECT, PathMode.WRITE: _EVERYTHING}
_SHARED_MEMORY = Path("/dev/shm")
# For seccomp: each machine's AUDIT_ARCH, and its number for socket(2).
_SOCKET_CALLS = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
# The others include the disks, and the user's terminals.
_DEVICES = ("null", "zero", "full", "random", "urandom")

_libc = ctypes.CDLL(None, use_errno=True)


def is_available() -> bool:
    return bool(_libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION) >= _LEAST_VERSION)


@contextmanager
def confine(rules: PathRules, workspace: Workspace) -> Iterator[Confinement]:
    if (version := _libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)) < _LEAST_VERSION:
        cause = "this kernel has it turned off" if version < 0 else "it holds signals in only from Linux 6.12"
        raise AgentError(cause, retry=False)
    known = _EVERYTHING if version >= _SOCKETS_VERSION else _EVERYTHING & ~_CONNECT
    is_engine_exposed = not known & _CONNECT and any(rules.mode_of(path) < PathMode.READ for path in engine_sockets())
    handled = struct.pack("=QQQ", known, 0, _SIGNALS_AND_ABSTRACT_SOCKETS)
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for path, rights in _allowances(rules):
            _allow(ruleset, path, rights & known)
        yield Confinement(landlock_ruleset=ruleset, seccomp_filter=_no_unix_sockets() if is_engine_exposed else b"")
    finally:
        os.close(ruleset)


def _no_unix_sockets() -> bytes:
    """A filter cannot see where a socket leads, so it refuses them all. Pairs, which lead nowhere, still work."""
    if (machine := os.uname().machine) not in _SOCKET_CALLS:
        raise AgentError(f"on {machine} it cannot keep an agent from the container engine's socket", retry=False)
    architecture, socket_call = _SOCKET_CALLS[machine]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    refuse, allow, io_uring_setup, first_x32_call = 0x50000, 0x7FFF0000, 425, 1 << 30
    # Each is an operation, the steps to skip if true and if false, and a value.
    steps = [
        (load, 0, 0, 4),
        (if_equal, 0, 7, architecture),
        (load, 0, 0, 0),
        (if_at_least, 5, 0, first_x32_call),
        (if_equal, 4, 0, io_uring_setup),
        (if_equal, 0, 4, socket_call),
        (load, 0, 0, 16),
        (if_equal, 0, 2, socket.AF_UNIX),
        (answer, 0, 0, refuse | errno.ESOCKTNOSUPPORT),
        (answer, 0, 0, refuse | errno.ENOSYS),
        (answer, 0, 0, allow),
    ]
    return b"".join(struct.pack("=HBBI", *step) for step in steps)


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
    if not any(path.is_relative_to(_SHARED_MEMORY) for path in modes):
        # Semaphores are files there. Their names are random, so without a listing a process finds only its own.
        yield _SHARED_MEMORY, _READ_FILE | _WRITE_FILE | _TRUNCATE | _MAKE_FILE | _REMOVE_FILE
    for folder in {path.parent for path in rules.closed if rules.mode_of(path.parent) == PathMode.WRITE}:
        if not any(folder in path.parents for path, mode in modes.items() if mode == PathMode.HIDDEN):
            # A login is refreshed by replacing its file. Only the next process can read the new one.
            yield folder, _WRITE_FILE | _MAKE_FILE | _REMOVE_FILE | _MAKE_FOLDER | _REMOVE_FOLDER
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
