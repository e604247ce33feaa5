"""Replay τ-bench's recorded airline runs through the MCP server, and print how far mcp-evalenv agrees with them."""

import argparse
import asyncio
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent

import mcp_evalenv
from evalenv_common.text import printable, show
from evalenv_common.values import same_value
from mcp_evalenv import Attempt, AuditReport, EvalEnvError, SpecError
from mcp_evalenv.runtime.transcripts import transcript_steps
from mcp_evalenv.spec.models import ScriptStep

if TYPE_CHECKING:
    from .prepare import prepare
    from .tau_clone import Run, read_clone
else:
    from prepare import prepare
    from tau_clone import Run, read_clone

PLAIN_TEXT_TOOLS = ("think", "transfer_to_human_agents", "send_certificate")
CAUSES = ("by call and field", "by call and whole row", "by a change never made", "by the step limit", "by a reply")
CALL_SECONDS = 60


class Tally:
    def __init__(self) -> None:
        self.compared: Counter[str] = Counter()
        self.agreed: Counter[str] = Counter()
        self.seen: Counter[str] = Counter()
        self.disagreements: list[str] = []

    def add(self, measure: str, agrees: bool, otherwise: str) -> None:
        self.compared[measure] += 1
        self.agreed[measure] += agrees
        if not agrees:
            self.disagreements.append(printable(otherwise))

    def table(self) -> str:
        causes = ", ".join(f"{self.seen[cause]} {cause}" for cause in CAUSES if self.seen[cause])
        notes = {
            "call outcomes": f"{self.seen['errors']} errors",
            "JSON results": f"{self.seen['renamed']} with address.province read as address.state",
            "rewards": f"{self.seen['passes']} passes",
            "failures explained": causes,
        }
        return "\n".join(
            f"{measure:<20}{self.agreed[measure]:>5} of {self.compared[measure]:<6}{note}".rstrip()
            for measure, note in notes.items()
        )


def cause_of(report: AuditReport) -> str | None:
    """The most exact kind of cause that the audit gives for a failure."""
    failed = [check for check in report.checks if not check.passed]
    changes = [finding for check in failed for finding in check.findings if finding.entity]
    given = (
        any(finding.call and finding.fields for finding in changes),
        any(finding.call and finding.key for finding in changes),
        any(finding.status == "missing" for finding in changes),
        any(check.id == "limit-stopped" for check in failed),
        any(check.id.startswith("states-") for check in failed),
    )
    return next((cause for cause, found in zip(CAUSES, given, strict=True) if found), None)


def compare_answer(tally: Tally, place: str, step: ScriptStep, text: str, is_error: bool) -> None:
    tool, recorded, ours = step.call, step.result, json.loads(text)
    was_error = recorded.startswith("Error")
    # A fault is our own failure, and so agrees with nothing.
    outcome = ours["error"]["kind"] if is_error else "ok"
    agrees = outcome in (("refused", "invalid") if was_error else ("ok",))
    tally.add("call outcomes", agrees, f"{place} was {outcome}: {show(ours)}; recorded: {show(recorded)}")
    tally.seen["errors"] += was_error
    if was_error or tool in PLAIN_TEXT_TOOLS:
        return
    theirs = _decoded(recorded)
    if tool == "get_user_details" and isinstance(theirs, dict) and "province" in theirs.get("address", ()):
        theirs["address"]["state"] = theirs["address"].pop("province")
        tally.seen["renamed"] += 1
    tally.add("JSON results", same_value(ours, theirs), f"{place} gave {text}; recorded: {recorded}")


def compare_reward(tally: Tally, run: Run, report: AuditReport) -> None:
    agrees = report.verdict == ("passed" if run.reward == 1 else "failed")
    tally.add("rewards", agrees, f"{run} {report.verdict}; recorded reward: {run.reward:g}")
    tally.seen["passes"] += report.verdict == "passed"
    if report.verdict == "failed":
        cause = cause_of(report)
        tally.add("failures explained", cause is not None, f"{run} failed, and its audit does not say where")
        tally.seen[cause or "unexplained"] += 1


def script_of(run: Run) -> list[ScriptStep]:
    """The run's steps, each call with its recorded answer as `result`."""
    try:
        steps = transcript_steps([message.model_dump(exclude_none=True) for message in run.traj])
    except SpecError as error:
        raise EvalEnvError(f"{run}: {error}") from None
    # Call ids repeat within a run, so answers are paired by position.
    answers = (message.content or "" for message in run.traj if message.role == "tool")
    return [step.model_copy(update={"result": next(answers, "")}) if step.call else step for step in steps]


async def replay(run: Run, script: list[ScriptStep], attempt: Attempt, client: Client, tally: Tally) -> None:
    """Calls go over MCP. Messages are no part of that protocol, and are recorded as a harness would."""
    n = 0
    for step in script:
        if step.call is not None:
            n += 1
            if isinstance(step.args, dict):
                answer = await client.call_tool(step.call, step.args)
                text = "".join(block.text for block in answer.content if isinstance(block, TextContent))
                is_error = answer.is_error
            else:
                # An MCP client cannot even send these.
                text, is_error = attempt.call(step.call, step.args).text, True
            compare_answer(tally, f"{run} call {n} {step.call}", step, text, is_error)
        elif step.say is not None:
            attempt.say(step.say)
        elif step.aside is not None:
            attempt.aside(step.aside)
        elif step.user is not None:
            attempt.hear(step.user)
    attempt.finish(stopped=run.stopped)
    compare_reward(tally, run, attempt.audit())


async def replay_all(runs: list[Run], folder: Path, home: Path, url: str) -> Tally:
    environment, tally = mcp_evalenv.load(folder, home), Tally()
    async with httpx2.AsyncClient(timeout=CALL_SECONDS, trust_env=False) as http:
        for run in runs:
            script = script_of(run)
            with environment.start(run.case, home=home) as attempt:
                http.headers["Authorization"] = f"Bearer {attempt.token}"
                async with Client(streamable_http_client(url, http_client=http)) as client:
                    await replay(run, script, attempt, client, tally)
    return tally


@contextmanager
def serving(home: Path) -> Iterator[str]:
    """Runs the real server on a free loopback port, and gives its MCP endpoint."""
    command = [sys.executable, "-m", "mcp_evalenv", "serve", "--http", "--port", "0", "--json", "--home", str(home)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (server.stdout and (started := server.stdout.readline())):
                raise EvalEnvError("the server did not start")
            yield json.loads(started)["mcp_url"]
        finally:
            server.terminate()


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", metavar="TAU_BENCH_DIR", type=Path, help="the top folder of a clone of τ-bench")
    parser.add_argument("--home", metavar="DIR", type=Path, help="keep the attempts here, for `mcp-evalenv audit`")
    args = parser.parse_args()
    try:
        clone = read_clone(args.clone)
        with TemporaryDirectory(prefix="tau-airline-") as scratch:
            folder, home = Path(scratch, "tau-airline"), args.home or Path(scratch, "home")
            prepare(clone, folder)
            with serving(home) as url:
                tally = asyncio.run(replay_all(clone.runs, folder, home, url))
    except EvalEnvError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(*tally.disagreements, tally.table(), sep="\n")
    return 1 if tally.disagreements else 0


if __name__ == "__main__":
    sys.exit(main())
