"""Confines a process with macOS's Seatbelt, through `sandbox-exec`."""

from collections.abc import Iterator
from contextlib import contextmanager

from mcp_evalenv.sandbox.base import Workspace
from mcp_evalenv.sandbox.paths import PathMode, PathRules
from mcp_evalenv.sandbox.processes import Confinement

# Of two rules that match, the later one decides. Names and sizes stay visible, as resolving a path needs them.
_RULE = {
    PathMode.HIDDEN: "(deny file-read-data file-write* file-link network-outbound {0})",
    PathMode.CLOSED: "(deny file-read-data file-write* file-link network-outbound {0})",
    PathMode.READ: "(allow file-read-data {0}) (deny file-write* {0})",
    PathMode.WRITE: "(allow file-read-data file-write* file-link network-outbound {0})",
}
_FIRST = "(version 1) (allow default)"
_LAST = """\
(allow file-write* (literal "/dev/null") (literal "/dev/zero") (literal "/dev/dtracehelper") (subpath "/dev/fd"))
(deny signal process-info* mach-priv-task-port appleevent-send lsopen job-creation)
(allow signal process-info* (target same-sandbox))"""


@contextmanager
def confine(rules: PathRules, workspace: Workspace) -> Iterator[Confinement]:
    parameters: dict[str, str] = {}

    def named(path: object) -> str:
        """Paths are parameters, so that none can be read as a rule."""
        parameters[name := f"P{len(parameters)}"] = str(path)
        return f'(param "{name}")'

    lines = [_RULE[mode].format(f"(subpath {named(path)})") for path, mode in sorted(rules.modes.items())]
    listed = sorted(path for path in rules.granted if rules.mode_of(path) == PathMode.CLOSED)
    lines += [f"(allow file-read-data (literal {named(path)}))" for path in listed]
    # A rule goes by its path, so a folder above a hidden one must keep its name.
    above = {folder for path in rules.modes for folder in path.parents if rules.mode_of(folder) == PathMode.WRITE}
    lines += [f"(deny file-write-unlink (literal {named(folder)}))" for folder in sorted(above)]
    profile = "\n".join([_FIRST, *lines, _LAST])
    defined = [f"-D{name}={path}" for name, path in parameters.items()]
    yield Confinement(around_command=["/usr/bin/sandbox-exec", "-p", profile, *defined, "--"])
