"""Runs an agent's process so that it gets only what it is given, and leaves nothing behind."""

import asyncio
import json
import os
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, cast

from evalenv_common.tasks import until_one_ends
from mcp_evalenv.errors import AgentError, AgentStopped, EvalEnvError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.sandbox.base import Finished, OnText, from_a_whole_word

MOST_HELD_BYTES = 16 * MEGABYTE
"""Of stdout, or of one line of it when lines are handed on as they come."""
MOST_STREAMED_BYTES = 256 * MEGABYTE
SUPERVISOR = Path(__file__).with_name("supervisor.py")

_KEPT_STDERR_BYTES = 16_000
_ENDING_SECONDS = 6
_DRAIN_SECONDS = 1
_BASICS = "PATH LANG LANGUAGE LC_ALL LC_CTYPE TZ TMPDIR USER LOGNAME LD_LIBRARY_PATH"
CA_BUNDLES = "SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS"
_PROXIES = "HTTP_PROXY HTTPS_PROXY ALL_PROXY http_proxy https_proxy all_proxy"
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
# The home holds each case's goal and reference.
_NEVER_PASSED = "MCP_EVALENV_HOME"


class Confinement(NamedTuple):
    """What a local sandbox adds to the start of a process."""

    around_supervisor: Sequence[str] = ()
    """A program, with its arguments, that starts the supervisor."""
    around_command: Sequence[str] = ()
    landlock_ruleset: int | None = None
    """A descriptor, by which the supervisor restricts the process."""
    seccomp_filter: bytes = b""
    """Goes with the ruleset."""


_UNCONFINED = Confinement()


def require_posix(agent: str) -> None:
    if os.name != "posix":
        raise EvalEnvError(f"the agent {agent} needs Linux or macOS\n  On Windows, run it under WSL.")


def allowed_environment(names: Iterable[str] = ()) -> dict[str, str]:
    """What any program needs to run and to reach its provider, and the variables that are named."""
    wanted = [*f"{_BASICS} {CA_BUNDLES} {_PROXIES}".split(), *names]
    env = {name: os.environ[name] for name in wanted if name in os.environ and name != _NEVER_PASSED}
    if env.keys() & _PROXIES.split():
        # A proxy cannot reach our server, and should not see its tokens.
        direct = [host for name in ("no_proxy", "NO_PROXY") for host in os.environ.get(name, "").split(",") if host]
        hosts = "*" if "*" in direct else ",".join(dict.fromkeys([*direct, *_LOOPBACK]))
        env |= {"NO_PROXY": hosts, "no_proxy": hosts}
    return env


async def run_process(
    command: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    stdin: str = "",
    on_line: OnText = None,
    log: OnText = None,
    confinement: Confinement = _UNCONFINED,
    handed: Sequence[int] = (),
) -> Finished:
    """However this returns, raises or is cancelled, the process and all that it started have ended.

    `on_line` takes the lines of stdout in place of the result, and what it raises ends the process. The end of stderr
    goes to `log`. A flood raises `AgentStopped`, and a program that cannot start `AgentError`. The process inherits
    the descriptors in `handed`.
    """
    loop, output = asyncio.get_running_loop(), ProcessOutput(on_line)
    ruleset, seccomp = confinement.landlock_ruleset, confinement.seccomp_filter.hex()
    words = [*confinement.around_command, *command]
    order = {"command": words, "env": dict(env), "ruleset": ruleset, "seccomp": seccomp, "handed": handed}
    lifeline, theirs = socket.socketpair()
    with lifeline:
        with theirs:
            supervisor = (sys.executable, "-I", "-S", str(SUPERVISOR), str(theirs.fileno()))
            try:
                transport, _ = await loop.subprocess_exec(
                    lambda: output, *confinement.around_supervisor, *supervisor, cwd=cwd, env=allowed_environment(),
                    pass_fds=[theirs.fileno(), *handed, *([] if ruleset is None else [ruleset])],
                    start_new_session=True,
                )  # fmt: skip
            except OSError as error:
                raise AgentError(f"{command[0]} could not run: {error}") from None
        with closing(transport):
            pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
            pipe.write(stdin.encode(errors="replace"))
            pipe.write_eof()
            await follow(lifeline, order, output, log)
        return finished(command[0], lifeline, output, confinement)


