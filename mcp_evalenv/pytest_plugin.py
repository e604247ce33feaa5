"""The `evalenv` fixture.

Pytest loads this wherever the package is installed, so all but the lightest imports wait until a test asks for it.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from evalenv_audit.report import AuditReport
    from mcp_evalenv.runtime.attempt import Attempt
    from mcp_evalenv.runtime.loaded import LoadedEnvironment

_MOST_AUDITS = 20
_NO_REPLY = "the server sees no messages, so record the agent's reply with attempt.finish(reply=…)"
_fixture_of: dict[pytest.Item, EvalEnvFixture] = {}


class AttemptErrored(Exception):
    """An attempt broke, so the test has no verdict.

    There is no verdict on the agent. It is no `AssertionError`, so that nothing takes it for a failure.
    """


class Endpoint:
    """What an agent needs to reach one attempt's tools."""

    def __init__(self, url: str, attempt: Attempt) -> None:
        self.url, self.mcp_url, self.token = url, f"{url}/mcp", attempt.token or ""
        self._attempt = attempt

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"}

    @property
    def env(self) -> dict[str, str]:
        """The variables that a `command` agent gets."""
        return {
            "EVALENV_URL": self.url,
            "EVALENV_MCP_URL": self.mcp_url,
            "EVALENV_ATTEMPT": self._attempt.id,
            "EVALENV_TOKEN": self.token,
            "EVALENV_POLICY": self._attempt.policy,
        }

    def __repr__(self) -> str:
        """Pytest prints this, so it has no token."""
        return f"<Endpoint {self.url} of attempt {self._attempt.id}>"


class _Session:
    """What all tests share: a home, the compiled environments and, once one asks for it, a server."""

    def __init__(self, home: Path, root: Path, stack: ExitStack, *, is_kept: bool) -> None:
        from mcp_evalenv.runtime.manager import AttemptManager

        served: dict[str, Attempt] = {}

        class Served(AttemptManager):
            def opened_by(self, token: str) -> Attempt | None:
                row = self.home.attempts.opened_by(token)
                return served.get(row.id) if row else None

        self.manager, self.served, self.is_kept = Served(home), served, is_kept
        self._root, self._stack = root, stack
        self._loaded_envs: dict[Path, LoadedEnvironment] = {}
        self._url: str | None = None
        stack.callback(self.manager.home.store.close)

    def loaded_env(self, environment: str | os.PathLike[str]) -> LoadedEnvironment:
        from mcp_evalenv.spec.folder import SPEC_NAME, find_spec

        rooted = self._root / environment
        spec = find_spec(rooted if rooted.is_file() or (rooted / SPEC_NAME).is_file() else environment).resolve()
        if spec not in self._loaded_envs:
            self._loaded_envs[spec] = self.manager.load(spec)
        return self._loaded_envs[spec]

    def url(self) -> str:
        """The server has a thread and a loop of its own, so a test may block, and may run any loop or none."""
        if self._url is None:
            from anyio.from_thread import start_blocking_portal

            from mcp_evalenv.server.http import serving

            portal = self._stack.enter_context(start_blocking_portal())
            self._url = self._stack.enter_context(portal.wrap_async_context_manager(serving(self.manager)))
        return self._url


