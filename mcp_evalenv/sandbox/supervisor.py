"""The parent of one agent process. It ends the agent's whole tree once the agent exits or the runner lets go.

It is run as a script, without site-packages, and given one end of a socket. The runner sends a line of JSON on it that
says what to start, and gets one back that says how it ended. However the runner dies, the socket closes.

A Python agent that has made its imports loads this file and calls `serve_forks`, which forks both processes instead.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 4, 22, 36, 38
_SECCOMP_MODE_FILTER, _FILTER_STEP_BYTES = 2, 8
_CAPABILITY_VERSION, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
_LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF, _PATH_BENEATH = 445, 446, 1
# Bubblewrap mounts these anew, so the runner's rules miss them. The rights are those that landlock.py gives them.
_OWN_MOUNTS = {"/proc": 0b1100, "/dev/shm": 0b100000100100110}
# For what the agent piped its output through.
_LINGER_SECONDS = 0.2
_GRACE_SECONDS = 1.0
_KILL_SECONDS = 3.0


def _prepare_self() -> None:
    """Adopt orphans, so that a descendant stays one, and keep the agent out of this process's memory and files."""
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            libc = ctypes.CDLL(None)
            libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def _restrict(ruleset: int, seccomp: bytes) -> None:
    """Enter a Landlock ruleset. Root keeps only the right to ignore files' modes, as its others lead around it."""
    import ctypes

    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    failed = libc.capget(header, sets)
    sets[:] = [sets[0] & _CAP_DAC_OVERRIDE, sets[1] & _CAP_DAC_OVERRIDE, 0, 0, 0, 0]
    failed = failed or libc.capset(header, sets) or libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if seccomp:
        steps = ctypes.create_string_buffer(seccomp)
        program = (ctypes.c_size_t * 2)(len(seccomp) // _FILTER_STEP_BYTES, ctypes.addressof(steps))
        failed = failed or libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0)
    if failed or libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0):
        raise OSError


def _parents() -> dict[int, int]:
    if sys.platform != "linux":
        with subprocess.Popen(["/bin/ps", "-Ao", "pid=,ppid="], stdout=subprocess.PIPE) as ps:
            rows = [line.split() for line in ps.communicate()[0].splitlines()]
        return {int(pid): int(parent) for pid, parent in rows if int(pid) != ps.pid}
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 - pathlib would slow every start
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
            parents[int(name)] = int(stat.read().rpartition(b")")[2].split()[1])
    return parents


def _descendants() -> set[int]:
    parents, found, generation = _parents(), set[int](), {os.getpid()}
    while generation := {pid for pid, parent in parents.items() if parent in generation} - found:
        found |= generation
    return found


class _Tree:
    def __init__(self, leader: int, process: object = None) -> None:
        self.leader = leader
        # A `Popen` that is dropped reaps its process, and the exit code would be lost.
        self._process = process
        self.code: int | None = None

    def reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.leader:
                    self.code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def end(self) -> None:
        if self.code is not None:
            self._wait(_LINGER_SECONDS)
        self._send(signal.SIGTERM)
        self._wait(_GRACE_SECONDS)
        deadline = time.monotonic() + _KILL_SECONDS
        self._send(signal.SIGKILL)
        while not self._wait(0.02) and time.monotonic() < deadline:
            self._send(signal.SIGKILL)

    def _send(self, number: int) -> None:
        for pid in {-self.leader, *(_descendants() if self.reap() else ())}:
            with suppress(OSError):
                if pid < 0 or os.getpgid(pid) != self.leader:
                    os.kill(pid, number)

    def _wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.reap():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True


def _spawn(
    command: list[str], env: dict[str, str], ruleset: int | None, seccomp: str, handed: tuple[int, ...] = ()
) -> _Tree:
    restrict = None if ruleset is None else lambda: _restrict(ruleset, bytes.fromhex(seccomp))
    agent = subprocess.Popen(command, env=env, start_new_session=True, preexec_fn=restrict, pass_fds=handed)
    return _Tree(agent.pid, agent)


