"""What a local sandbox does with each path of this machine. Every mechanism enforces the same `PathRules`."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from enum import IntEnum
from pathlib import Path

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.sandbox.base import Access

TEMPORARY_PREFIX = "mcp-evalenv-"
SYSTEM_TMP = Path("/tmp")

# Other attempts, compiled environments and Ray's objects lie in these.
_SHARED_TEMPORARY = (SYSTEM_TMP, "/var/tmp")
_NEVER_SHARED = re.compile(f"{TEMPORARY_PREFIX}|ray$")
# Secrets, and sockets through which a process could have another started outside.
_SERVICES = ("user", "secrets", "dbus", "systemd/private", "docker.sock", "docker", "podman", "containerd")
_ENGINE_SOCKETS = ("docker.sock", "podman/podman.sock", "containerd/containerd.sock")
_MOST_LINKS = 40

_REFUSAL = re.compile(
    r"permission denied|not permitted|read-only|no such file|not found|nonexistent|can(no|')t (find|open|create)"
    r"|unable to|EACCES|ENOENT|EROFS",
    re.IGNORECASE,
)
_PATH_IN_TEXT = re.compile(r"""(?<=['"`‘])/[^'"`’\n]+|(?<![\w.:/'"`‘])/[^\s'"`:,;)]+""")
_SHELLS_PLACE = re.compile(r"^/.*?: (line )?\d+: ")
_LAST_LINES = 30


class PathMode(IntEnum):
    """What a process may do with a path and all that is under it."""

    HIDDEN = 0
    """The answers, which nothing opens."""
    CLOSED = 1
    """Like hidden, until `read` or `write` opens it."""
    READ = 2
    WRITE = 3


class PathRules:
    """A mode for each of some real paths. Any other path has the mode of the nearest one above it."""

    def __init__(self, access: Access) -> None:
        self.granted = {real(path) for path in access.read}
        hidden = {real(path) for path in access.hidden if os.path.exists(path)}  # noqa: PTH110
        self.closed = {real(path) for path in access.closed}
        modes = {Path("/"): PathMode.READ} | _closed_by_default() | dict.fromkeys(self.closed, PathMode.CLOSED)
        zones = {*_temporary_folders(), *user_homes()}
        for path in self.granted:
            opened = _shared_entries(path) if path in zones else [path]
            modes |= {entry: PathMode.READ for entry in opened if not entry.is_symlink()}
        written = {real(path) for path in access.write}
        for path in written & zones:
            raise EvalEnvError(f"`write` cannot open the whole of {path}\n  Name a file or a folder inside it.")
        written |= {path for path in modes if modes[path] == PathMode.READ and not written.isdisjoint(path.parents)}
        modes |= dict.fromkeys(written, PathMode.WRITE) | dict.fromkeys(hidden, PathMode.HIDDEN)
        modes = {path: mode for path, mode in modes.items() if hidden.isdisjoint(path.parents)}
        self.modes: dict[Path, PathMode] = {}
        """Without rules that change nothing."""
        for path in sorted(modes):
            if not self.modes or (modes[path] != self.mode_of(path) and os.path.exists(path)):  # noqa: PTH110
                self.modes[path] = modes[path]
        listed = {*user_homes(), *(zones & self.granted)}
        ways = [*access.read, *access.write, *(entry for zone in listed for entry in _shared_entries(zone))]
        links = {link for path in ways for link in _links_on_the_way(path)}
        self.links = sorted(link for link in links if self.mode_of(link) == PathMode.CLOSED)
        """Symbolic links in closed folders, through which open paths are reached."""

    def changed(self, modes: Mapping[Path, PathMode], links: Iterable[Path] = ()) -> "PathRules":
        rules = copy(self)
        rules.modes, rules.links = {**self.modes, **modes}, [*self.links, *links]
        return rules

    def mode_of(self, path: Path) -> PathMode:
        return self.modes[path] if path in self.modes else self.mode_of(path.parent)

    def explain(self, stderr: str, home: Path) -> str | None:
        """Why the last path that a failed process complains of was kept from it, and the mend."""
        # What came before Python's last traceback did not end it.
        lines = stderr.rpartition("Traceback (most recent call last)")[2].splitlines()[-_LAST_LINES:]
        if re.search("socket type not supported|ESOCKTNOSUPPORT", "".join(lines), re.IGNORECASE):
            for engine in engine_sockets():
                mend = "Use bubblewrap, or list it under the agent's `write`."
                return f"The sandbox refuses all Unix sockets, as it cannot hide {engine} alone. {mend}"
        for line in filter(_REFUSAL.search, reversed(lines)):
            for name in _PATH_IN_TEXT.findall(_SHELLS_PLACE.sub("", line))[-1:]:
                with suppress(OSError, ValueError):
                    if reason := self._reason(Path(name), line, home):
                        return reason
        return None

    def _reason(self, path: Path, line: str, home: Path) -> str | None:
        if path.is_relative_to(home) and not path.exists():
            users = Path.home() / path.relative_to(home)
            mend = "List it under the agent's `read`, or under `write` if the agent changes it."
            return f"The sandbox gives the agent a fresh HOME, without {users}. {mend}" if users.exists() else None
        mode, exists = self.mode_of(real(path)), path.exists()
        if mode == PathMode.HIDDEN:
            return f"The sandbox hides {path}, as it may hold the answers. Neither `read` nor `write` opens it."
        if mode == PathMode.CLOSED and exists:
            return f"The sandbox hides {path}. List it under the agent's `read`, or under `write` to change it."
        was_refused = mode == PathMode.CLOSED or re.search("denied|permitted|read-only", line, re.IGNORECASE)
        # What the user could not do outside either is no doing of ours.
        if mode < PathMode.WRITE and was_refused and os.access(path if exists else path.parent, os.W_OK):
            return f"The sandbox does not let the agent write {path}. List it under the agent's `write`."
        if mode == PathMode.WRITE and was_refused and any(path.parent in rule.parents for rule in self.modes):
            return f"The sandbox cannot let the agent add {path} beside hidden files. List it under `write` itself."
        return None


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def engine_sockets() -> list[Path]:
    """Those of Docker and its like that the user may use. Through one, a process could mount any file."""
    folders = ["/run", os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"]
    places = [f"{folder}/{name}" for folder in folders for name in _ENGINE_SOCKETS]
    places += [os.environ.get(name, "").removeprefix("unix://") for name in ("DOCKER_HOST", "CONTAINER_HOST")]
    places.append(f"{Path.home()}/.docker/desktop/docker.sock")
    return [real(place) for place in places if os.access(place, os.W_OK) and Path(place).is_socket()]


def is_private(path: Path) -> bool:
    """Whether it is one of the hidden files of the user's home, or inside one."""
    homes = user_homes()
    return any(
        part.parent in homes and _has_hidden_name(part) for way in (path, real(path)) for part in (way, *way.parents)
    )


