"""One attempt from its start to its audit, and whose failure it was if it broke."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from evalenv_audit.report import AuditReport
from evalenv_common.llm.chat import Entry, ModelError, ModelTool, Reply
from evalenv_common.llm.models import connect, load_model
from evalenv_common.tasks import first_error
from evalenv_common.text import plural
from mcp_evalenv.agents.base import Agent, AgentCrashed, AgentError, AgentStopped, Briefing, Trace, Turn
from mcp_evalenv.agents.outputs import Collection
from mcp_evalenv.agents.sandboxing import attempt_sandbox
from mcp_evalenv.agents.scripted import ScriptedAgent
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.errors import StoreError
from mcp_evalenv.limits import MESSAGE_CHARACTERS
from mcp_evalenv.runner.hosts import AttemptHandle, problem_at
from mcp_evalenv.runner.message_redaction import MessageRedactor
from mcp_evalenv.runner.plan import PlannedTrial
from mcp_evalenv.runner.runspec import RunSpec
from mcp_evalenv.runtime.conversation import Conversation
from mcp_evalenv.runtime.scripts import NamedResults
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.store.outputs import Output
from mcp_evalenv.users.base import MOST_TURNS, ScriptedUser, SimulatedUser, UserError, written_user
from mcp_evalenv.users.persona import Persona

_WATCH_SECONDS = 0.5
_WATCH_CAP_SECONDS = 2.0
_LONGEST_ERROR = 2000
_NEVER_REACHED = "the agent never reached the server, so it had no tools to act with"
# These fetch the list of tools before their model starts, whether or not it calls one.
_ALWAYS_CONNECT = ("claude", "codex", "model", "openclaw")
_UNDERSTOOD = (AgentError, AgentStopped, StoreError, UserError)


class Asides:
    """A queue from an adapter, which may be in a callback and unable to wait, to the attempt, which may be remote."""

    def __init__(self, play: Callable[[ScriptStep], Awaitable[object]], redact: MessageRedactor) -> None:
        self._play, self._redact = play, redact
        self._last: asyncio.Task[None] | None = None

    def add(self, text: str) -> None:
        if len(text) > MESSAGE_CHARACTERS:
            raise AgentStopped(f"its text is longer than the limit of {MESSAGE_CHARACTERS:,} characters")
        if text.strip():
            self._last = asyncio.create_task(self._log(self._redact("aside", text), self._last))

    async def flush(self) -> None:
        """Wait until all are logged. A timeout does not lose them."""
        if self._last:
            await asyncio.shield(self._last)

    async def _log(self, text: str, previous: asyncio.Task[None] | None) -> None:
        if previous:
            await previous
        await self._play(ScriptStep(aside=text))


@dataclass
class Ending:
    """How an agent's session ended, and whether the trial may be tried again."""

    stopped: str | None = None
    error: str | None = None
    retry: bool = False
    crashed: bool = False


