"""One agent's try at one case."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self

from evalenv_audit.evidence import CallRecord, Record, Undecidable
from evalenv_audit.generated import days_at, marked_as_generated, may_hold_the_time, shifted_date
from evalenv_audit.report import AuditReport
from evalenv_audit.rules import Rules
from evalenv_audit.verdict import audit
from evalenv_common.deadlines import before_waiting
from evalenv_common.files import replacing
from mcp_evalenv.compiler.compiled import references_of
from mcp_evalenv.compiler.handler_modules import UntrustedHandlers
from mcp_evalenv.errors import AttemptFinished, EvalEnvError
from mcp_evalenv.limits import ERROR_CHARACTERS, MESSAGE_CHARACTERS
from mcp_evalenv.runtime.blame import FaultedCall
from mcp_evalenv.runtime.call import Call
from mcp_evalenv.runtime.evidence import LogEvidence
from mcp_evalenv.runtime.execution import Execution
from mcp_evalenv.runtime.hooks import Events, Hook, hooks_for
from mcp_evalenv.runtime.loaded import LoadedEnvironment, RecordedReference
from mcp_evalenv.runtime.log import Entry, FinishRecord, Log, storable
from mcp_evalenv.runtime.log_writer import LogWriter
from mcp_evalenv.runtime.regrading import with_stored_verdict
from mcp_evalenv.runtime.scripts import play
from mcp_evalenv.runtime.starting import AttemptOptions, begin_log, fork_log
from mcp_evalenv.spec.durations import seconds_of
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.store.home import Home
from mcp_evalenv.version import PRODUCER


class Attempt:
    """One agent's try at one case: it takes calls and messages, logs them, and can be audited.

    Made by `Environment.start`, `Attempt.fork` or `open_attempt`. Safe to use from several threads.
    """

    def __init__(self, log_writer: LogWriter) -> None:
        self._log_writer = log_writer
        self._loaded_env = log_writer.loaded_env
        self.id: str = log_writer.row.id
        self.environment: str = log_writer.row.environment
        self.case: str = log_writer.row.case_id
        self.token: str | None = log_writer.token
        """Opens the attempt's tools over HTTP. Only a stored attempt has one, and only where it was made."""
        self.task: str = self._loaded_env.compiled.case(self.case).task
        self.policy: str = self._loaded_env.manifest.policy

    @property
    def tools(self) -> list[dict[str, Any]]:
        """`{name, description, input_schema, read_only}` for each tool on offer."""
        return self._loaded_env.tool_definitions(self.case)

    @property
    def finished(self) -> bool:
        return self._log_writer.current().ending is not None

    def call(
        self, tool: str, args: Any = None, *, idempotency_key: str | None = None, by: Literal["agent", "user"] = "agent"
    ) -> Call:
        """Validate, run and log one call. A repeated key gets the agent's first reply again, and logs nothing."""
        if by == "user":
            return self._log_writer.write_call(partial(self._call_as_user, tool, args))
        if by != "agent":
            raise EvalEnvError(f"a call is by the agent or the user, and not by {by!r}")
        key = idempotency_key and hashlib.sha256(idempotency_key.encode(errors="surrogatepass")).hexdigest()[:32]
        return self._log_writer.write_call(partial(self._call, tool, args, key))

    def wait(self, duration: str) -> None:
        """Move the attempt's clock on, as by "20m", and let the events happen that fall due. Nothing sleeps."""
        try:
            seconds = seconds_of(str(duration))
        except ValueError as error:
            raise EvalEnvError(str(error).replace("\n", "\n  ")) from None
        self._log_writer.write(partial(self._wait, seconds))

    def say(self, text: str) -> None:
        """Record a message of the agent's."""
        self._log_writer.write(partial(self._add_message, "agent", text))

    def aside(self, text: str) -> None:
        """Record text that the agent sent beside a tool call. Forbidden replies apply to it, but it is no turn."""
        self._log_writer.write(partial(self._add_message, "aside", text))

    def hear(self, text: str) -> None:
        """Record a message of the user's."""
        self._log_writer.write(partial(self._add_message, "user", text))

    def finish(self, reply: str | None = None, stopped: str | None = None, *, error: str | None = None) -> None:
        """Close the attempt and end its token.

        `stopped` says why the agent was cut off, which fails it. `error` says how the harness broke, which errors it.
        """
        keeps_reference = error is None and _needs_kept_reference(self._log_writer)
        if keeps_reference:
            before_waiting()
        self._log_writer.observe(last=True)
        self._log_writer.write(partial(self._finish, reply, stopped, error))
        if keeps_reference:
            with suppress(Undecidable, EvalEnvError):
                _reference_for(self._log_writer)

    def fork(self, at: int | None = None) -> "Attempt":
        """A new open attempt with all that came before call `at` + 1: by default, with everything."""
        return Attempt(fork_log(self._log_writer, at))

    def audit(self, *, strict: bool = False) -> AuditReport:
        """The verdict so far, or the one that a run has stored. With `strict`, soft checks count too."""
        with self._log_writer.lock:
            self._log_writer.observe(thorough=True)
            self._log_writer.current()
            evidence = logged_evidence(self._log_writer)
            report = audit(evidence.rules, evidence, producer=PRODUCER, strict=strict)
            # The report shares values with them, and its user must not be able to edit the log.
            evidence.log.drop_decoded_cache()
        return with_stored_verdict(report, self._log_writer.home)

    def close(self) -> None:
        """Free its connections. The attempt stays open, and can still be used."""
        self._log_writer.log.history.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Attempt {self.id} {self.environment} / {self.case}>"

    def _call(self, tool: str, args: Any, key: str | None) -> Call:
        log = self._log_writer.log
        self._require_open()
        if key and key in log.call_with_key:
            return Call(log.calls[log.call_with_key[key] - 1])
        if log.stopped:
            return Call(log.calls[-1])
        self._loaded_env.require_trust(tool)
        log_writer, loaded_env = self._log_writer, self._loaded_env
        hooks = hooks_for(loaded_env, self.case, log, partial(logged_evidence, log_writer))
        execution = Execution(loaded_env, self.case, log, log_writer.session, hooks, log_writer.lock.cancelled)
        done = execution.run(tool, args, {"at": log_writer.elapsed(), "key": key or None})
        is_agents = done.outcome == "fault" and self._is_due_to_arguments(tool, done.sent, hooks)
        log.add(done.entry.with_bad_arguments() if is_agents else done.entry)
        for hook in hooks:
            hook.after(log.calls[-1])
        return Call(log.calls[-1], done.result_json)

    def _call_as_user(self, tool: str, args: Any) -> Call:
        log_writer, loaded_env, log = self._log_writer, self._loaded_env, self._log_writer.log
        self._require_open()
        loaded_env.require_trust(tool)
        hooks = hooks_for(loaded_env, self.case, log, partial(logged_evidence, log_writer))
        execution = Execution(loaded_env, self.case, log, log_writer.session, hooks, log_writer.lock.cancelled)
        log.add(execution.run(tool, args, {"at": log_writer.elapsed(), "actor": "user"}).entry)
        call = log.events[-1].call
        assert call
        for hook in hooks:
            hook.after(call)
        return Call(call)

    def _wait(self, seconds: int) -> None:
        log_writer = self._log_writer
        self._require_open()
        events = Events(self._loaded_env, self.case, log_writer.log, partial(logged_evidence, log_writer))
        waited = events.pass_time(seconds)
        fields = {"at": log_writer.elapsed(), "id": "(wait)", "wait": seconds, "waited": waited}
        log_writer.log.add(Entry.of("event", fields))

    def _is_due_to_arguments(self, tool: str, sent: Any, hooks: Sequence[Hook]) -> bool:
        """A fault is marked as it is logged, so that the audit needs no handler and gives one verdict everywhere."""
        log, cancelled = self._log_writer.log, self._log_writer.lock.cancelled
        if not self._loaded_env.backend.rewindable or cancelled.is_set():
            return False

        def try_on_a_copy(args: Any) -> CallRecord:
            copy, session = Log(log.history.initial_state, log.entries), self._loaded_env.backend.start(self.case)
            try:
                execution = Execution(self._loaded_env, self.case, copy, lambda: session, hooks, cancelled)
                copy.add(execution.run(tool, args, {"at": 0}).entry)
                return copy.calls[-1]
            finally:
                session.close()
                copy.history.release()

        fault = FaultedCall(self._loaded_env, logged_evidence(self._log_writer), tool, sent, try_on_a_copy)
        # A try that was cut off looks like one that crashed.
        return fault.is_due_to_arguments() and not cancelled.is_set()

    def _add_message(self, role: str, text: str, *, late: bool = False) -> None:
        if not late:
            self._require_open()
        if not isinstance(text, str):
            raise TypeError(f"a message is a str, not a {type(text).__name__}")
        if len(text) > MESSAGE_CHARACTERS:
            raise EvalEnvError(f"the message is longer than the limit of {MESSAGE_CHARACTERS:,} characters")
        log = self._log_writer.log
        at = log.elapsed if late else self._log_writer.elapsed()
        log.add(Entry.of("message", {"at": at, "role": role, "text": storable(text)}))

    def _finish(self, reply: str | None, stopped: str | None, error: str | None) -> None:
        log_writer = self._log_writer
        # Whoever forgot the reply learns so from the audit, and must be able to give it then.
        if (
            log_writer.log.ending is not None
            and reply is not None
            and not log_writer.messages_seen
            and not (stopped or error)
        ):
            self._add_message("agent", reply, late=True)
            return
        self._require_open()
        if reply is not None:
            self._add_message("agent", reply)
        reasons = {"stopped": stopped, "error": error}
        given = {
            name: storable(str(text)[:ERROR_CHARACTERS]) or "no reason given"
            for name, text in reasons.items()
            if text is not None
        }
        log_writer.log.add(Entry.of("finish", {"at": log_writer.elapsed(), **given}))

    def _require_open(self) -> None:
        if self._log_writer.log.ending is not None:
            raise AttemptFinished(
                f"attempt {self.id} is finished\n  To go on from where it ended: mcp-evalenv attempt fork {self.id}"
            )


