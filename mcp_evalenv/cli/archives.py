"""`export`, `import` and `prune`: runs leave a home, come into one, and are removed."""

import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from mcp_evalenv.cli.options import (
    REFERENCE,
    HomeOption,
    JsonOption,
    argument,
    example,
    flag,
    option,
)
from mcp_evalenv.cli.terminal import (
    command_line,
    emit,
    emit_json,
    emit_json_text,
    emit_result,
    note,
    prints_to_stderr,
    warn,
)
from mcp_evalenv.errors import EvalEnvError

if TYPE_CHECKING:
    from mcp_evalenv.store.pruning import Pruning

commands = typer.Typer()

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_MOST_RUNS_LISTED = 20


@commands.command(
    epilog=example("mcp-evalenv run refunds --agent reference", "mcp-evalenv export latest --out nightly.zip")
)
def export(
    reference: Annotated[str, argument("RUN", f"{REFERENCE} For trace and atif, also an attempt.")],
    out: Annotated[
        str | None, option("--out", "PATH", "A file; for niceeval and a run's atif, a folder. Default: by format")
    ] = None,
    form: Annotated[
        Literal["archive", "trace", "atif", "niceeval", "sqlite"],
        typer.Option("--format", help="`import` reads only an archive."),
    ] = "archive",
    with_keys: Annotated[
        bool, flag("--with-keys", "Export even if a log or an output holds the value of an API key.")
    ] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Write a run as an archive, or in another tool's format."""
    from evalenv_common.text import listing, plural
    from mcp_evalenv.results.exports.container import attempts_of
    from mcp_evalenv.results.exports.exporting import export_archive
    from mcp_evalenv.results.exports.niceeval import write_niceeval
    from mcp_evalenv.results.exports.scrubbing import refuse_keys
    from mcp_evalenv.results.exports.selection import Selection
    from mcp_evalenv.results.out_files import destination, replacing, write_json
    from mcp_evalenv.results.stored_runs import read_run
    from mcp_evalenv.runtime.manager import AttemptManager

    manager = AttemptManager(home)
    chosen = Selection(manager, reference)
    run, count = None if chosen.attempt else chosen.run, len(chosen.attempts)
    if run is None and form in ("archive", "niceeval", "sqlite"):
        raise EvalEnvError(
            f"{chosen.attempt} is an attempt, and --format {form} is for a run\n"
            "  Give a run, or choose --format trace or --format atif."
        )
    if not with_keys:
        refuse_keys(manager.home, attempts_of(run.results) if run and form == "archive" else chosen.attempts)
    if out in (None, "-") and form == "trace" and not as_json:
        for line in chosen.trace_lines():
            emit_json_text(line)
        return
    if out in (None, "-") and form == "atif" and chosen.attempt:
        with prints_to_stderr():
            document = chosen.trajectory(chosen.attempt)
        emit_json(document)
        return
    name = run.id if run else chosen.attempt
    defaults = {
        "archive": f"{name}.evalenv.zip",
        "atif": f"{name}-atif",
        "niceeval": ".niceeval",
        "sqlite": f"{name}.db",
    }
    if out == "-":
        raise EvalEnvError("this export cannot go to standard output\n  Give --out a path.")
    path = destination(out or defaults.get(form, "trace.jsonl"), manager.home.path)
    holds_other_files = os.path.isdir(path) and any(path.glob("*"))  # noqa: PTH112
    with prints_to_stderr():
        if run and form == "archive":
            stored = read_run(manager.home, manager.home.runs.find(run.id))
            count, revealing = export_archive(manager.home, stored, path)
            if revealing:
                some = listing(revealing, most=5)
                warn(f"logs and outputs are exported unaltered, and a path or a token may be in those of {some}")
        elif run and form == "niceeval":
            write_niceeval(manager, run, chosen.scrub, path)
        elif run and form == "sqlite":
            from mcp_evalenv.results.exports.tables import write_tables

            write_tables(manager, run, chosen.scrub, path)
        elif form == "trace":
            with replacing(path) as file:
                file.writelines(f"{line}\n".encode() for line in chosen.trace_lines())
        else:
            for attempt in chosen.attempts:
                write_json(path if chosen.attempt else path / f"{attempt}.json", chosen.trajectory(attempt))
    if not holds_other_files:
        manager.home.note_export(path)
    if run and run.status != "finished":
        warn(f"run {run.id} is {run.status}, so only the results that it has by now are exported")
    emit_result(
        as_json,
        {"id": name, "format": form, "out": str(path), "attempts": count},
        f"Exported {plural(count, 'attempt')} to {path}",
    )


@commands.command(
    "import",
    epilog=example(
        "mcp-evalenv run refunds --agent reference",
        "mcp-evalenv export latest --out nightly.zip",
        "mcp-evalenv import nightly.zip --home elsewhere",
    ),
)
def import_(
    file: Annotated[Path, argument("FILE", "An archive that `export` wrote.")],
    trust_handlers: Annotated[
        bool, flag("--trust-handlers", "Let the archive's Python handlers run, with all your rights.")
    ] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Take an exported run into this home. Importing it again duplicates nothing."""
    from evalenv_common.text import plural
    from mcp_evalenv.results.exports.importing import import_archive
    from mcp_evalenv.store.home import Home

    stored = Home(home)
    done = import_archive(stored, file, trust_handlers=trust_handlers)
    what = f"Imported run {done.id}" if done.new else f"The home has run {done.id} already"
    told = f"{what}: {plural(done.attempts, 'attempt')}, {done.new_attempts} new."
    emit_result(as_json, done._asdict(), f"{told}\nIts report: {command_line(stored.path, 'report', done.id)}")
    for folder in done.untrusted:
        note(f"The handlers in {folder} will not run. Audits need none; to fork, import again with --trust-handlers.")


@commands.command(epilog=example("mcp-evalenv prune --older-than 30d", "mcp-evalenv prune --keep 20 --yes"))
def prune(
    older_than: Annotated[str | None, option("--older-than", "AGE", "Only runs older than this: 12h, 30d, 8w.")] = None,
    keep: Annotated[int | None, option("--keep", "N", "Keep the newest N runs.", min=0)] = None,
    loose: Annotated[bool, flag("--loose-attempts", "Also remove finished attempts of no run.")] = False,
    yes: Annotated[bool, flag("--yes", "Remove without asking.")] = False,
    as_json: JsonOption = False,
    home: HomeOption = None,
) -> None:
    """Remove old runs, and what only they needed. Says first what it would remove."""
    from mcp_evalenv.store import pruning
    from mcp_evalenv.store.home import Home
    from mcp_evalenv.store.relocation import finish_relocation

    if older_than is None and keep is None and not loose:
        raise EvalEnvError("prune needs to know what may go\n  Give --older-than 30d, --keep 20, or both.")
    criteria = pruning.Criteria(None if older_than is None else time.time() - _age(older_than), keep, loose)
    stored, say = Home(home), note if as_json else emit
    finish_relocation(stored)
    plan = pruning.plan_pruning(stored, criteria)
    say(_announcement(plan) if plan else "There is nothing to remove.")
    agreed = bool(plan) and (yes or (not as_json and _asked()))
    if agreed:
        plan = pruning.prune(stored, criteria, plan)
        say(f"Removed {_counts(plan)}, which freed {_size(plan.size)}.")
    elif plan:
        say("Nothing was removed. --yes removes it.")
    if as_json:
        document: dict[str, Any] = {"removed": agreed, "runs": [run.id for run in plan.runs], "attempts": plan.attempts}
        document |= {"reviews": plan.reviews, "environments": plan.environments, "templates": plan.templates}
        emit_json(document | {"bytes": plan.size})


def _age(text: str) -> float:
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhdw])", text.strip())):
        raise EvalEnvError(
            f"--older-than is {text!r}, which is no age\n  Give a number and s, m, h, d or w, as in 30d."
        )
    return float(found[1]) * _SECONDS[found[2]]


def _asked() -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout and sys.stdout.isatty()):
        return False
    try:
        return input("Remove them? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _announcement(plan: "Pruning") -> str:
    lines = [f"This would remove {_counts(plan)}, and free about {_size(plan.size)}."]
    for run in plan.runs[:_MOST_RUNS_LISTED]:
        lines.append(f"  run {run.id} of {time.strftime('%Y-%m-%d %H:%M', time.localtime(run.created))}")
    if more := len(plan.runs[_MOST_RUNS_LISTED:]):
        lines.append(f"  and {more:,} older ones, which --json lists")
    return "\n".join(lines)


def _counts(plan: "Pruning") -> str:
    from evalenv_common.text import plural

    counts = {"run": len(plan.runs), "attempt": len(plan.attempts), "review": plan.reviews}
    counts |= {"environment": len(plan.environments), "template": len(plan.templates)}
    return ", ".join(plural(count, noun) for noun, count in counts.items() if count) or "nothing"


def _size(size: int) -> str:
    return f"{size / 2**20:,.1f} MB" if size >= 2**20 else f"{size / 2**10:.0f} KB"
