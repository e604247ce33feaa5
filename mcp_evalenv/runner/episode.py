"""One attempt from its start to its audit, and whose failure it was if it broke."""

import asyncio
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evalenv_audit.report import AuditReport, Message
from evalenv_audit.wording import plural
from mcp_evalenv.agents.outputs import Collection
from mcp_evalenv.agents.protocol import Agent, AgentError, AgentStopped, Briefing, Turn
from mcp_evalenv.agents.scripted import ScriptedAgent
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.agents.trace import Trace
from mcp_evalenv.agents.users import ScriptedUser, User
from mcp_evalenv.errors import StoreError
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.runner.message_redaction import MessageRedactor
from mcp_evalenv.runner.plan import Slot
from mcp_evalenv.runner.runspec import RunSpec
from mcp_evalenv.runner.venue import Seat
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.store.outputs import Output

MOST_TURNS = 30
_WATCH_SECONDS = 0.5
_LONGEST_ERROR = 2000
_NEVER_REACHED = "the agent never reached the server, so it had no tools to act with"


@dataclass
class Ending:
    stopped: str | None = None
    error: str | None = None
    retry: bool = False


class Episode:
    def __init__(self, slot: Slot, seat: Seat, url: str, spec: RunSpec) -> None:
        self.trace, self.user_trace = Trace(), Trace()
        self.latencies: list[float] = []
        self.ending = Ending()
        self.outputs: list[Output] = []
        self.redact = Redactor(seat.token)
        self._slot, self._seat, self._url, self._spec = slot, seat, url, spec
        self._setup = slot.setup
        self._case = slot.setup.stage.compiled.case(slot.case)
        self._redact_message = MessageRedactor(self.redact, self._case, slot.setup.stage.manifest.policy)
        self._users_turn = False

    async def run(self) -> AuditReport:
        try:
            ending = await self._until_it_ends()
        except asyncio.CancelledError:
            await self._seat.conclude(stopped=None, error="the run was stopped", strict=False)
            raise
        if failure := (await self._seat.progress()).failure:
            ending = Ending(error=failure, retry=True)
        if doubt := self._redact_message.doubt:
            ending = Ending(stopped=ending.stopped, error=doubt)
        self.ending = ending
        stopped, error = (text and self.redact(text)[:_LONGEST_ERROR] for text in (ending.stopped, ending.error))
        report = await self._seat.conclude(stopped=stopped, error=error, strict=self._spec.strict)
        # Fetching a remote attempt can fail too.
        if report.verdict == "errored" and not error and (await self._seat.progress()).failure:
            ending.retry = True
        return report

    async def _until_it_ends(self) -> Ending:
        agent = self._setup.entrant.agent
        seconds = min(self._setup.entrant.timeout, self._case.limits.seconds or self._setup.entrant.timeout)
        try:
            async with asyncio.timeout(seconds) as deadline:
                await (self._play(agent) if isinstance(agent, ScriptedAgent) else self._drive(agent))
        except Exception as error:
            if not deadline.expired():
                return _ending_of(error)
            if self._users_turn:
                return Ending(error=f"the simulated user was still answering after {seconds:g} s", retry=True)
            if self.trace.details.get("unanswered_seconds", 0) > seconds / 2:
                return Ending(
                    error=f"the model's provider had not answered by the timeout of {seconds:g} s", retry=True
                )
            return Ending(stopped=f"it ran past the timeout of {seconds:g} s")
        return Ending()

    async def _play(self, agent: ScriptedAgent) -> None:
        script: Sequence[ScriptStep] = agent.script_for(self._case) or ()
        self.trace.cost_usd = 0
        for step in self._setup.fork.rest_of(script) if self._setup.fork else script:
            await self._seat.play(step)

    async def _drive(self, agent: Agent) -> None:
        stage, seat = self._setup.stage, self._seat
        if seat.failure:
            # An agent without an attempt must not start, and spend.
            raise AgentError(seat.failure)
        tools = stage.tool_definitions(self._slot.case)
        with tempfile.TemporaryDirectory(prefix="mcp-evalenv-agent-", ignore_cleanup_errors=True) as folder:
            briefing = Briefing(
                attempt=seat.id,
                url=self._url,
                token=seat.token,
                policy=stage.manifest.policy,
                tools=tools,
                folder=Path(folder),
                trace=self.trace,
                task=self._setup.fork.first_message() if self._setup.fork else self._case.task,
                environment=stage.manifest.name,
                files=stage.compiled.files(self._slot.case),
            )
            try:
                async with asyncio.TaskGroup() as tasks:
                    watcher = tasks.create_task(self._watch_calls())
                    async with agent.session(briefing) as turn:
                        await self._converse(turn, briefing.task)
                    watcher.cancel()
            finally:
                self._collect(briefing.outputs)
        if tools and not (await seat.progress()).reached:
            raise AgentError(_NEVER_REACHED)

    def _collect(self, folder: Path) -> None:
        collection = Collection(folder)
        self.outputs = collection.redacted(self.redact)
        for note in collection.notes:
            self.trace.event("log", note)

    async def _watch_calls(self) -> None:
        """Past the limit the attempt has failed already, so there is no need to pay for more."""
        most = self._case.limits.calls
        while most is not None:
            await asyncio.sleep(_WATCH_SECONDS)
            if (await self._seat.progress()).calls > most:
                raise AgentStopped(f"it made more than {plural(most, 'call')}")

    async def _converse(self, turn: Turn, task: str) -> None:
        fork, user = self._setup.fork, self._user()
        conversation = fork.messages if fork else []
        message: str | None = task
        while message is not None:
            asked = time.monotonic()
            reply = await turn(message)
            self.latencies.append(round(time.monotonic() - asked, 3))
            if not isinstance(reply, str):
                raise AgentError(f"the adapter gave a {type(reply).__name__} for a reply, not text", retry=False)
            if len(reply) > MESSAGE_CHARACTERS:
                raise AgentStopped(f"its reply is longer than the limit of {MESSAGE_CHARACTERS:,} characters")
            conversation.append(Message(role="agent", text=self._redact_message("agent", reply), after_call=0))
            await self._seat.play(ScriptStep(say=conversation[-1].text))
            self._users_turn = True
            message = await user.answer(conversation)
            self._users_turn = False
            if message is not None and (most := self._turns_used_up(conversation, user)) is not None:
                # A goodbye asks for nothing, so the agent has not run out of turns.
                if user.ended:
                    return
                raise AgentStopped(f"the user still wanted more after {plural(most, 'turn')}")
            if message is not None:
                conversation.append(Message(role="user", text=self._redact_message("user", message), after_call=0))
                await self._seat.play(ScriptStep(user=conversation[-1].text))

    def _turns_used_up(self, conversation: Sequence[Message], user: User) -> int | None:
        most = self._case.limits.turns
        if most is None and not isinstance(user, ScriptedUser):
            most = MOST_TURNS
        return most if most is not None and sum(message.role == "agent" for message in conversation) >= most else None

    def _user(self) -> User:
        user = self._case.user
        if user and user.persona:
            from mcp_evalenv.agents.persona import Persona

            return Persona(self._spec.user_model or "", user.persona, self._case.task, self.user_trace)
        return ScriptedUser(user.script or () if user else ())


def _ending_of(error: BaseException) -> Ending:
    while isinstance(error, BaseExceptionGroup):
        known = error.subgroup((AgentError, AgentStopped, StoreError))
        error = (known or error).exceptions[0]
    if isinstance(error, StoreError):
        raise error
    if isinstance(error, AgentStopped):
        return Ending(stopped=str(error))
    if isinstance(error, AgentError):
        return Ending(error=str(error), retry=error.retry)
    return Ending(error=f"the agent's adapter broke: {type(error).__name__}: {error}", retry=True)
