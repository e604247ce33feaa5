"""The runs that have an attempt: the one that made it, and each that carried it by resuming."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic import ValidationError

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.stored_runs import read_plan
from mcp_evalenv.spec.models import Question
from mcp_evalenv.store.home import Home

_TRIALS = """
    select runs.id, cast(results.body as blob) from results join runs on run = number
    where attempt = ? order by created desc limit 20
"""


class Trial(NamedTuple):
    run: str
    result: Result


def trials_of(home: Home, attempt: str) -> list[Trial]:
    """Newest first."""
    trials = []
    for run, body in home.store.rows(_TRIALS, [attempt]):
        with suppress(ValidationError):
            trials.append(Trial(run, Result.model_validate_json(body)))
    return trials


def rubric_of(home: Home, trial: Trial) -> Sequence[Question] | None:
    """A run holds a carried attempt to its own rubric, which may be newer than the one that the attempt pinned."""
    with suppress(EvalEnvError):
        for experiment in read_plan(home.runs.find(trial.run)).experiments:
            if experiment.id == trial.result.experiment:
                return home.shelf.open(experiment.compiled).case(trial.result.case).rubric
    return None
