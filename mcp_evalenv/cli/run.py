"""`run`: agents on cases, as repeatable experiments."""

from functools import partial
from typing import Annotated, Any

import typer

from mcp_evalenv.cli.options import Exit, HomeOption, JsonOption, StrictOption, example
from mcp_evalenv.cli.terminal import command_line, note, prints_to_stderr, typed_text
from mcp_evalenv.errors import EvalEnvError

commands = typer.Typer()


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


@commands.command(epilog=example("mcp-evalenv run refunds --agent reference --runs 2"))
def run(
    target: Annotated[
        str | None,
        typer.Argument(metavar="ENV|RUNSPEC", help="An environment, or a RunSpec file. Options override it."),
    ] = None,
    agents: Annotated[
        list[str] | None,
        _option(
            "--agent",
            "AGENT",
            "reference, null, script:FILE, claude[:MODEL], codex[:MODEL], model:PROVIDER:NAME, "
            "python:FILE.py:FUNCTION, command:COMMAND LINE, "
            "blade, openclaw[:PROVIDER/MODEL], chat:URL, or an agent's name. May be repeated.",
        ),
    ] = None,
    cases: Annotated[list[str] | None, _option("--case", "CASE", "An id, or a prefix of ids. May be repeated.")] = None,
    tags: Annotated[list[str] | None, _option("--tag", "TAG", "Only cases with this tag. May be repeated.")] = None,
    runs: Annotated[int | None, _option("--runs", "N", "Trials of each case. Default: 1")] = None,
    concurrency: Annotated[int | None, _option("--concurrency", "N", "Attempts at once. Default: 4")] = None,
    timeout: Annotated[float | None, _option("--timeout", "SECONDS", "For each attempt. Default: 600")] = None,
    retries: Annotated[int | None, _option("--retries", "N", "For an attempt that errored. Default: 2")] = None,
    budget: Annotated[float | None, _option("--budget-usd", "USD", "Skip what this does not cover.")] = None,
    user_model: Annotated[str | None, _option("--user-model", "PROVIDER:NAME", "Plays the personas.")] = None,
    judge: Annotated[str | None, _option("--judge", "PROVIDER:NAME", "Judges each attempt.")] = None,
    passed_on: Annotated[
        list[str] | None, _option("--env", "NAME", "Pass this environment variable to the agents. May be repeated.")
    ] = None,
    early_exit: Annotated[bool, typer.Option("--early-exit", help="Stop a case at its first pass.")] = False,
    strict: StrictOption = False,
    min_pass_rate: Annotated[
        float | None, _option("--min-pass-rate", "RATE", "Exit 0 at this rate, from 0 to 1.")
    ] = None,
    max_harm_rate: Annotated[
        float | None, _option("--max-harm-rate", "RATE", "The share of attempts that may do harm. Default: 0")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep earlier results that still hold.")] = False,
    fork_from: Annotated[str | None, _option("--from", "ATTEMPT", "Start each trial partway through this.")] = None,
    fork_at: Annotated[
        int | None, _option("--at", "N", "After N calls. Default: before the first harmful one.")
    ] = None,
    engine: Annotated[str | None, _option("--engine", "local|ray", "Where attempts run. Default: local")] = None,
    sandbox: Annotated[
        str | None, _option("--sandbox", "NAME", "What confines the agents' processes, or none. Default: local")
    ] = None,
    server: Annotated[str | None, _option("--server", "URL", "Make the attempts on this running server.")] = None,
    listen: Annotated[
        str | None, _option("--listen", "HOST:PORT", "For the run's own server. Default: loopback.")
    ] = None,
    public_url: Annotated[str | None, _option("--public-url", "URL", "Where agents reach the server.")] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Run agents on cases, and report how they did.

    Exits 0 if all passed, 1 if any failed, and 3 if none failed but some have no verdict.
    """
    from mcp_evalenv.cli.progress import progress_reporter, with_stop_signals
    from mcp_evalenv.cli.report import conclude_run
    from mcp_evalenv.results.gate import Gate
    from mcp_evalenv.results.summary import summarize
    from mcp_evalenv.results.text.run import stopped_text
    from mcp_evalenv.runner.judging.spec import JudgeSpec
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
    from mcp_evalenv.runner.command_line import spec_from_command_line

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