def start_attempt(loaded_env: LoadedEnvironment, case: str, options: AttemptOptions | None = None) -> Attempt:
    return Attempt(begin_log(loaded_env, case, options or AttemptOptions()))


def log_writer_of(attempt: Attempt) -> LogWriter:
    """For the hosts of attempts, which fork, abandon and hand them over. Readers use `view.AttemptView`."""
    return attempt._log_writer


def reference_calls(loaded_env: LoadedEnvironment, case: str) -> Sequence[CallRecord]:
    """Raises `Undecidable` if the reference does not run as written."""
    return _played_today(loaded_env, case).calls


def _played_today(loaded_env: LoadedEnvironment, case: str) -> RecordedReference:
    """An outside backend reads the real clock, so what it played yesterday may not hold."""
    known = loaded_env.reference_calls.get(case)
    if known is None or (known.days and known.days != days_at(time.time())):
        known = loaded_env.reference_calls[case] = _played(loaded_env, case, loaded_env.compiled.case(case).reference)
    return known


def play_reference(
    loaded_env: LoadedEnvironment, case: str, script: Sequence[ScriptStep] | None
) -> Sequence[CallRecord]:
    return _played(loaded_env, case, script).calls


def _played(loaded_env: LoadedEnvironment, case: str, script: Sequence[ScriptStep] | None) -> RecordedReference:
    if script is None:
        raise Undecidable("the case has no reference")
    days = None if loaded_env.backend.rewindable else days_at(time.time())
    try:
        first = _record_of(loaded_env, case, script)
    except UntrustedHandlers:
        if (
            script != loaded_env.compiled.case(case).reference
            or (recorded := loaded_env.recorded_reference(case)) is None
        ):
            raise
        return recorded
    calls = list(first.calls)
    # The spec's own backend has a frozen clock and seeded ids. Of any other, a second play shows what it makes up.
    if days and any(call.changes for call in calls):
        if may_hold_the_time(first):
            time.sleep(1)
        calls = marked_as_generated(first, _record_of(loaded_env, case, script))
    return RecordedReference.model_construct(calls=calls, days=days)


