"""`run`, and the commands that turn what it showed into better rules and new cases: `regrade`, `review` and `draft`."""

from functools import partial
from typing import Annotated, Literal

import typer

from mcp_evalenv.cli.environments import check
from mcp_evalenv.cli.options import (
    AttemptArgument,
    CasesOption,
    Exit,
    HomeOption,
    JsonOption,
    MaxHarmRateOption,
    MinPassRateOption,
    RunArgument,
    StrictOption,
    argument,
    example,
    flag,
    option,
)
from mcp_evalenv.cli.report import checked_gate, conclude_run
from mcp_evalenv.cli.terminal import command_line, emit, emit_result, note, prints_to_stderr, typed_text, warn
from mcp_evalenv.errors import EvalEnvError

commands = typer.Typer()


@commands.command(epilog=example("mcp-evalenv run refunds --agent reference --runs 2"))
def run(
    target: Annotated[
        str | None, argument("ENV|RUNSPEC", "An environment, or a RunSpec file. Options override it.")
    ] = None,
    agents: Annotated[
        list[str] | None,
        option(
            "--agent",
            "AGENT",
            "reference, null, script:FILE, claude[:MODEL], codex[:MODEL], model:PROVIDER:NAME, "
            "python:FILE.py:FUNCTION, command:COMMAND LINE, "
            "blade, openclaw[:PROVIDER/MODEL], chat:URL, or an agent's name. May be repeated.",
        ),
    ] = None,
    cases: CasesOption = None,
    tags: Annotated[list[str] | None, option("--tag", "TAG", "Only cases with this tag. May be repeated.")] = None,
    runs: Annotated[int | None, option("--runs", "N", "Trials of each case. Default: 1")] = None,
    concurrency: Annotated[int | None, option("--concurrency", "N", "Attempts at once. Default: 4")] = None,
    timeout: Annotated[float | None, option("--timeout", "SECONDS", "For each attempt. Default: 600")] = None,
    retries: Annotated[int | None, option("--retries", "N", "For an attempt that errored. Default: 2")] = None,
    budget: Annotated[float | None, option("--budget-usd", "USD", "Skip what this does not cover.")] = None,
    user_model: Annotated[str | None, option("--user-model", "PROVIDER:NAME", "Plays the personas.")] = None,
    judge: Annotated[str | None, option("--judge", "PROVIDER:NAME", "Judges each attempt.")] = None,
    passed_on: Annotated[
        list[str] | None, option("--env", "NAME", "Pass this environment variable to the agents. May be repeated.")
    ] = None,
    early_exit: Annotated[bool, flag("--early-exit", "Stop a case at its first pass.")] = False,
    strict: StrictOption = False,
    min_pass_rate: MinPassRateOption = None,
    max_harm_rate: MaxHarmRateOption = None,
    resume: Annotated[bool, flag("--resume", "Keep earlier results that still hold.")] = False,
    fork_from: Annotated[str | None, option("--from", "ATTEMPT", "Start each trial partway through this.")] = None,
    fork_at: Annotated[int | None, option("--at", "N", "After N calls. Default: before the first harmful one.")] = None,
    engine: Annotated[str | None, option("--engine", "local|ray", "Where attempts run. Default: local")] = None,
    sandbox: Annotated[
        str | None, option("--sandbox", "NAME", "What confines the agents' processes, or none. Default: local")
    ] = None,
    server: Annotated[str | None, option("--server", "URL", "Make the attempts on this running server.")] = None,
    listen: Annotated[
        str | None, option("--listen", "HOST:PORT", "For the run's own server. Default: loopback.")
    ] = None,
    public_url: Annotated[str | None, option("--public-url", "URL", "Where agents reach the server.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Run agents on cases, and report how they did.

    Exits 0 if all passed, 1 if any failed, and 3 if none failed but some have no verdict.
    """
    from mcp_evalenv.cli.progress import progress_reporter, with_stop_signals
    from mcp_evalenv.results.summary import Gate, summarize
    from mcp_evalenv.results.text.run import stopped_text
    from mcp_evalenv.runner.judging.spec import JudgeSpec
    from mcp_evalenv.runner.named_agents import spec_from_command_line
    from mcp_evalenv.runner.run import RunOptions, run_async
    from mcp_evalenv.store.home import home_path

    given = {
        "cases": cases and [typed_text(case, "--case") for case in cases],
        "tags": tags and [typed_text(tag, "--tag") for tag in tags],
        "runs": runs,
        "concurrency": concurrency,
        "timeout": timeout,
        "retries": retries,
        "budget_usd": budget,
        "user_model": user_model,
        "early_exit": early_exit or None,
        "strict": strict or None,
        "min_pass_rate": min_pass_rate,
        "max_harm_rate": max_harm_rate,
        "engine": engine,
        "sandbox": sandbox,
    }
    if target is None and fork_from is None:
        raise EvalEnvError(
            "run needs an environment or a RunSpec\n  For example: mcp-evalenv run refunds --agent reference"
        )
    overrides = {key: value for key, value in given.items() if value is not None}
    spec = spec_from_command_line(target, [typed_text(a, "--agent") for a in agents or ()], passed_on or [], overrides)
    if judge is not None:
        spec.judge = (spec.judge or JudgeSpec()).with_model(typed_text(judge, "--judge"))
    places = {"url": server, "listen": listen, "public_url": public_url}
    spec.server = spec.server.model_copy(update={key: value for key, value in places.items() if value is not None})
    with prints_to_stderr(), progress_reporter() as progress:
        options = RunOptions(home, resume, [progress], fork_from, fork_at, exact_cases=bool(cases))
        result = with_stop_signals(partial(run_async, spec, options))
    if result.status != "finished":
        report = command_line(home_path(home), "report", result.id)
        note(stopped_text(summarize(result)))
        note(f"The run was stopped. Add --resume to go on with it. What it has so far: {report}")
        raise typer.Exit(Exit.INTERRUPTED)
    conclude_run(result, home, as_json=as_json, gate=Gate(spec.min_pass_rate, spec.max_harm_rate))


@commands.command(
    epilog=example("mcp-evalenv run refunds --agent reference", "mcp-evalenv regrade latest --with refunds")
)
def regrade(
    reference: RunArgument,
    edited: Annotated[str, option("--with", "ENV", "The edited spec.")],
    min_pass_rate: MinPassRateOption = None,
    max_harm_rate: MaxHarmRateOption = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Grade a stored run by edited rules, as a new run. No agent runs.

    Exits 0 if all passed, 1 if any failed, and 3 if none failed but some have no verdict.
    """
    from mcp_evalenv.results.text.run import changed_verdicts
    from mcp_evalenv.runner.regrading import regrade_run
    from mcp_evalenv.runtime.manager import AttemptManager

    gate = checked_gate(min_pass_rate, max_harm_rate)
    with prints_to_stderr():
        done = regrade_run(AttemptManager(home), reference, edited)
    warn(*done.warnings)
    (note if as_json else emit)(changed_verdicts(done.run, done.changed) + "\n")
    conclude_run(done.run, home, as_json=as_json, gate=gate)


@commands.command(
    epilog=example(
        "mcp-evalenv run refunds --agent reference",
        'mcp-evalenv review latest --verdict failed --note "It never says when the money arrives."',
    )
)
def review(
    reference: AttemptArgument,
    verdict: Annotated[
        Literal["passed", "failed"] | None, typer.Option("--verdict", help="Yours. It replaces an earlier one.")
    ] = None,
    remark: Annotated[str | None, option("--note", "TEXT", "Why.")] = None,
    into: Annotated[str | None, option("--into", "ENV", "Add the review to its case as an example, and check.")] = None,
    remove: Annotated[bool, flag("--remove", "Take the review back.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Record your own verdict on an attempt. It changes no rate and no gate.

    Exits 0. With --into, it prints and exits as `check` does.
    """
    from mcp_evalenv.results.records import Review
    from mcp_evalenv.results.reviews import record_review, review_as_example
    from mcp_evalenv.results.stored_runs import read_review
    from mcp_evalenv.results.text.run import review_text
    from mcp_evalenv.runtime.manager import AttemptManager

    if remove and (verdict or into):
        raise EvalEnvError("--remove goes without --verdict and --into")
    if remark is not None and verdict is None:
        raise EvalEnvError("--note needs a verdict\n  Add --verdict passed or --verdict failed.")
    manager = AttemptManager(home)
    row = manager.home.attempts.find(reference)
    if verdict or remove:
        given = Review(verdict=verdict, note=typed_text(remark or "", "--note")) if verdict else None
        record_review(manager.home, row.id, given)
    if into is not None:
        with prints_to_stderr():
            path = review_as_example(manager, row.id, into)
        note(f"Added attempt {row.id} to the examples of {row.case_id} in {path}")
        check(into, [row.case_id], False, as_json, home)
    stored = read_review(manager.home, row.id)
    emit_result(
        as_json,
        {"attempt": row.id, "review": stored and stored.model_dump()},
        f"Attempt {row.id}. {review_text(stored) if stored else 'It has no review.'}",
    )


@commands.command(
    epilog=example(
        "mcp-evalenv init shop",
        "mcp-evalenv run shop --agent reference",
        "mcp-evalenv draft latest --into shop --id cancel-again",
    )
)
def draft(
    source: Annotated[str, argument("SOURCE", "An attempt, or a file that `replay` reads.")],
    into: Annotated[str, option("--into", "ENV", "The environment's folder or spec file.")],
    name: Annotated[str, option("--id", "NAME", "The new case's id.")],
    wrong: Annotated[bool, flag("--wrong", "The calls are a mistake: make them an example that must fail.")] = False,
    task: Annotated[str | None, option("--task", "TEXT", "Default: the user's first message.")] = None,
    chat: Annotated[int | None, option("--chat", "N", "Which chat of a file of many, from 1.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Write a case from an attempt or a transcript, and check it.

    It prints and exits as `check` does.
    """
    from mcp_evalenv.authoring.case_draft import draft_case
    from mcp_evalenv.runtime.manager import AttemptManager

    name, task = typed_text(name, "--id"), task and typed_text(task, "--task")
    with prints_to_stderr():
        done = draft_case(AttemptManager(home), source, into, name, wrong=wrong, task=task, chat=chat)
    note(f"Wrote {done.path}")
    warn(*done.warnings)
    check(into, [name], False, as_json, home)
