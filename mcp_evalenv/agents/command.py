"""Any program as an agent: the user's message on stdin, the server in its environment, and the reply on stdout."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from evalenv_common.model import Model
from evalenv_common.text import plural
from mcp_evalenv.agents.base import AgentCrashed, AgentError, AgentStopped, Briefing, Turn
from mcp_evalenv.agents.command_words import command_line_of
from mcp_evalenv.agents.sandboxing import write_afresh
from mcp_evalenv.agents.settings import AgentSettings, read_options
from mcp_evalenv.sandbox.base import Access, Finished
from mcp_evalenv.sandbox.paths import is_private
from mcp_evalenv.sandbox.processes import MOST_HELD_BYTES, allowed_environment, require_posix
from mcp_evalenv.sandbox.toolchains import INTERPRETER_VARIABLES, program_paths, project_paths

_MOST_REPORT_LINES = 50_000
_REPORT_SECONDS = 0.25
# EX_TEMPFAIL of sysexits.h: the command says that its provider or infrastructure failed.
_NOT_ITS_FAULT = 75
# Linux starts no program with a longer variable.
_LONGEST_POLICY_BYTES = 131_000

_Count = Annotated[int, pydantic.Field(ge=0, le=10**12)]
_Name = Annotated[str, pydantic.Field(max_length=200)]
_Tokens = Literal["input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"]


class _Report(Model):
    """One line of the file in which a command may tell how it worked."""

    model: _Name = "unknown"
    usage: dict[_Tokens, _Count] | None = None
    cost_usd: float | None = pydantic.Field(default=None, ge=0, le=1e6)
    thinking: str | None = None
    text: str | None = None
    version: _Name | None = None
    tools: list[_Name] | None = None
    lost_call: bool = False


class Command:
    """An agent that runs the user's own program once for each turn."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def check(self) -> str:
        require_posix("command")
        read_options(Model, self._settings)
        self._line = command_line_of(self._settings)
        return f"command {self._line.digest()}" if self._line.files else "command"

    def access(self) -> Access:
        """To name one of the user's hidden files as an argument does not open it."""
        program, *words = self._line.words
        named = (Path(path) for word in words if (path := word.rpartition("=")[2])[:1] == "/" and os.path.exists(path))  # noqa: PTH110
        read = [*program_paths(Path(program)), *filterfalse(is_private, named)]
        for script in self._line.scripts:
            read += [script, *project_paths(script)]
        return Access(read=tuple(read))

    @asynccontextmanager
    async def session(self, briefing: Briefing) -> AsyncIterator[Turn]:
        conversation: list[dict[str, str]] = []
        sandbox = briefing.sandbox
        so_far = sandbox.workspace.tmp / "conversation.json"
        env = self._environment(briefing) | {"EVALENV_CONVERSATION_FILE": str(so_far)}

        async def turn(message: str) -> str:
            write_afresh(so_far, json.dumps(conversation))
            env["EVALENV_TURN"] = str(len(conversation) // 2 + 1)
            done = await sandbox.run(self._line.words, env=env, stdin=message)
            reports.check()
            if done.code:
                raise failure_of(done, "the command")
            reply = done.stdout.strip()
            conversation.extend([{"role": "user", "text": message}, {"role": "agent", "text": reply}])
            return reply

        async with self._reporting(briefing, env) as reports:
            yield turn

    @asynccontextmanager
    async def _reporting(self, briefing: Briefing, env: dict[str, str]) -> AsyncIterator["_ReportReader"]:
        reports = _ReportReader(Path(env["EVALENV_REPORT_FILE"]), briefing)
        briefing.before_call.append(reports.catch_up)
        following = asyncio.create_task(reports.follow())
        try:
            yield reports
        finally:
            if not following.cancel():
                following.result()
            reports.finish()
        if reports.ending:
            raise reports.ending

    def _environment(self, briefing: Briefing) -> dict[str, str]:
        if len(briefing.policy.encode(errors="replace")) > _LONGEST_POLICY_BYTES:
            raise AgentError(f"EVALENV_POLICY cannot hold more than {_LONGEST_POLICY_BYTES:,} bytes", retry=False)
        return {
            **briefing.telemetry,
            **self._own_variables(),
            "EVALENV_URL": briefing.url,
            "EVALENV_MCP_URL": briefing.mcp_url,
            "EVALENV_ATTEMPT": briefing.attempt,
            "EVALENV_TOKEN": briefing.token,
            "EVALENV_POLICY": briefing.policy,
            "EVALENV_REPORT_FILE": str(briefing.sandbox.workspace.tmp / "report.jsonl"),
        }

    def _own_variables(self) -> dict[str, str]:
        """Those that are the same in every attempt."""
        settings = self._settings
        env = allowed_environment([*INTERPRETER_VARIABLES, *settings.env])
        places = [self._line.module_root, *env.get("PYTHONPATH", "").split(os.pathsep)]
        if any(places):
            env["PYTHONPATH"] = os.pathsep.join(str(Path(place).absolute()) for place in places if place)
        if settings.reasoning_effort:
            env["EVALENV_REASONING_EFFORT"] = settings.reasoning_effort
        return env | {"PYTHONIOENCODING": "utf-8", "EVALENV_FLAGS": json.dumps(settings.flags, default=str)}


def failure_of(done: Finished, program: str) -> AgentError | AgentCrashed:
    if done.code == _NOT_ITS_FAULT:
        return AgentError(done.complaint(program))
    # Also if it blames the sandbox: it writes its own stderr, and could so keep a failure out of the rate.
    return AgentCrashed(done._replace(stderr=_error_line(done.stderr)).complaint(program))


def _error_line(stderr: str) -> str:
    """A report has room for one line of a traceback. The trace keeps the rest."""
    lines = stderr.strip().splitlines()
    return next((line for line in reversed(lines) if re.match(r"[\w.]*(Error|Exception)\b", line)), "".join(lines[-1:]))


class _ReportReader:
    """Reads the report file as it grows, so that a run which is killed has a record of what was spent."""

    def __init__(self, path: Path, briefing: Briefing) -> None:
        self._path, self._briefing, self._trace = path, briefing, briefing.trace
        self.ending: AgentError | AgentStopped | None = None
        """What a line ends the attempt with. The turn raises it, as a line may be read on the server's behalf."""
        self._taken = b""
        self._faults: list[str] = []

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            self.catch_up()

    def catch_up(self) -> None:
        with suppress(OSError):
            content = self._content()
            self._take(content[: content.rfind(b"\n") + 1])

    def check(self) -> None:
        self.catch_up()
        if self.ending:
            raise self.ending

    def finish(self) -> None:
        try:
            self._take(self._content())
        except OSError as error:
            self._trace.event("log", f"cannot read the report: {error.strerror}")
        if faults := self._faults:
            self._trace.event(
                "log", f"skipped {plural(len(faults), 'line')} of the report, the first being {faults[0]}"
            )

    def _content(self) -> bytes:
        if self._path.is_symlink() or not self._path.is_file():
            return b""
        with self._path.open("rb") as file:
            return file.read(MOST_HELD_BYTES)

    def _take(self, content: bytes) -> None:
        if not content.startswith(self._taken):
            # It wrote the file anew, as with a running total.
            self._taken, self._faults, self._trace.cost_usd, self._trace.usage_by_model = b"", [], None, {}
        known = self._taken
        self._taken, first = content, known.count(b"\n") + 1
        lines = content[len(known) :].decode("utf-8-sig", "replace").split("\n", max(_MOST_REPORT_LINES - first, 0))
        for number, line in enumerate(lines, first):
            try:
                if line.strip():
                    _note(_Report.model_validate_json(line), self._briefing)
            except (AgentError, AgentStopped) as ending:
                self.ending = self.ending or ending
            except pydantic.ValidationError as error:
                fault = error.errors()[0]
                self._faults.append(": ".join([f"line {number}", *map(str, fault["loc"]), fault["msg"]]))


def _note(report: _Report, briefing: Briefing) -> None:
    trace = briefing.trace
    if report.usage:
        trace.add_usage(report.model, **{str(name): count for name, count in report.usage.items()})
    if report.cost_usd is not None:
        trace.cost_usd = (trace.cost_usd or 0) + report.cost_usd
    if report.thinking:
        trace.event("thinking", report.thinking)
    if report.text:
        trace.event("text", report.text)
        briefing.aside(report.text)
    trace.version = report.version or trace.version
    trace.tools_offered = trace.tools_offered if report.tools is None else report.tools
    if report.lost_call:
        raise AgentError("a call of the command's was lost on its way to the server")