def _record_of(loaded_env: LoadedEnvironment, case: str, script: Sequence[ScriptStep]) -> Record:
    with start_attempt(loaded_env, case) as attempt:
        if surprises := play(attempt, script, unless_stated="ok"):
            raise Undecidable(f"the case's reference is broken: its {surprises[0]}")
        attempt.finish()
        return logged_evidence(attempt._log_writer).with_user_calls().record


def _needs_kept_reference(log_writer: LogWriter) -> bool:
    """Whether an audit would play the reference on an outside backend, which may be gone before the first one."""
    if log_writer.home is None or log_writer.loaded_env.backend.rewindable:
        return False
    goals = log_writer.loaded_env.compiled.case(log_writer.row.case_id).goal
    return any(part.like_reference for goal in goals for part in goal.walk())


def kept_reference(
    loaded_env: LoadedEnvironment, case: str, attempt: str, home: Home | None, days: tuple[int, int] | None = None
) -> RecordedReference:
    """The play for the attempts of these days, or else the latest. The backend may be gone, or give other dates."""
    if home is None or loaded_env.backend.rewindable:
        return _played_today(loaded_env, case)
    if not loaded_env.compiled.handlers.trusted:
        return loaded_env.recorded_reference(case, attempt) or _played_today(loaded_env, case)
    folder = references_of(home.path / "compiled" / loaded_env.compiled.id)
    name = loaded_env.compiled.recorded_reference(case).name
    path = folder / ("{}-{}-".format(*days or days_at(time.time())) + name)
    latest = max(folder.glob(f"*{name}"), default=path) if days is None or not path.exists() else path
    with suppress(OSError, ValueError):
        return RecordedReference.model_validate_json((path if days else latest).read_bytes())
    try:
        played = _played_today(loaded_env, case)
    except Undecidable:
        with suppress(OSError, ValueError):
            return RecordedReference.model_validate_json(latest.read_bytes())
        raise
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(played.model_dump_json().encode())
    return played