def _supervise(lifeline: int, start: Callable[..., _Tree], order: dict[str, object]) -> dict[str, object]:
    runner, (woken, wake) = os.getppid(), os.pipe()
    os.set_blocking(wake, False)
    # A forked agent that could write there would end its supervisor, and have its failure taken for ours.
    os.register_at_fork(after_in_child=lambda: os.close(wake))
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # The first process of a namespace gets only the signals that it handles, and those would be the agent's.
        signal.signal(number, signal.SIG_DFL if os.getpid() == 1 else lambda *_: None)
    _prepare_self()
    try:
        tree = start(**order)
    except subprocess.SubprocessError:
        return {"error": "the kernel refused its Landlock rules"}
    except (OSError, ValueError) as error:
        return {"error": getattr(error, "strerror", None) or str(error)}
    try:
        # A runner that has forked may leave the socket open behind it, so its id is watched too.
        while tree.reap() and tree.code is None and os.getppid() == runner:
            ready = select.select([lifeline, woken], [], [], 1)[0]
            if lifeline in ready or (ready and set(os.read(woken, 512)) - {signal.SIGCHLD}):
                break
        exited = tree.code
    finally:
        tree.end()
    return {"error": "it was ended from outside"} if exited is None else {"code": exited}


def _attend(descriptor: int, start: Callable[..., _Tree]) -> None:
    with os.fdopen(descriptor, "rb") as lifeline, suppress(ConnectionError):
        if (order := lifeline.readline()).endswith(b"\n"):
            os.write(descriptor, json.dumps(_supervise(descriptor, start, json.loads(order))).encode())


def serve_forks(control: int, work: Callable[[], None]) -> None:
    """For each message, fork a supervisor, whose child does the work. Only they read the order, which has a token.

    A message hands over the lifeline, stdout, stderr and, for a confined process, its Landlock ruleset.
    """
    import ctypes  # noqa: F401 - once, for all forks
    import gc
    import socket

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A collection in a fork would copy every page.
    gc.freeze()
    with socket.socket(fileno=control) as channel:
        channel.sendall(b"r")
        while handed := socket.recv_fds(channel, 1, 4)[1]:
            if not os.fork():
                try:
                    channel.close()
                    _attend(handed[0], lambda env, cwd: _fork(work, env, cwd, *handed))
                finally:
                    os._exit(0)
            for descriptor in handed:
                os.close(descriptor)


def _fork(
    work: Callable[[], None],
    env: dict[str, str],
    cwd: str,
    lifeline: int,
    stdout: int,
    stderr: int,
    ruleset: int | None = None,
) -> _Tree:
    if pid := os.fork():
        return _Tree(pid)
    code = 1
    try:
        try:
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            _become_agent(env, cwd, ruleset)
        except OSError as error:
            os.write(
                lifeline, json.dumps({"error": error.strerror or "the kernel refused its Landlock rules"}).encode()
            )
            raise
        for descriptor in (lifeline, stdout, stderr):
            os.close(descriptor)
        work()
        code = 0
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr, flush=True)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(code)


def _become_agent(env: dict[str, str], cwd: str, ruleset: int | None) -> None:
    """Do what starting a program would have done. Variables that the imports set are kept."""
    import ctypes
    import struct
    import tempfile

    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)
    os.chdir(cwd)
    os.environ.update(env)
    tempfile.tempdir = None
    if numpy_random := sys.modules.get("numpy.random"):
        # Unlike `random`, it would give every attempt the same numbers.
        numpy_random.seed()
    if ruleset is not None:
        for path, rights in _OWN_MOUNTS.items():
            with suppress(OSError):
                folder = os.open(path, os.O_PATH)
                libc.syscall(_LANDLOCK_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, folder), 0)
                os.close(folder)
        _restrict(ruleset, b"")
        os.close(ruleset)


def main() -> None:
    # `select` takes only low numbers, and a busy runner hands over a high one.
    _attend(os.dup(int(sys.argv[1])), _spawn)


if __name__ == "__main__":
    main()
