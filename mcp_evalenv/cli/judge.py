"""`judge` and `judge-check`: a second opinion beside the audit, and how far to trust it."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer

from mcp_evalenv.cli.options import (
    EXIT_OF_VERDICT,
    EnvArgument,
    Exit,
    HomeOption,
    JsonOption,
    StrictOption,
    argument,
    example,
    flag,
    option,
)
from mcp_evalenv.cli.report import print_report
from mcp_evalenv.cli.terminal import (
    emit,
    emit_json,
    emit_json_text,
    note,
    prints_to_stderr,
    typed_text,
    warn,
)
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from mcp_evalenv.runner.judging.spec import JudgeSpec
    from mcp_evalenv.runner.judging.stored import JudgedAttempt

commands = typer.Typer()


ModelOption = Annotated[str | None, option("--model", "PROVIDER:NAME", "A model as the judge.")]
AgentOption = Annotated[str | None, option("--agent", "AGENT", "An agent as the judge: claude, codex, blade, …")]
ModeOption = Annotated[
    Literal["auto", "inline", "tools"] | None,
    typer.Option("--mode", help="How a model gets the evidence. Default: auto"),
]
PromptOption = Annotated[str | None, option("--prompt", "FILE", "Your own prompt template.")]
EnvOption = Annotated[list[str] | None, option("--env", "NAME", "Pass this variable to the agent. May be repeated.")]
SandboxOption = Annotated[str | None, option("--sandbox", "NAME", "What confines the agent, or none. Default: local")]
ListenOption = Annotated[str | None, option("--listen", "HOST:PORT", "Where to serve an agent the evidence.")]
PublicUrlOption = Annotated[str | None, option("--public-url", "URL", "Where the agent reaches that address.")]
ConcurrencyOption = Annotated[int, option("--concurrency", "N", "Judgments at once.", min=1)]


@commands.command(
    epilog=example("mcp-evalenv judge latest --model anthropic:NAME", "mcp-evalenv judge latest --run --agent claude")
)
def judge(
    target: Annotated[str, argument("ATTEMPT|RUN", "An id, a unique prefix of one, or `latest`: an attempt.")],
    model: ModelOption = None,
    agent: AgentOption = None,
    mode: ModeOption = None,
    prompt: PromptOption = None,
    false_claims: Annotated[
        Literal["fail", "report"],
        typer.Option("--false-claims", help="Whether a false claim fails the result, or is only listed."),
    ] = "fail",
    no_attachments: Annotated[bool, flag("--no-attachments", "Leave the attempt's images and PDFs out.")] = False,
    is_run: Annotated[bool, flag("--run", "It is a run, as in `latest --run`.")] = False,
    force: Annotated[bool, flag("--force", "Judge again, even if nothing has changed.")] = False,
    concurrency: ConcurrencyOption = 4,
    budget: Annotated[
        float | None, option("--budget-usd", "USD", "For a run. Default: what is left of its own.", min=0)
    ] = None,
    passed_on: EnvOption = None,
    sandbox: SandboxOption = None,
    listen: ListenOption = None,
    public_url: PublicUrlOption = None,
    strict: StrictOption = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Have a model or an agent judge an attempt, or a whole run. It explains each attempt and scores its rubric.

    Exits by the audit, false claims and the rubric's gates: 0 passed, 1 failed, 3 errored. An errored judgment is 3.
    """
    from mcp_evalenv.cli.progress import until_signalled
    from mcp_evalenv.results.stored_runs import read_run
    from mcp_evalenv.results.summary import summarize
    from mcp_evalenv.runner.judging.stored import find_target, judge_attempt, judge_run
    from mcp_evalenv.runtime.manager import AttemptManager
    from mcp_evalenv.store.runs import RunRow

    spec = _judge_spec(model, agent, mode, prompt, passed_on, sandbox, listen, public_url)
    manager = AttemptManager(home)
    spec = spec.model_copy(update={"false_claims": false_claims} | ({"attachments": False} if no_attachments else {}))
    row = find_target(manager.home, typed_text(target, "ATTEMPT|RUN"), only_runs=is_run)
    if not isinstance(row, RunRow):
        if budget is not None:
            raise EvalEnvError(
                f"--budget-usd is for a run, and {row.id} is an attempt\n  For the latest run add --run."
            )
        with prints_to_stderr():
            judged = until_signalled(partial(judge_attempt, manager, row, spec, strict=strict, force=force))
        _conclude_attempt(judged, as_json)
    if strict:
        raise EvalEnvError("--strict is for an attempt\n  A run is judged as strictly as it was made.")
    with prints_to_stderr():
        work = partial(judge_run, manager, row, spec, note, concurrency=concurrency, budget_usd=budget, force=force)
        sources = until_signalled(work)
    if sources is None:
        note("The judge was stopped. Its finished judgments are kept, and the same command goes on with the rest.")
        raise typer.Exit(Exit.INTERRUPTED)
    report = summarize(read_run(manager.home, row))
    print_report(report, home, as_json)
    has_gaps = sources["unaffordable"] or (report.judge and report.judge.errored)
    raise typer.Exit(Exit.ERRORED if has_gaps and report.verdict == "passed" else EXIT_OF_VERDICT[report.verdict])


