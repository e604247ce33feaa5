"""Where a run's attempts live, and are served to its agents."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

from evalenv_audit.report import AuditReport
from mcp_evalenv.runner.plan import PlannedTrial
from mcp_evalenv.runtime.attempt import Attempt, log_writer_of, start_attempt
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.scripts import play
from mcp_evalenv.runtime.starting import AttemptOptions, fork_log
from mcp_evalenv.runtime.waiting import without_blocking
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.users.base import act


class Progress(NamedTuple):
    """How far an attempt has come, and whether it has failed or been stopped."""

    calls: int
    reached: bool
    """Whether any request has come with the attempt's token."""
    failure: str | None
    """Why the server lost a call."""
    stopped: str | None = None
    """Why the attempt takes no more calls."""
    unsaid: Sequence[str] = ()
    """What events have given the user to say."""


class AttemptHandle(Protocol):
    """The runner's handle on one open attempt, wherever it is hosted."""

    id: str
    token: str
    failure: str | None
    before_call: Callable[[], Awaitable[None]] | None
    """Awaited before each of the agent's calls, if they come through this process."""

    async def play(self, step: ScriptStep) -> Any:
        """Make a call and give its result, or record a message."""

    async def act(self, step: ScriptStep) -> tuple[Any, str | None]:
        """Play a call or a wait of the user's. Gives the result and the error's message."""

    async def progress(self) -> Progress: ...

    async def conclude(self, *, stopped: str | None, error: str | None, strict: bool) -> AuditReport:
        """Finish the attempt. Afterwards it is in the run's home."""


class AttemptHost(Protocol):
    """Creates a run's attempts and serves their tools, here or on a remote server."""

    async def url(self) -> str:
        """The base at which agents reach their tools."""

    async def handle(self, planned: PlannedTrial, labels: Mapping[str, Any], ttl: float) -> AttemptHandle: ...


class LocalHandle:
    """The handle of an attempt in the run's own home."""

    def __init__(self, attempt: Attempt, handles: dict[str, "LocalHandle"]) -> None:
        self.attempt, self.id, self.token = attempt, attempt.id, attempt.token or ""
        self.reached = False
        self.failure: str | None = None
        self.before_call: Callable[[], Awaitable[None]] | None = None
        self._handles = handles
        handles[self.id] = self

    async def play(self, step: ScriptStep) -> Any:
        if step.call is not None:
            return (await without_blocking(partial(self.attempt.call, step.call, step.args))).result
        await without_blocking(partial(play, self.attempt, [step]))
        return None

    async def act(self, step: ScriptStep) -> tuple[Any, str | None]:
        return await without_blocking(partial(act, self.attempt, step))

    async def progress(self) -> Progress:
        log_writer = log_writer_of(self.attempt)
        log, failure = log_writer.latest(), self.failure or log_writer.lost_call
        return Progress(log.call_count, self.reached, failure, log.stopped, tuple(log.unsaid))

    async def conclude(self, *, stopped: str | None, error: str | None, strict: bool) -> AuditReport:
        del self._handles[self.id]

        def finish_and_audit() -> AuditReport:
            with self.attempt as attempt, log_writer_of(attempt).about_to_end(has_failed=error is not None):
                if not attempt.finished:
                    attempt.finish(stopped=stopped, error=error)
                report = attempt.audit(strict=strict)
            # A result names the cause of a failure. Copying explains it here, where that holds up no other trial.
            return report.model_copy() if report.verdict == "failed" else report

        return await without_blocking(finish_and_audit)


class LocalHost(AttemptManager):
    """Hosts attempts in the run's own home, and serves it from the first time that an agent needs it."""

    def __init__(
        self,
        home: Any,
        stack: AsyncExitStack,
        listen: tuple[str, int] = ("127.0.0.1", 0),
        public_url: str | None = None,
    ) -> None:
        super().__init__(home)
        self._listen, self._public_url = listen, public_url
        self._stack = stack
        self._handles: dict[str, LocalHandle] = {}
        self._url: str | None = None
        self._starting = asyncio.Lock()

    async def url(self) -> str:
        async with self._starting:
            if self._url is None:
                from mcp_evalenv.server.http import HttpOptions, serving

                options = HttpOptions(public_url=self._public_url)
                server = serving(self, *self._listen, on_failure=self._note_failure, options=options)
                self._url = await self._stack.enter_async_context(server)
            return self._public_url or self._url

    async def handle(self, planned: PlannedTrial, labels: Mapping[str, Any], ttl: float) -> AttemptHandle:
        options, fork = AttemptOptions(self.home, ttl, labels=labels), planned.experiment.fork
        if fork:
            forked = await without_blocking(partial(fork_log, log_writer_of(fork.attempt), fork.at, options))
            return LocalHandle(Attempt(forked), self._handles)
        return LocalHandle(start_attempt(planned.experiment.loaded_env, planned.case, options), self._handles)

    def opened_by(self, token: str) -> Attempt | None:
        """Only this run's attempts."""
        row = self.home.attempts.opened_by(token)
        if handle := self._handles.get(row.id) if row else None:
            handle.reached = True
            return handle.attempt
        return None

    async def before_call(self, attempt: Attempt) -> None:
        if (handle := self._handles.get(attempt.id)) and handle.before_call:
            await handle.before_call()

    def _note_failure(self, attempt: Attempt, error: Exception) -> None:
        if handle := self._handles.get(attempt.id):
            handle.failure = f"the server lost a call: {error}"


def stand_in(planned: PlannedTrial, options: AttemptOptions, error: str, *, strict: bool) -> AuditReport:
    """Stores an empty, errored attempt for a trial whose own was lost."""
    with start_attempt(planned.experiment.loaded_env, planned.case, options) as attempt:
        log_writer_of(attempt).abandon(error)
        return attempt.audit(strict=strict)


async def problem_at(url: str) -> str | None:
    """Why the base that agents were given does not lead to a server of ours, if it does not."""
    import httpx2

    from mcp_evalenv.server.admin.client import AdminClient
    from mcp_evalenv.server.reaching import Unanswered, client_settings

    try:
        async with httpx2.AsyncClient(**client_settings(url, "none")) as client:
            await AdminClient(url, client).ask("/healthz", pauses=())
    except Unanswered as failure:
        return str(failure)
    return None