def _reference_for(log_writer: LogWriter) -> Sequence[CallRecord]:
    """As it was played on the day of the attempt's last write, if it was."""
    if log_writer.loaded_env.backend.rewindable:
        return reference_calls(log_writer.loaded_env, log_writer.row.case_id)
    log = log_writer.log
    writes = [at for call, at in zip(log.calls, log.times["call"], strict=True) if call.changes]
    days = days_at(log_writer.row.began + max(writes, default=0))
    kept = kept_reference(log_writer.loaded_env, log_writer.row.case_id, log_writer.row.id, log_writer.home, days)
    shifts = {own - other for own, other in zip(days, kept.days or days, strict=True)}
    if any(shifts) and (shifted := shifted_date(kept.calls, log.calls, shifts)):
        raise Undecidable(
            f"the reference was played on another day than the attempt, and its {shifted} may depend on that"
        )
    return kept.calls


def logged_evidence(
    log_writer: LogWriter, rules: Rules | None = None, reference: Callable[[], Sequence[CallRecord]] | None = None
) -> LogEvidence:
    log, loaded_env, case = log_writer.log, log_writer.loaded_env, log_writer.row.case_id
    ending = log.ending or FinishRecord()
    record = Record(
        attempt=log_writer.row.id,
        calls=tuple(log.calls),
        messages=tuple(log.messages),
        events=tuple(log.events),
        open=log.ending is None,
        messages_seen=log_writer.messages_seen,
        elapsed=log.elapsed,
        stopped=log.stopped or ending.stopped,
        error=ending.error,
        untracked=tuple(log.untracked),
        call_times=[log_writer.row.began + at for at in log.times["call"]],
        event_times=[log_writer.row.began + at for at in log.times["event"]],
        clock=log.history.initial_state.clock,
        waited=log.waited,
    )
    reference = reference or partial(_reference_for, log_writer)
    return LogEvidence(record, rules or loaded_env.compiled.rules(case), log, reference, loaded_env.compiled)