def _conclude_attempt(judged: "JudgedAttempt | None", as_json: bool) -> NoReturn:
    from mcp_evalenv.results.text.judge import judgment_text

    if judged is None:
        raise typer.Exit(Exit.INTERRUPTED)
    warn(*judged.judgment.warnings)
    if as_json:
        emit_json(judged.document())
    else:
        emit(judgment_text(judged.audit, judged.judgment, judged.combined, cached=judged.cached))
    raise typer.Exit(Exit.ERRORED if judged.judgment.status == "errored" else EXIT_OF_VERDICT[judged.combined.verdict])


@commands.command("judge-check", epilog=example("mcp-evalenv judge-check refunds --model anthropic:NAME --limit 20"))
def judge_check(
    environment: EnvArgument,
    model: ModelOption = None,
    agent: AgentOption = None,
    mode: ModeOption = None,
    prompt: PromptOption = None,
    cases: Annotated[list[str] | None, option("--case", "CASE", "Only this case. May be repeated.")] = None,
    limit: Annotated[int, option("--limit", "N", "The most judgments to pay for.", min=2)] = 40,
    seed: Annotated[int, option("--seed", "N", "Chooses the sample.")] = 0,
    concurrency: ConcurrencyOption = 4,
    passed_on: EnvOption = None,
    sandbox: SandboxOption = None,
    listen: ListenOption = None,
    public_url: PublicUrlOption = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Measure a judge on right and wrong solutions. The audit's verdict is hidden from it.

    Exits 0, or 3 if every judgment errored.
    """
    from mcp_evalenv.cli.progress import until_signalled
    from mcp_evalenv.results.judge_check import judge_check_text
    from mcp_evalenv.runner.judging.check import JudgeChecker
    from mcp_evalenv.runtime.manager import AttemptManager

    spec = _judge_spec(model, agent, mode, prompt, passed_on, sandbox, listen, public_url)
    manager = AttemptManager(home)
    with prints_to_stderr():
        checker = JudgeChecker(manager.load(environment), manager.home, seed, note)
        until_signalled(partial(checker.run, spec, [typed_text(c, "--case") for c in cases or ()], limit, concurrency))
    check = checker.report()
    if as_json:
        emit_json_text(check.model_dump_json(indent=2))
    else:
        emit(judge_check_text(check))
    if not 0 < check.planned == len(check.solutions):
        raise typer.Exit(Exit.INTERRUPTED)
    raise typer.Exit(Exit.OK if check.agreement.of else Exit.ERRORED)


def _judge_spec(
    model: str | None,
    agent: str | None,
    mode: str | None,
    prompt: str | None,
    passed_on: list[str] | None,
    sandbox: str | None,
    listen: str | None,
    public_url: str | None,
) -> "JudgeSpec":
    from pydantic import ValidationError

    from evalenv_judge.prompts import TemplateError, check_template, with_absolute_paths
    from mcp_evalenv.runner.judging.spec import JudgeSpec
    from mcp_evalenv.spec.text_files import read_text

    if model is not None and agent is not None:
        raise EvalEnvError("--model and --agent each name a judge\n  Give one of them.")
    if agent is not None and mode == "inline":
        raise EvalEnvError("--mode inline is for a model\n  An agent always works with the evidence tools.")
    if passed_on and agent is None:
        raise EvalEnvError("--env goes only with --agent")
    if sandbox and agent is None:
        raise EvalEnvError("--sandbox goes only with --agent")
    given: dict[str, Any] = {"model": model and typed_text(model, "--model"), "mode": mode}
    if agent is not None:
        given = {"agent": {"use": typed_text(agent, "--agent"), "env": passed_on or []}}
        given["agent"] |= {"sandbox": sandbox} if sandbox else {}
    if prompt is not None:
        given["prompt"] = with_absolute_paths(read_text(Path(prompt)), Path(prompt).parent)
        try:
            check_template(given["prompt"])
        except TemplateError as error:
            raise EvalEnvError(f"{prompt}: " + str(error).replace("\n", "\n  ")) from None
    given |= {"listen": listen, "public_url": public_url}
    try:
        return JudgeSpec.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = f"--{first['loc'][0]} ".replace("_", "-") if first["loc"] else ""
        raise EvalEnvError(flag + first["msg"].removeprefix("Value error, ").replace("\n", "\n  ")) from None
