"""Which experiments of two runs stand for each other, and what changed between them."""

from collections.abc import Mapping
from typing import NamedTuple

from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.errors import EvalEnvError, NotFound
from mcp_evalenv.results.records import Experiment, Run


class Side(NamedTuple):
    """One side of a comparison: a run, and the experiments chosen from it."""

    run: Run
    experiments: list[Experiment]


def side_of(run: Run, agent: str | None = None) -> Side:
    """With `agent`, only that agent's experiments."""
    experiments = [experiment for experiment in run.experiments if agent in (None, experiment.agent)]
    if agent is not None and not experiments:
        raise NotFound(f"run {run.id} has no agent {show(agent)}\n  {suggestion(agent, agents_of(run), 'Its agents')}")
    return Side(run, experiments)


def agents_of(run: Run) -> list[str]:
    return list(dict.fromkeys(experiment.agent for experiment in run.experiments))


def pair_up(before: Side, after: Side) -> list[tuple[Experiment, Experiment]]:
    """By environment if each side has one agent, and otherwise by id."""
    if before.run.forked_from != after.run.forked_from:
        raise EvalEnvError(
            f"the trials of runs {before.run.id} and {after.run.id} did not start from the same point\n"
            "  A run made with --from compares only with one made from the same attempt and call."
        )
    one_agent_each = all(len({e.agent for e in side.experiments}) == 1 for side in (before, after))

    def key(experiment: Experiment) -> str:
        return experiment.environment if one_agent_each else experiment.id

    later = {key(experiment): experiment for experiment in after.experiments}
    pairs = [(experiment, later[key(experiment)]) for experiment in before.experiments if key(experiment) in later]
    if not pairs:
        had = [f"{side.run.id} has {listing([e.id for e in side.experiments])}" for side in (before, after)]
        raise EvalEnvError(
            f"the runs have no experiment in common: {', but '.join(had)}\n"
            "  To compare two agents on one environment, name each as RUN:AGENT."
        )
    return pairs


def changed_parts(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Of a case's fingerprint. The agent's own parts are left out, as changing those is the point."""
    return [part for part in before if after.get(part, before[part]) != before[part] and not part.startswith("agent")]
