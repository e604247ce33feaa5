"""A run's attempts on a server elsewhere, made through its /admin routes and brought home when they end."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import quote

import httpx2

from evalenv_audit.report import AuditReport
from evalenv_common.text import listing, show
from mcp_evalenv.agents.base import AgentError
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.runner.hosts import AttemptHandle, Progress, stand_in
from mcp_evalenv.runner.plan import PlannedExperiment, PlannedTrial
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.starting import AttemptOptions
from mcp_evalenv.server.addresses import ADMIN_TOKEN_VARIABLE, admin_token
from mcp_evalenv.server.admin.client import AdminClient
from mcp_evalenv.server.reaching import RETRY_PAUSES, Unanswered, client_settings
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.store.transfer import BadParcel, has_environment, read_parcel

# A finished attempt has been paid for and may show harm, so it is worth waiting out a restart.
_FETCH_PAUSES = (*RETRY_PAUSES, 3, 5, 10)
_PULSE_SECONDS = 1.0
_FAREWELL_SECONDS = 5


class RemoteHandle:
    """The handle of an attempt on a remote server.

    A failure on the way is kept in `failure` and never ends the run.
    """

    def __init__(self, attempt_host: "RemoteHost", planned: PlannedTrial, labels: Mapping[str, Any]) -> None:
        self.id = self.token = self._instance = ""
        self.failure: str | None = None
        self._attempt_host, self._link, self._planned, self._labels = attempt_host, attempt_host.link, planned, labels
        self.before_call: Callable[[], Awaitable[None]] | None = None

    async def take(self, options: dict[str, Any]) -> None:
        manifest, fork = self._planned.experiment.loaded_env.manifest, self._planned.experiment.fork
        new = {"environment": manifest.name, "case": self._planned.case, "spec_hash": manifest.spec_hash}
        path, body = (f"/{fork.attempt.id}/fork", {"at": fork.at}) if fork else ("", new)
        try:
            made = await self._link.ask(f"/admin/attempts{path}", body | options)
            self.id, self.token, self._instance = made["id"], made["token"], made["instance"]
        except Unanswered as failure:
            self.fail(failure)

    def fail(self, failure: Exception | str) -> None:
        self.failure = self.failure or self._link.told(failure)

    async def play(self, step: ScriptStep) -> Any:
        try:
            if self.failure is None:
                return await self._send(step)
        except Unanswered as failure:
            self.fail(failure)
        except asyncio.CancelledError:
            self.fail("had not answered by the attempt's timeout")
            raise
        raise AgentError(self.failure or "")

    async def act(self, step: ScriptStep) -> tuple[Any, str | None]:
        reply = await self.play(step)
        return reply.get("result"), reply.get("error", {}).get("message")

    async def progress(self) -> Progress:
        if self.failure is None:
            try:
                shown = await self._link.ask(f"/admin/attempts/{self.id}")
            except Unanswered as failure:
                self.fail(failure)
            else:
                if shown["instance"] != self._instance:
                    self.fail("was restarted during the attempt")
                self.failure = self.failure or shown["lost_call"]
                unsaid = shown.get("unsaid", ())
                return Progress(shown["calls"], shown["reached"], self.failure, shown.get("stopped"), unsaid)
        return Progress(0, True, self.failure)

    async def conclude(self, *, stopped: str | None, error: str | None, strict: bool) -> AuditReport:
        self._attempt_host.handles.discard(self)
        if not self.id:
            return self._stand_in(self.failure or "", strict)
        task = asyncio.current_task()
        try:
            async with asyncio.timeout(_FAREWELL_SECONDS if task and task.cancelling() else None):
                await self._finish(stopped, error)
                await self._attempt_host.bring_home(self.id, self._planned.experiment)
        except (Unanswered, BadParcel, TimeoutError) as failure:
            cause = f"sent a bad parcel: {failure}" if isinstance(failure, BadParcel) else str(failure)
            self.failure = self._link.told(cause or "did not answer")
            return self._stand_in(f"attempt {self.id} could not be fetched: {self.failure}", strict)
        with self._attempt_host.open(self.id) as attempt:
            return attempt.audit(strict=strict)

    async def _send(self, step: ScriptStep) -> Any:
        if step.wait is not None:
            return await self._link.ask(f"/admin/attempts/{self.id}/wait", {"duration": step.wait})
        if step.by == "user":
            return await self._link.ask(f"/admin/attempts/{self.id}/user-calls", {"tool": step.call, "args": step.args})
        if step.call is not None:
            # A bare dot would be read as a step along the path.
            route = f"/attempts/{self.id}/tools/{quote(step.call, safe='').replace('.', '%2E')}"
            reply = await self._link.ask(route, {} if step.args is None else step.args, token=self.token)
            return reply.get("result")
        if step.message:
            role, text = step.message
            await self._link.ask(f"/admin/attempts/{self.id}/messages", {"role": role, "text": text})
        return None

    async def _finish(self, stopped: str | None, error: str | None) -> None:
        ending = {"stopped": stopped, "error": error}
        try:
            await self._link.ask(f"/admin/attempts/{self.id}/finish", ending, pauses=_FETCH_PAUSES)
        except Unanswered as failure:
            if failure.status != 409:  # It is finished already.
                raise

    def _stand_in(self, error: str, strict: bool) -> AuditReport:
        """Its id is new, so that the real attempt can still be brought home."""
        options = AttemptOptions(self._attempt_host.home, labels=self._labels)
        report = stand_in(self._planned, options, error, strict=strict)
        self.id = report.attempt
        return report


class RemoteHost(AttemptManager):
    """Hosts attempts on a remote server, and brings each into the run's own home."""

    def __init__(self, home: Any, link: AdminClient, agents_url: str, owner: str | None) -> None:
        super().__init__(home)
        self.link = link
        self.handles: set[RemoteHandle] = set()
        self._agents_url, self._owner = agents_url, owner
        self._fetching_environment = asyncio.Lock()

    async def url(self) -> str:
        return self._agents_url

    async def handle(self, planned: PlannedTrial, labels: Mapping[str, Any], ttl: float) -> AttemptHandle:
        handle = RemoteHandle(self, planned, labels)
        further = {name: value[:200] if isinstance(value, str) else value for name, value in labels.items()}
        options = {"ttl": min(ttl, 1e9), "owner": self._owner, "run": further.pop("run", None), "labels": further}
        await handle.take(options | {"all_messages": True})
        self.handles.add(handle)
        return handle

    async def bring_home(self, attempt: str, experiment: PlannedExperiment) -> None:
        compiled = (await self.link.ask(f"/admin/attempts/{attempt}", pauses=_FETCH_PAUSES))["compiled"]
        async with self._fetching_environment:
            if not has_environment(self.home, compiled):
                return await self._fetch(attempt, experiment, environment=True)
        return await self._fetch(attempt, experiment, environment=False)

    async def feel_pulse(self) -> None:
        """An agent that found the server gone may have given up, and neither end would have a trace of that."""
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            if handles := set(self.handles):
                try:
                    await self.link.ask("/healthz", pauses=RETRY_PAUSES[:1])
                except Unanswered as failure:
                    for handle in handles & self.handles if failure.may_pass else ():
                        handle.fail(failure)

    async def _fetch(self, attempt: str, experiment: PlannedExperiment, *, environment: bool) -> None:
        with tempfile.SpooledTemporaryFile(MEGABYTE) as file:
            route = f"/admin/attempts/{attempt}/parcel?environment={int(environment)}"
            await self.link.ask(route, into=file, pauses=_FETCH_PAUSES)
            # The spec is the same, so no code need come from the server.
            read_parcel(self.home, file, sources=experiment.loaded_env.compiled.sources)


