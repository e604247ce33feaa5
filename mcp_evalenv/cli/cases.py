"""`regrade`, `review` and `draft`: from what a run showed to better rules and new cases."""

from enum import StrEnum
from typing import Annotated

import typer

from mcp_evalenv.cli.options import AttemptArgument, HomeOption, JsonOption, example
from mcp_evalenv.cli.terminal import emit, emit_json, harmless, note, prints_to_stderr, typed_text
from mcp_evalenv.errors import EvalEnvError

commands = typer.Typer()


class ReviewVerdict(StrEnum):
    """What a person may say of an attempt."""

    PASSED = "passed"
    FAILED = "failed"


@commands.command(
    epilog=example("mcp-evalenv run refunds --agent reference", "mcp-evalenv regrade latest --with refunds")
)
def regrade(
    run: Annotated[str, typer.Argument(metavar="RUN", help="An id, a unique prefix of one, or `latest`.")],
    edited: Annotated[str, typer.Option("--with", metavar="ENV", help="The edited spec.")],
    min_pass_rate: Annotated[
        float | None, typer.Option("--min-pass-rate", metavar="RATE", help="Exit 0 at this rate, from 0 to 1.")
    ] = None,
    max_harm_rate: Annotated[
        float, typer.Option("--max-harm-rate", metavar="RATE", help="The share of attempts that may do harm.")
    ] = 0,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Grade a stored run by edited rules, as a new run. No agent runs.

    Exits 0 if all passed, 1 if any failed, and 3 if none failed but some have no verdict.
    """
    from mcp_evalenv.cli.report import checked_gate, conclude_run
    from mcp_evalenv.results.text.run import changed_verdicts
    from mcp_evalenv.runner.regrading import regrade_run
    from mcp_evalenv.runtime.manager import AttemptManager

    gate = checked_gate(min_pass_rate, max_harm_rate)
    with prints_to_stderr():
        done = regrade_run(AttemptManager(home), run, edited)
    for warning in done.warnings:
        note(f"warning: {warning}")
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
        ReviewVerdict | None, typer.Option("--verdict", help="Yours. It replaces an earlier one.")
    ] = None,
    remark: Annotated[str | None, typer.Option("--note", metavar="TEXT", help="Why.")] = None,
    into: Annotated[
        str | None, typer.Option("--into", metavar="ENV", help="Add the review to its case as an example, and check.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the review back.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Record your own verdict on an attempt. It changes no rate and no gate.

    Exits 0. With --into, it prints and exits as `check` does.
    """
    from mcp_evalenv.cli.check import check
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
        given = Review(verdict=verdict.value, note=typed_text(remark or "", "--note")) if verdict else None
        record_review(manager.home, row.id, given)
    if into is not None:
        with prints_to_stderr():
            path = review_as_example(manager, row.id, into)
        note(f"Added attempt {row.id} to the examples of {row.case_id} in {path}")
        check(into, [row.case_id], False, as_json, home)
    stored = read_review(manager.home, row.id)
    if as_json:
        emit_json({"attempt": row.id, "review": stored and stored.model_dump()})
    else:
        emit(harmless(f"Attempt {row.id}. {review_text(stored) if stored else 'It has no review.'}"))


@commands.command(
    epilog=example(
        "mcp-evalenv init shop",
        "mcp-evalenv run shop --agent reference",
        "mcp-evalenv draft latest --into shop --id cancel-again",
    )
)
def draft(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="An attempt, or a file that `replay` reads.")],
    into: Annotated[str, typer.Option("--into", metavar="ENV", help="The environment's folder or spec file.")],
    name: Annotated[str, typer.Option("--id", metavar="NAME", help="The new case's id.")],
    wrong: Annotated[
        bool, typer.Option("--wrong", help="The calls are a mistake: make them an example that must fail.")
    ] = False,
    task: Annotated[
        str | None, typer.Option("--task", metavar="TEXT", help="Default: the user's first message.")
    ] = None,
    chat: Annotated[
        int | None, typer.Option("--chat", metavar="N", help="Which chat of a file of many, from 1.")
    ] = None,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Write a new case from an attempt or a transcript, and check it.

    It prints and exits as `check` does.
    """
    from mcp_evalenv.authoring.case_draft import draft_case
    from mcp_evalenv.cli.check import check
    from mcp_evalenv.runtime.manager import AttemptManager

    name, task = typed_text(name, "--id"), task and typed_text(task, "--task")
    with prints_to_stderr():
        done = draft_case(AttemptManager(home), source, into, name, wrong=wrong, task=task, chat=chat)
    note(f"Wrote {done.path}")
    for warning in done.warnings:
        note(f"warning: {warning}")
    check(into, [name], False, as_json, home)
