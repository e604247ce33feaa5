"""`python:FILE.py:FUNCTION` and `python:MODULE:FUNCTION`: the user's own function, called once for each turn."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from evalenv_common.model import Model, Text
from evalenv_common.tasks import cancel_and_wait, until_one_ends
from mcp_evalenv.agents.base import AgentCrashed, AgentError, Briefing, Turn
from mcp_evalenv.agents.command import Command, failure_of
from mcp_evalenv.agents.command_words import command_line_of, python_target
from mcp_evalenv.agents.sandboxing import write_afresh
from mcp_evalenv.agents.settings import read_options
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.sandbox.base import Access, Finished
from mcp_evalenv.sandbox.forking import Preload
from mcp_evalenv.sandbox.processes import require_posix
from mcp_evalenv.sandbox.registry import find_provider

_GUEST = Path(__file__).with_name("guest.py")


class _Options(Model):
    python: Text | None = None
    fork: bool = True


class PythonAgent(Command):
    """The agent `python:`, which has one process for each attempt."""

    async def check(self) -> str:
        require_posix("python")
        settings = self._settings
        self._options = read_options(_Options, settings)
        if settings.sandbox and not getattr(find_provider(settings.sandbox).load(), "shares_files", False):
            raise EvalEnvError(
                f"the agent python cannot run in the sandbox {settings.sandbox.use}, which has a disk of its own\n"
                '  Use a local sandbox or a container, or give the agent as "command:python agent.py".'
            )
        self._line = command_line_of(settings)
        python, *_, target = self._line.words
        folder = Path(target).parent if target.endswith(".py") else settings.folder
        self._command = [python, str(_GUEST), str(folder), target, python_target(settings)[1]]
        return f"python {self._line.digest()}" if self._line.files else "python"

    def access(self) -> Access:
        access = super().access()
        return replace(access, read=(*access.read, _GUEST))

    def preload(self) -> Preload:
        return Preload(self._command, self._own_variables(), may_fork=self._options.fork)

    @asynccontextmanager
    async def session(self, briefing: Briefing) -> AsyncIterator[Turn]:
        history: list[dict[str, str]] = []
        folder, process = briefing.sandbox.workspace.tmp, _Process(briefing, self._command)
        env = self._environment(briefing) | {"EVALENV_TURNS_FOLDER": str(folder)}
        given = {"policy": briefing.policy, "mcp_url": briefing.mcp_url, "tools": briefing.tools, "history": history}

        async def turn(message: str) -> str:
            write_afresh(folder / f"turn-{len(history) // 2 + 1}.json", json.dumps(given | {"message": message}))
            try:
                reply = await process.reply(env)
            finally:
                reports.check()
            history.extend([{"role": "user", "content": message}, {"role": "assistant", "content": reply}])
            return reply

        async with self._reporting(briefing, env) as reports:
            try:
                yield turn
            finally:
                await process.end()


class _Process:
    """Runs the guest from the first turn on, and reads what it says."""

    def __init__(self, briefing: Briefing, command: list[str]) -> None:
        self._sandbox, self._command = briefing.sandbox, command
        self._running: asyncio.Task[Finished] | None = None
        self._raised: str | None = None

    async def reply(self, env: dict[str, str]) -> str:
        self._reply: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        if self._running is None:
            self._running = asyncio.create_task(self._sandbox.run(self._command, env=env, on_line=self._take))
        await until_one_ends(self._reply, self._running)
        if self._reply.done():
            return self._reply.result()
        done = self._running.result()
        if self._raised:
            raise AgentCrashed(done.after_block(f"the function raised {self._raised}"))
        raise failure_of(done, "the function")

    async def end(self) -> None:
        if self._running:
            await cancel_and_wait(self._running)

    def _take(self, line: str) -> None:
        with suppress(ValueError):
            match json.loads(line):
                case {"reply": str(reply)} if not self._reply.done():
                    self._reply.set_result(reply)
                case {"raised": str(error)}:
                    self._raised = error
                case {"lost": str(cause)}:
                    raise AgentError(cause)
