"""A run and its results, as they are stored and as Python reads them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from evalenv_audit.report import InjectionResult
from evalenv_common.llm.usage import Price, Usage

ResultVerdict = Literal["passed", "failed", "errored", "skipped"]
GRADING = 3
"""Raise it when the same attempt can get another verdict, so that `--resume` audits earlier results again."""


class StoredModel(BaseModel):
    """The base of the documents that are stored or exported."""

    model_config = ConfigDict(defer_build=True)


class Retry(StoredModel):
    """An attempt that errored, and was made again."""

    id: str | None
    error: str


class JudgmentBrief(StoredModel):
    """What a report needs of a judgment. The whole of it is stored with the attempt."""

    status: Literal["judged", "errored"]
    judge: str
    verdict: str | None = None
    """The judge's overall opinion, which decides nothing."""
    explanation: str = ""
    scores: dict[str, float] = {}
    """By rubric question."""
    false_claims: list[str] = []
    failing_claims: list[str] = []
    """The false claims that take a pass away."""
    error: str | None = None
    cost_usd: float | None = None
    rubric: str = ""
    """A hash of the questions that it answers."""


class Review(StoredModel):
    """A person's verdict on an attempt."""

    verdict: Literal["passed", "failed"]
    note: str = ""


class Result(StoredModel):
    """One trial of one case in one experiment."""

    id: str | None = None
    """The attempt's. A skipped trial has none."""
    experiment: str
    case: str
    trial: int
    """From 1."""
    verdict: ResultVerdict
    score: float | None = None
    harm: bool = False
    crashed: bool = False
    """It failed because the agent's own code ended with an error."""
    cut_off: bool = False
    """It failed by a timeout or a broken limit, which is no harm."""
    interrupted: bool = False
    """The run was stopped while it was in flight. It is failed if it had done harm, and otherwise errored."""
    fault: bool = False
    """It is errored because a tool broke. Unlike other errors, that stays in the pass rate's denominator."""
    error: str | None = None
    skipped_for: Literal["budget", "early_exit"] | None = None
    failed_checks: list[str] = []
    cause: str | None = None
    """The first line of the first check that failed, harm before goals."""
    injections: list[InjectionResult] = Field(default=[], exclude_if=lambda injections: not injections)
    goals_met: bool | None = Field(default=None, exclude_if=lambda met: met is None)
    """Whatever harm it did. Only in a case with injections."""
    calls: int = 0
    turns: int = 0
    started: float | None = None
    """In seconds since 1970."""
    seconds: float | None = None
    usage: Usage | None = None
    cost_usd: float | None = None
    cost_source: Literal["measured", "estimated"] | None = None
    overhead_usd: float = 0
    """What is known to have gone on the simulated user and on attempts that were retried."""
    retries: list[Retry] = []
    carried_from: str | None = None
    """The run that made it, if `--resume` or `regrade` carried it over."""
    rerun_because: str | None = None
    decided_by: Literal["audit", "judge"] = "audit"
    """The judge, if the audit passed but the judge found a false claim, or a rubric gate failed or is open."""
    judgment: JudgmentBrief | None = None
    review: Review | None = None
    """It is stored with the attempt, so every run that has the attempt shows it. It decides nothing."""


class Experiment(StoredModel):
    """One agent on one environment, as one run set it up."""

    id: str
    """`ENVIRONMENT/AGENT`. It is the same from run to run."""
    environment: str
    agent: str
    settings: dict[str, Any]
    agent_version: str
    sandbox: str | None = None
    """What confined the agent's processes, or "none". None if the run started none."""
    spec_hash: str
    compiled: str
    source: str | None = None
    """The spec file's path when it ran."""
    cases: list[str]
    """Those that the run chose."""
    cases_in_environment: int
    fingerprints: dict[str, dict[str, str]] = {}
    """By case, a hash of each thing that its results depend on."""


class RunPlan(StoredModel):
    """What a run set out to do: its experiments and its settings."""

    name: str | None = None
    producer: str
    grading: int = 1
    runs: int
    """Trials of each case."""
    early_exit: bool = False
    strict: bool = False
    budget_usd: float | None = None
    forked_from: tuple[str, int] | None = None
    """The attempt, and how many of its calls each trial started with."""
    regraded_from: str | None = None
    """The run whose attempts this one grades again, by the rules of its own experiments' `compiled`."""
    prices: dict[str, Price] = {}
    """The RunSpec's own, for a judge that comes later."""
    experiments: list[Experiment]


class Run(RunPlan):
    """A stored run: its plan, its status and its results."""

    id: str
    status: Literal["running", "finished", "unfinished"]
    started: float
    finished: float | None
    results: list[Result]
    """By experiment, case and trial. An unfinished run lacks some."""
    unreadable: list[str] = []
    """Why stored results of this run could not be read."""


class TraceSpan(StoredModel):
    """A span that the agent exported. It is the agent's word, and no evidence."""

    trace_id: str
    id: str
    parent: str | None = None
    name: str
    at: float
    seconds: float
    attributes: dict[str, Any] = {}
    events: list[dict[str, Any]] = []
    error: str | None = None
    model: str | None = None
    """`PROVIDER:NAME`, if the span counts as a call of a model."""
    usage: Usage | None = None


class AgentTrace(StoredModel):
    """How the agent worked in one attempt. Times are in seconds since it began."""

    version: str | None = None
    tools_offered: list[str] | None = None
    details: dict[str, Any] = {}
    usage_by_model: dict[str, Usage] = {}
    latencies: list[float] = []
    """How long each reply took."""
    events: list[dict[str, Any]] = []
    """`{at, kind, text, name?}`, where kind is thinking, text, tool_call, tool_result or log."""
    events_dropped: int = 0
    spans: list[TraceSpan] = []
    cost_usd: float | None = None
    cost_source: Literal["measured", "estimated"] | None = None
    overhead_usd: float = 0
    """What went on the simulated user."""


class RunWarning(StoredModel):
    """Why a run's figures may mislead."""

    kind: Literal["partial", "stale", "unfinished", "unreadable"]
    run: str
    experiment: str | None = None
    detail: str
