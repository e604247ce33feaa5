"""Confines a process with bubblewrap, in namespaces of its own for mounts, processes and users."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mcp_evalenv.errors import AgentError
from mcp_evalenv.sandbox.base import Workspace
from mcp_evalenv.sandbox.paths import SYSTEM_TMP, PathMode, PathRules, entries
from mcp_evalenv.sandbox.processes import Confinement

# As the first process of its namespace, the supervisor takes no signal from the agent, and nothing outlives it.
_ISOLATION = "--unshare-user --unshare-pid --unshare-ipc --as-pid-1 --die-with-parent --cap-drop ALL"
_SYSTEM = "--ro-bind / / --dev /dev --proc /proc"
_FEW_MOUNTS = 8


@contextmanager
def confine(rules: PathRules, workspace: Workspace) -> Iterator[Confinement]:
    if not (program := shutil.which("bwrap")):
        raise AgentError("there is no bwrap on the PATH", retry=False)
    mounts = _Mounts(_with_fewer_mounts(rules), workspace).arguments()
    yield Confinement(around_supervisor=[program, *_ISOLATION.split(), *mounts, "--chdir", str(workspace.folder), "--"])


def _with_fewer_mounts(rules: PathRules) -> PathRules:
    """Each mount costs time, so a folder of mostly hidden files is closed, and its other entries are opened."""
    for folder, hidden in Counter(path.parent for path, mode in rules.modes.items() if mode < PathMode.READ).items():
        if hidden > _FEW_MOUNTS and rules.mode_of(folder) == PathMode.READ:
            others = {entry for entry in entries(folder) if entry not in rules.modes}
            if len(others) < hidden:
                links = set(filter(Path.is_symlink, others))
                rules = rules.changed({folder: PathMode.CLOSED} | dict.fromkeys(others - links, PathMode.READ), links)
    return rules


class _Mounts:
    def __init__(self, rules: PathRules, workspace: Workspace) -> None:
        self._rules, self._tmp = rules, workspace.tmp
        self._has_own_tmp = rules.modes.get(SYSTEM_TMP) == PathMode.CLOSED
        # What lies in a closed folder is out of sight already.
        self._paths = [
            path for path, mode in rules.modes.items() if max(mode, rules.mode_of(path.parent)) >= PathMode.READ
        ]

    def arguments(self) -> list[str]:
        rules, words, read_only = self._rules, _SYSTEM.split(), []
        on_the_way = {folder for path in (*self._paths, *rules.links) for folder in path.parent.parents}
        for path in sorted({*self._paths, *self._pinned()} - {Path("/")}):
            mode, name = rules.mode_of(path), str(path)
            if path == SYSTEM_TMP and self._has_own_tmp:
                words += ["--bind", str(self._tmp), name]
            elif mode >= PathMode.READ:
                bind = "--dev-bind" if name.startswith("/dev/") else "--bind" if mode == PathMode.WRITE else "--ro-bind"
                words += [f"{bind}-try", name, name]
            elif path.is_dir():
                # Hidden things must fail to open, as an empty one would be taken for the real one.
                words += ["--perms", "0555" if mode == PathMode.CLOSED else "0000", "--tmpfs", name]
                # This is slow, and only the folders that bwrap makes inside would be writable without it.
                read_only += ["--remount-ro", name] if path in on_the_way else []
            elif path.exists():
                # This mount allows no devices, so opening it is refused.
                words += ["--ro-bind", "/dev/null", name]
        for link in rules.links:
            if link.parent != SYSTEM_TMP or not (self._tmp / link.name).is_symlink():
                words += ["--symlink", str(link.readlink()), str(link)]
        return words + read_only

    def _pinned(self) -> Iterator[Path]:
        """Folders that become mount points, so that a process cannot rename them and have its next turn unmasked."""
        for path in (*self._paths, *self._rules.links):
            for folder in path.parents:
                if self._rules.mode_of(folder) == PathMode.WRITE or (folder.parent == SYSTEM_TMP and self._has_own_tmp):
                    yield folder