async def open_remote_host(
    url: str,
    public_url: str | None,
    owner: str | None,
    home: Any,
    experiments: Sequence[PlannedExperiment],
    stack: AsyncExitStack,
) -> RemoteHost:
    link = AdminClient(url, await stack.enter_async_context(httpx2.AsyncClient(**client_settings(url, admin_token()))))
    offer = await _offer(link)
    hashes = {listed["name"]: listed["spec_hash"] for listed in offer["environments"]}
    for experiment in experiments:
        await _check_offered(link, hashes, experiment)
    attempt_host = RemoteHost(home, link, public_url or offer["public_url"] or url, owner)
    stack.callback(asyncio.create_task(attempt_host.feel_pulse()).cancel)
    return attempt_host


async def _offer(link: AdminClient) -> Any:
    try:
        offer = await link.ask("/admin/environments")
    except Unanswered as failure:
        known = {
            401: f"refused {ADMIN_TOKEN_VARIABLE}\n  Set it to the one that the server was started with.",
            404: "has no /admin routes\n  Check the URL's path, and start the server with --admin ENV.",
        }
        raise EvalEnvError(link.told(known.get(failure.status or 0, failure))) from None
    if "environments" not in offer:
        raise EvalEnvError(link.told("is not mcp-evalenv's\n  Give the URL that `serve --http` printed."))
    return offer


async def _check_offered(link: AdminClient, hashes: Mapping[str, str], experiment: PlannedExperiment) -> None:
    name, own = experiment.loaded_env.manifest.name, experiment.loaded_env.manifest.spec_hash
    if name not in hashes:
        mend = f"It has {listing([*map(show, hashes)])}. Start it with --admin and this environment."
        raise EvalEnvError(link.told(f"has no environment {show(name)}\n  {mend}"))
    if fork := experiment.fork:
        try:
            await link.ask(f"/admin/attempts/{fork.attempt.id}")
        except Unanswered as failure:
            lacking = f"has no attempt {fork.attempt.id}\n  It forks only its own. Run this without --server."
            raise EvalEnvError(link.told(lacking if failure.status == 404 else failure)) from None
    elif hashes[name] != own:
        mend = "Give both the same files, and restart the server after an edit."
        raise EvalEnvError(link.told(f"has another {name}: its spec_hash is {hashes[name]}, not {own}\n  {mend}"))