async def follow(lifeline: socket.socket, order: Mapping[str, object], output: "ProcessOutput", log: OnText) -> None:
    """Give a supervisor its order, and wait until it has ended, also if this is cancelled."""
    try:
        lifeline.setblocking(False)
        # A sandbox that fails to start reads none of it.
        with suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(lifeline, json.dumps(order).encode() + b"\n")
        await until_one_ends(output.exited, output.failure)
    finally:
        with suppress(OSError):
            lifeline.shutdown(socket.SHUT_WR)
        try:
            await _despite_cancellation(output.exited, _ENDING_SECONDS)
            await asyncio.wait([output.drained], timeout=_DRAIN_SECONDS)
        finally:
            if log and output.stderr.strip():
                log(output.stderr)


def finished(
    program: str, lifeline: socket.socket, output: "ProcessOutput", confinement: Confinement = _UNCONFINED
) -> Finished:
    """How the supervisor says that its process ended."""
    if output.failure.done():
        raise output.failure.result()
    ending = {"error": "it was ended from outside"}
    if confinement.around_supervisor and output.stderr.strip():
        ending = {"error": f"its sandbox broke: {output.stderr.strip().splitlines()[-1]}"}
    with suppress(OSError, ValueError):
        # A fork that cannot start says so before its supervisor speaks.
        ending = json.JSONDecoder().raw_decode(lifeline.recv(4096).decode())[0]
    wrapper = confinement.around_command
    if wrapper and ending.get("code") and output.stderr.startswith(f"{Path(wrapper[0]).name}:"):
        ending = {"error": output.stderr.strip()}
    if "error" in ending:
        raise AgentError(f"{program} could not run: {ending['error']}")
    return Finished(int(ending["code"]), output.stdout.decode(errors="replace"), output.stderr)


async def _despite_cancellation(done: asyncio.Future[None], seconds: float) -> None:
    """A second Ctrl-C must not cut the supervisor short."""
    loop, cancelled = asyncio.get_running_loop(), None
    deadline = loop.time() + seconds
    while not done.done() and loop.time() < deadline:
        try:
            await asyncio.wait([done], timeout=deadline - loop.time())
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


class ProcessOutput(asyncio.SubprocessProtocol):
    """Takes in what a process prints, and notices a flood."""

    def __init__(self, on_line: OnText) -> None:
        loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = loop.create_future()
        self.drained: asyncio.Future[None] = loop.create_future()
        self.failure: asyncio.Future[Exception] = loop.create_future()
        self.stdout = bytearray()
        self._stderr = b""
        self._on_line = on_line
        self._bytes = {1: 0, 2: 0}
        self._open = {1, 2}

    @property
    def stderr(self) -> str:
        text = self._stderr.decode(errors="replace")
        return from_a_whole_word(text) if self._bytes[2] > _KEPT_STDERR_BYTES else text

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if self.failure.done():
            return
        self._bytes[fd] += len(data)
        if fd == 2:
            self._stderr = (self._stderr + data)[-_KEPT_STDERR_BYTES:]
        else:
            self.stdout += data
            if self._on_line and b"\n" in data:
                *lines, self.stdout = self.stdout.split(b"\n")
                self._hand_on(lines)
        for size, most in ((len(self.stdout), MOST_HELD_BYTES), (self._bytes[fd], MOST_STREAMED_BYTES)):
            if size > most and not self.failure.done():
                stream = "stdout" if fd == 1 else "stderr"
                self.failure.set_result(AgentStopped(f"it flooded {stream} with more than {most // MEGABYTE} MB"))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1 and self._on_line and self.stdout:
            self._hand_on([self.stdout])
            self.stdout = bytearray()
        self._open.discard(fd)
        if not self._open and not self.drained.done():
            self.drained.set_result(None)

    def process_exited(self) -> None:
        self.exited.set_result(None)

    def _hand_on(self, lines: Iterable[bytearray]) -> None:
        try:
            for line in lines:
                if self._on_line and not self.failure.done():
                    self._on_line(line.decode(errors="replace"))
        except Exception as error:
            self.failure.set_result(error)
