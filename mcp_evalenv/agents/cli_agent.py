"""What the agent CLIs have in common: a fresh home, and one process a turn that prints events as JSON lines."""

import asyncio
import json
import os
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import pydantic

from evalenv_common.model import Model, Text
from evalenv_common.text import printable, show, suggestion
from mcp_evalenv.agents.base import AgentError, Briefing
from mcp_evalenv.agents.settings import AgentSettings, read_options
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.arguments import as_json
from mcp_evalenv.sandbox.base import Access, Finished
from mcp_evalenv.sandbox.processes import require_posix, run_process
from mcp_evalenv.sandbox.toolchains import program_paths
from mcp_evalenv.server.clients import NO_POLICY
from mcp_evalenv.spec.values import BadValue

# The same request would get the same answer.
FINAL_STATUSES = (400, 401, 402, 403, 404)

_QUESTION_SECONDS = 60


class CliOptions(Model):
    """The options that all agent CLIs take."""

    program: Text | None = None
    """The CLI's path, if it is not the one on the PATH."""
    request_retries: int = pydantic.Field(default=2, ge=0, le=20)
    patience: pydantic.PositiveFloat = 240
    """After so many seconds without an event, the provider counts as down."""


Options = TypeVar("Options", bound=CliOptions)


class CliAgent(Generic[Options]):
    """The base of the agents that run a CLI from an npm package."""

    def __init__(self, settings: AgentSettings, shape: type[Options], package: str) -> None:
        self._settings, self._options = settings, read_options(shape, settings)
        require_posix(settings.kind)
        name = self._options.program or settings.kind
        if not (found := shutil.which(settings.folder / Path(name).expanduser() if "/" in name else name)):
            mend = f"Install it with `npm install -g {package}`, or give its path as the option `program`."
            raise EvalEnvError(f"there is no program {show(name)}{'' if '/' in name else ' on the PATH'}\n  {mend}")
        self._program = str(Path(found).absolute())

    def _access(self, write: tuple[Path, ...], closed: tuple[Path, ...] = ()) -> Access:
        return Access(read=tuple(program_paths(Path(self._program))), write=write, closed=closed)

    async def _ask(self, words: str, home: Path, env: Mapping[str, str], *, may_fail: bool = False) -> Finished:
        """Runs a command of the CLI's that needs no model."""
        command, asked = [self._program, *words.split()], printable(f"`{self._program} {words}`")
        try:
            done = await asyncio.wait_for(run_process(command, cwd=home, env=env), _QUESTION_SECONDS)
        except TimeoutError:
            raise EvalEnvError(f"{asked} gave no answer in {_QUESTION_SECONDS} s") from None
        except AgentError as error:
            raise EvalEnvError(printable(str(error))) from None
        if done.code and not may_fail:
            raise EvalEnvError(printable(done.complaint(asked)))
        return done


def check_effort(owner: str, effort: str | None, known: Sequence[str]) -> None:
    if effort and known and effort not in known:
        raise EvalEnvError(f"{owner} has no reasoning effort {show(effort)}\n  {suggestion(effort, known)}")


def first_set(*variables: str) -> str | None:
    """CI systems set a secret that they do not have to nothing."""
    return next((name for name in variables if os.environ.get(name, "").strip()), None)


@contextmanager
def fresh_home() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mcp-evalenv-cli-", ignore_cleanup_errors=True) as home:
        yield Path(home)


def write_policy(home: Path, briefing: Briefing) -> str:
    """An empty one would bring the CLI's own coding prompt back."""
    path = home / "policy.md"
    path.write_text(briefing.policy if briefing.policy.strip() else NO_POLICY, encoding="utf-8")
    return str(path)


class EventReader(ABC):
    """Follows one conversation's events into its trace."""

    name: str
    signs_of_life: tuple[str, ...]
    """The types of event that only a provider's answer brings."""

    def __init__(self, briefing: Briefing, patience: float) -> None:
        self.briefing, self.trace = briefing, briefing.trace
        self._patience = patience
        self._said: list[str] = []
        self._heard = time.monotonic()

    @abstractmethod
    def take(self, event: dict[str, Any]) -> None:
        """What this raises ends the process."""

    @abstractmethod
    def reply(self, done: Finished) -> str:
        """Raises unless the turn truly ended with one."""

    def say(self, text: str, *, goes_on: bool = False) -> None:
        """Held back until it is known whether this is the reply, or words beside a tool call.

        `goes_on` is for the rest of a text that broke off, perhaps inside a word or a number.
        """
        self._said.append(self._said.pop() + text if goes_on and self._said else text)

    def set_aside(self) -> None:
        """What it has said so far is no reply, though a user may have seen it."""
        if said := self.last_words():
            self.trace.event("text", said)
            self.briefing.aside(said)

    def note_call(self, tool: str, args: Any) -> None:
        self.set_aside()
        self.trace.event("tool_call", json.dumps(args, ensure_ascii=False), tool)

    def altered_result(self, tool: object) -> AgentError:
        """The audit would take the model to have seen all of it."""
        return AgentError(f"{self.name} cut or masked a result of {tool} before its model saw it", retry=False)

    def last_words(self) -> str:
        """All that the model said after its last call."""
        said, self._said = self._said, []
        return "\n\n".join(said)

    async def turn(self, command: Sequence[str], env: Mapping[str, str], stdin: str) -> str:
        loop = asyncio.get_running_loop()
        self._heard = time.monotonic()

        def on_line(line: str) -> None:
            if not silence.expired():
                silence.reschedule(loop.time() + self._patience)
            self.take_line(line)

        try:
            async with asyncio.timeout(self._patience) as silence:
                done = await self.briefing.sandbox.run(command, env=env, stdin=stdin, on_line=on_line)
            return self.reply(done)
        except TimeoutError:
            raise AgentError(f"{self.name} heard nothing from its provider for {self._patience:g} s") from None
        except asyncio.CancelledError:
            # By this the runner tells a provider that is down from an agent that is slow.
            self.trace.details["unanswered_seconds"] = round(time.monotonic() - self._heard, 3)
            raise
        finally:
            self.set_aside()

    def take_line(self, line: str) -> None:
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            event = None
        if isinstance(event, dict):
            if event.get("type") in self.signs_of_life:
                self._heard = time.monotonic()
            self.take(event)
        elif line.strip():
            self.trace.event("log", line)


def can_be_sent(args: Any) -> bool:
    """The server answers every such call with a result, even a refusal. Others may fail by the model's own doing."""
    try:
        as_json(args)
    except BadValue:
        return False
    return args is None or isinstance(args, dict)


def text_of(content: Any) -> str:
    """Of a tool's result, which is text or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(block.get("text", "") for block in content)
    return str(content or "")