def user_homes() -> set[Path]:
    """`HOME`, and the account's own if that differs."""
    import pwd

    homes = {real(Path.home())}
    with suppress(KeyError):
        homes.add(real(pwd.getpwuid(os.getuid()).pw_dir))
    return homes


def _temporary_folders() -> set[Path]:
    return {real(folder) for folder in (*_SHARED_TEMPORARY, tempfile.gettempdir())}


def _closed_by_default() -> dict[Path, PathMode]:
    modes: dict[Path, PathMode] = {}
    for home in user_homes():
        modes |= {home: PathMode.CLOSED} if home.name else {}
        for entry in entries(home):
            if _has_hidden_name(entry):
                # A hidden file may be a link into a folder of dotfiles.
                if not (target := real(entry)).is_char_device() and not home.is_relative_to(target):
                    modes[target] = PathMode.CLOSED
            elif not entry.is_symlink():
                modes.setdefault(entry, PathMode.READ)
    services = [*(real(f"/run/{name}") for name in _SERVICES), *engine_sockets()]
    return modes | dict.fromkeys([*_temporary_folders(), *services], PathMode.CLOSED)


def _has_hidden_name(entry: Path) -> bool:
    return entry.name.startswith(".") or (sys.platform == "darwin" and entry.name == "Library")


def _shared_entries(zone: Path) -> Iterable[Path]:
    """What `read` opens of a home or a temporary folder."""
    plain = (entry for entry in entries(zone) if not _has_hidden_name(entry))
    if zone not in _temporary_folders():
        return plain
    return (e for e in plain if not _NEVER_SHARED.match(e.name) and not e.is_socket())


def _links_on_the_way(path: Path, depth: int = 0) -> Iterator[Path]:
    for part in (path, *path.parents) if depth < _MOST_LINKS else ():
        if os.path.islink(part):  # noqa: PTH114 - unlike Path's, this answers no where it may not look
            yield (link := real(part.parent) / part.name)
            yield from _links_on_the_way(link.parent / link.readlink(), depth + 1)
            return (yield from _links_on_the_way(part.parent, depth + 1))
    return None