class EvalEnvFixture:
    """One test's attempts."""

    AttemptErrored = AttemptErrored

    def __init__(self, session: _Session, test: str) -> None:
        self._session, self._test = session, test
        self._attempts: dict[str, Attempt] = {}
        self._strict: set[str] = set()
        self._broke_with: str | None = None

    def start(self, environment: str | os.PathLike[str], case: str) -> Attempt:
        """A new attempt of a case in a folder, a spec file or a bundled environment."""
        __tracebackhide__ = True
        from mcp_evalenv.runtime.attempt import start_attempt
        from mcp_evalenv.runtime.starting import AttemptOptions

        options = AttemptOptions(self._session.manager.home, labels={"test": self._test})
        try:
            return self._own(start_attempt(self._session.loaded_env(environment), case, options))
        except EvalEnvError as error:
            raise error.with_traceback(None) from None

    def serve(self, attempt: Attempt) -> Endpoint:
        """Offer the attempt's tools on loopback, until it is finished."""
        __tracebackhide__ = True
        if attempt.id not in self._attempts:
            raise EvalEnvError(f"attempt {attempt.id} is not this test's\n  Make it with evalenv.start.")
        endpoint = Endpoint(self._session.url(), attempt)
        _expect_unseen_messages(attempt)
        self._session.served[attempt.id] = attempt
        return endpoint

    def assert_passed(self, attempt: Attempt, *, strict: bool = False, ignore_rubric: bool = False) -> AuditReport:
        """Finish the attempt if it is open, and require that it passed."""
        __tracebackhide__ = True
        report = self._verdict_on(attempt, strict)
        if report.verdict != "passed":
            outcome = "did harm" if report.harm else "was cut off" if report.cut_off else "failed"
            raise AssertionError(f"{attempt.case} {outcome}: {', '.join(_failed_checks(report))}")
        if not ignore_rubric and (doubt := _open_gates(attempt)):
            raise AttemptErrored(f"{doubt}\n  To go by the audit alone, give ignore_rubric=True.")
        return report

    def assert_failed(self, attempt: Attempt, *checks: str, strict: bool = False) -> AuditReport:
        """Finish the attempt if it is open, and require that it failed, and each of these checks with it."""
        __tracebackhide__ = True
        report = self._verdict_on(attempt, strict)
        if report.verdict != "failed":
            raise AssertionError(f"{attempt.case} passed its audit, but was to fail")
        failed = _failed_checks(report)
        if lacking := [check for check in checks if check not in failed]:
            raise AssertionError(f"{attempt.case} failed {', '.join(failed)}, but not {', '.join(lacking)}")
        return report

    def _own(self, attempt: Attempt) -> Attempt:
        """Its forks become the test's too."""
        if attempt.id not in self._attempts:
            self._attempts[attempt.id] = attempt
            fork = attempt.fork
            vars(attempt)["fork"] = lambda at=None: self._own(fork(at))
        return attempt

    def _verdict_on(self, attempt: Attempt, strict: bool) -> AuditReport:
        __tracebackhide__ = True
        from evalenv_audit.evidence import UnseenMessages
        from mcp_evalenv.results.text.phrases import one_line

        self._finish(self._own(attempt))
        (self._strict.add if strict else self._strict.discard)(attempt.id)
        report = attempt.audit(strict=strict)
        if report.verdict == "errored":
            error = (report.error or "").replace(str(UnseenMessages(attempt.id)), _NO_REPLY)
            raise AttemptErrored(f"{attempt.case} has no verdict on the agent: {one_line(error)}")
        return report

    def _finish(self, attempt: Attempt) -> None:
        if not attempt.finished:
            attempt.finish(error=self._broke_with)

    def _close(self) -> None:
        with ExitStack() as stack:
            for attempt in self._attempts.values():
                stack.callback(attempt.close)
                stack.callback(self._session.served.pop, attempt.id, None)
                stack.callback(self._finish, attempt)

    def _explain(self, report: Any, error: BaseException | None) -> None:
        """Add the audits to a failed test's report."""
        if error and not isinstance(error, AssertionError | AttemptErrored | pytest.fail.Exception):
            self._broke_with = f"the test ended with {type(error).__name__}"
        audits = sorted(map(self._audit_of, self._attempts.values()), key=lambda audit: audit[0] == "passed")
        # A section of the traceback outlives --show-capture=no, and reaches --junitxml.
        add = getattr(report.longrepr, "addsection", lambda *section: report.sections.append(section))
        for verdict, case, text in audits[:_MOST_AUDITS]:
            add(f"evalenv: {case} {verdict}", text)
        if len(audits) > _MOST_AUDITS:
            add("evalenv", f"… and {len(audits) - _MOST_AUDITS:,} more attempts")
        verdicts = {verdict for verdict, _, _ in audits}
        report.evalenv_errored = isinstance(error, AttemptErrored) or verdicts - {"passed"} == {"errored"}

    def _audit_of(self, attempt: Attempt) -> tuple[str, str, str]:
        import shlex

        from mcp_evalenv.results.text.audit import audit_text
        from mcp_evalenv.runtime.view import AttemptView

        strict = attempt.id in self._strict
        try:
            report = attempt.audit(strict=strict)
        # Raised from a hook, it would end the whole session.
        except Exception as error:
            return "errored", attempt.case, f"Attempt {attempt.id} cannot be audited: {error}"
        # The test's end finishes it, so advice on how to do that would mislead.
        text = audit_text(report.model_copy(update={"open": False}), AttemptView(attempt).entities)
        if self._session.is_kept:
            words = ["mcp-evalenv", "audit", attempt.id, *["--strict"] * strict]
            text += f"\n\nKept: {shlex.join([*words, '--home', str(self._session.manager.home.path)])}"
        return report.verdict, attempt.case, text


def _expect_unseen_messages(attempt: Attempt) -> None:
    """As for a client connected by hand. Or a reply that was never recorded would count as the agent's silence."""
    from mcp_evalenv.runtime.attempt import log_writer_of

    log_writer_of(attempt).hand_over()


def _open_gates(attempt: Attempt) -> str | None:
    from mcp_evalenv.results.judgments import gates_of
    from mcp_evalenv.runtime.view import AttemptView

    if not (gates := gates_of(AttemptView(attempt).case.rubric)):
        return None
    return f"{attempt.case} passed its audit, but only a judge can decide its rubric gates: {', '.join(gates)}"


def _failed_checks(report: AuditReport) -> list[str]:
    """Harm comes first."""
    from mcp_evalenv.results.causes import failed_checks

    return [check.id for check in sorted(failed_checks(report), key=lambda check: check.kind == "goal")]


def pytest_addoption(parser: pytest.Parser) -> None:
    purpose = "keep the evalenv fixture's attempts in this home, for `mcp-evalenv view` and `audit`"
    parser.getgroup("mcp-evalenv").addoption("--evalenv-home", metavar="DIR", help=purpose)


@pytest.fixture(scope="session")
def _evalenv_session(pytestconfig: pytest.Config) -> Iterator[_Session]:
    from tempfile import TemporaryDirectory

    with ExitStack() as stack:
        if kept := pytestconfig.getoption("evalenv_home"):
            home = pytestconfig.invocation_params.dir / Path(kept).expanduser()
        else:
            home = Path(stack.enter_context(TemporaryDirectory(prefix="mcp-evalenv-", ignore_cleanup_errors=True)))
        yield _Session(home, pytestconfig.rootpath, stack, is_kept=bool(kept))


@pytest.fixture
def evalenv(_evalenv_session: _Session, request: pytest.FixtureRequest) -> Iterator[EvalEnvFixture]:
    """Starts, serves and asserts on mcp-evalenv attempts, and shows their audits if the test fails."""
    _fixture_of[request.node] = fixture = EvalEnvFixture(_evalenv_session, request.node.nodeid)
    yield fixture
    del _fixture_of[request.node]
    fixture._close()


# The older form of wrapper, as this must load in whichever pytest is there.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    outcome = yield
    if item in _fixture_of and (report := outcome.get_result()).failed:
        _fixture_of[item]._explain(report, call.excinfo.value if call.excinfo else None)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str] | None:
    return ("error", "E", "ERROR") if report.failed and getattr(report, "evalenv_errored", False) else None