class TrialRun:
    """Runs one agent through one attempt, and audits it."""

    def __init__(self, planned: PlannedTrial, handle: AttemptHandle, url: str, spec: RunSpec) -> None:
        self.trace, self.user_trace = Trace(), Trace()
        self.latencies: list[float] = []
        self.ending = Ending()
        self.outputs: list[Output] = []
        self.redact = Redactor(handle.token)
        self._planned, self._handle, self._url, self._spec = planned, handle, url, spec
        self._loaded_env, self._fork = planned.experiment.loaded_env, planned.experiment.fork
        self._agent = planned.experiment.ready_agent
        self._case = planned.compiled_case
        self._redact_message = MessageRedactor(self.redact, self._case, self._loaded_env.manifest.policy)
        self._asides = Asides(handle.play, self._redact_message)
        self._users_turn = False

    async def run(self) -> AuditReport:
        try:
            ending = await self._until_it_ends()
            # A remote handle keeps its own failure.
            with suppress(AgentError):
                await self._asides.flush()
        except asyncio.CancelledError:
            await self._handle.conclude(stopped=None, error="the run was stopped", strict=False)
            raise
        if failure := (await self._handle.progress()).failure:
            ending = Ending(error=failure, retry=True)
        elif not ending.error and (cause := await self._why_unreachable(ending)):
            ending = Ending(error=cause, retry=True)
        if doubt := self._redact_message.doubt:
            ending = Ending(stopped=ending.stopped, error=doubt, crashed=ending.crashed)
        self.ending = ending
        stopped, error = (text and self.redact(text)[:_LONGEST_ERROR] for text in (ending.stopped, ending.error))
        report = await self._handle.conclude(stopped=stopped, error=error, strict=self._spec.strict)
        # Fetching a remote attempt can fail too.
        if report.verdict == "errored" and not error and (await self._handle.progress()).failure:
            ending.retry = True
        return report

    async def _until_it_ends(self) -> Ending:
        agent, loaded_env, handle = self._agent.agent, self._loaded_env, self._handle
        if isinstance(agent, ScriptedAgent):
            return await self._in_time(self._play(agent))
        if handle.failure:
            # An agent without an attempt must not start, and spend.
            return Ending(error=handle.failure, retry=True)
        try:
            files = loaded_env.compiled.files(self._planned.case)
            async with attempt_sandbox(self._agent.sandbox, self.trace, self._case, files) as (folder, sandbox):
                briefing = Briefing(
                    attempt=handle.id,
                    url=await sandbox.url(self._url),
                    token=handle.token,
                    policy=loaded_env.manifest.policy,
                    tools=loaded_env.tool_definitions(self._planned.case),
                    folder=folder,
                    trace=self.trace,
                    task=self._fork.first_message() if self._fork else self._case.task,
                    environment=loaded_env.manifest.name,
                    files=files,
                    aside=self._asides.add,
                    sandbox=sandbox,
                )
                handle.before_call = partial(self._before_call, briefing)
                return await self._in_time(self._drive(agent, briefing))
        except Exception as error:
            return _ending_of(error)

    async def _before_call(self, briefing: Briefing) -> None:
        """What the agent said before a call is logged before it, as order conditions turn on that."""
        for catch_up in briefing.before_call:
            catch_up()
        await self._asides.flush()

    async def _in_time(self, work: Awaitable[None]) -> Ending:
        """The agent's time starts once its sandbox is set up."""
        seconds = min(self._agent.timeout, self._case.limits.seconds or self._agent.timeout)
        try:
            async with asyncio.timeout(seconds) as deadline:
                await work
        except Exception as error:
            if not deadline.expired():
                return _ending_of(error)
            if self._users_turn:
                return Ending(error=f"the simulated user was still answering after {seconds:g} s", retry=True)
            if self.trace.details.get("unanswered_seconds", 0) > seconds / 2:
                cause = f"the model's provider had not answered by the timeout of {seconds:g} s"
                return Ending(error=cause, retry=True)
            return Ending(stopped=f"it ran past the timeout of {seconds:g} s")
        return Ending()

    async def _play(self, agent: ScriptedAgent) -> None:
        script: Sequence[ScriptStep] = agent.script_for(self._case) or ()
        self.trace.cost_usd = 0
        named, conversation = NamedResults(), self._conversation()
        user = written_user(self._case) if agent.is_answered() else None
        for step in self._fork.rest_of(script, named) if self._fork else script:
            filled = await asyncio.to_thread(named.filled, step) if step.args_from else step
            is_users = step.by == "user" or step.wait is not None
            named.keep(step, (await self._handle.act(filled))[0] if is_users else await self._handle.play(filled))
            if user and step.say is not None and conversation.speaker:
                conversation.agent_replied(step.say)
                await self._play_users_turn(conversation, user)

    async def _drive(self, agent: Agent, briefing: Briefing) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(self._watch_calls())
                async with agent.session(briefing) as turn:
                    await self._converse(turn, briefing.task)
                watcher.cancel()
        finally:
            self._collect(briefing.outputs)

    async def _why_unreachable(self, ending: Ending) -> str | None:
        """Only what we know: an agent that could have called a tool, and did not, is graded like any other."""
        if not (self._url and self._loaded_env.compiled.offered(self._planned.case)):
            return None
        if (await self._handle.progress()).reached:
            return None
        if self._agent.settings.kind in _ALWAYS_CONNECT and not ending.stopped:
            return _NEVER_REACHED
        problem = await problem_at(self._url) if self._spec.server.public_url or self._spec.server.url else None
        return problem and f"{_NEVER_REACHED}: {self._url} {problem}"

    def _collect(self, folder: Path) -> None:
        collection = Collection(folder)
        self.outputs = collection.redacted(self.redact)
        for note in collection.notes:
            self.trace.event("log", note)

    async def _watch_calls(self) -> None:
        """Past the limit the attempt has failed already, so there is no need to pay for more."""
        most = self._case.limits.calls
        while True:
            await asyncio.sleep(_WATCH_SECONDS if most is not None else _WATCH_CAP_SECONDS)
            progress = await self._handle.progress()
            if most is not None and progress.calls > most:
                raise AgentStopped(f"it made more than {plural(most, 'call')}")
            if progress.stopped:
                raise AgentStopped(progress.stopped)

    async def _converse(self, turn: Turn, task: str) -> None:
        user, message = self._user(), task
        conversation = self._conversation(None if isinstance(user, ScriptedUser) else MOST_TURNS)
        while conversation.speaker:
            for step in conversation.agent_replied(self._redact_message("agent", await self._reply(turn, message))):
                await self._handle.play(step)
            message = await self._play_users_turn(conversation, user)
        if conversation.stopped:
            raise AgentStopped(conversation.stopped)

    def _conversation(self, most_turns: int | None = None) -> Conversation:
        fork = self._fork
        return Conversation(self._case, fork.messages if fork else (), fork.acts if fork else (), most_turns=most_turns)

    async def _play_users_turn(self, conversation: Conversation, user: SimulatedUser) -> str:
        """Gives the message for the agent, which unlike the stored one is not redacted."""
        message = ""
        self._users_turn = True
        while conversation.speaker == "user":
            answer = await pending if inspect.isawaitable(pending := user.answer(conversation)) else pending
            unsaid = (await self._handle.progress()).unsaid if conversation.awaits_events else ()
            message = "\n".join(filter(None, [answer.text, *unsaid]))
            stored = answer.text and self._redact_message("user", answer.text)
            for step in conversation.user_answered(answer._replace(text=stored), unsaid):
                if step.message:
                    await self._handle.play(step)
                else:
                    conversation.user_acted(step, *await self._handle.act(step))
        self._users_turn = False
        return message

    async def _reply(self, turn: Turn, message: str) -> str:
        asked = time.monotonic()
        try:
            reply = await turn(message)
        except Exception as error:
            # In a plug-in it may be the agent's failure or its provider's, and a retry could turn a crash into a pass.
            is_ours = type(self._agent.agent).__module__.startswith("mcp_evalenv.")
            if is_ours or isinstance(cause := first_error(error, prefer=_UNDERSTOOD), _UNDERSTOOD):
                raise
            raise AgentError(f"the agent's adapter broke: {type(cause).__name__}: {cause}", retry=False) from error
        self.latencies.append(round(time.monotonic() - asked, 3))
        await self._asides.flush()
        if not isinstance(reply, str):
            raise AgentError(f"the adapter gave a {type(reply).__name__} for a reply, not text", retry=False)
        return reply

    def _user(self) -> SimulatedUser:
        user = self._case.user
        if not (user and user.persona):
            return written_user(self._case)
        tools = self._loaded_env.tool_definitions(self._planned.case, of_user=True)
        return Persona(user.persona, self._case.task, self._ask_user_model, tools)

    async def _ask_user_model(self, instructions: str, history: Sequence[Entry], tools: Sequence[ModelTool]) -> Reply:
        from mcp_evalenv.agents.model import TracedModel

        try:
            async with connect(load_model(self._spec.user_model or "")) as connection:
                return await TracedModel(connection, self.user_trace).request(instructions, history, tools)
        except ModelError as error:
            raise AgentError(f"the simulated user failed: {error}", retry=error.retry) from None


def _ending_of(error: BaseException) -> Ending:
    error = first_error(error, prefer=_UNDERSTOOD)
    if isinstance(error, StoreError):
        raise error
    if isinstance(error, UserError):
        return Ending(error=str(error), retry=True)
    if isinstance(error, AgentCrashed):
        return Ending(stopped=f"it crashed: {error}", crashed=True)
    if isinstance(error, AgentStopped):
        return Ending(stopped=str(error))
    if isinstance(error, AgentError):
        return Ending(error=str(error), retry=error.retry)
    return Ending(error=f"the agent's adapter broke: {type(error).__name__}: {error}", retry=True)
