"""Whether a run still describes its environment. Specs are read and hashed, but never compiled, which runs handlers."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalenv_common.text import listing
from mcp_evalenv.compiler.outside import changed_file
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.results.records import Experiment, RunPlan, RunWarning
from mcp_evalenv.results.stored_runs import read_plans
from mcp_evalenv.store.home import Home


class _Spec(NamedTuple):
    hash: str
    cases: list[str] | None


class Staleness:
    """Finds what has changed in an environment since a run was made."""

    def __init__(self, home: Home, known_plans: Mapping[str, RunPlan] = {}) -> None:
        self._home = home
        self._specs: dict[str, _Spec | str] = {}
        self._newest: dict[str, tuple[str, Experiment]] = {}
        # A run made with --from uses its attempt's spec, however old that is.
        for run, plan in reversed(read_plans(home, known_plans).items()):
            if plan.forked_from is None:
                self._newest |= {experiment.environment: (run, experiment) for experiment in plan.experiments}

    def warnings(self, run: str, plan: RunPlan) -> Iterator[RunWarning]:
        for experiment in plan.experiments:
            spec = self._spec_at(experiment.source) if experiment.source else None
            if isinstance(spec, str):
                detail = f"cannot tell whether {experiment.id} is stale: {spec}"
                yield RunWarning(kind="unreadable", run=run, experiment=experiment.id, detail=detail)
            if change := self._change(experiment, spec if isinstance(spec, _Spec) else None):
                detail = f"{experiment.id} is stale: {change}"
                yield RunWarning(kind="stale", run=run, experiment=experiment.id, detail=detail)

    def _change(self, experiment: Experiment, spec: _Spec | None) -> str | None:
        if spec and spec.hash != experiment.spec_hash:
            return f"{experiment.source} or its files have changed{self._other_cases(experiment, spec.cases)}"
        if spec and (file := self._changed_in_backend(experiment)):
            return f"its backend's {file} has changed"
        run, newest = self._newest.get(experiment.environment, ("", experiment))
        changed_back = spec is not None and newest.source == experiment.source
        if newest.spec_hash == experiment.spec_hash or changed_back:
            return None
        return f"run {run} has another version of its spec{self._other_cases(experiment, self._cases_of(newest))}"

    def _other_cases(self, experiment: Experiment, now: Collection[str] | None) -> str:
        then = self._cases_of(experiment)
        if then is None or now is None:
            return ""
        differences = {"new cases": set(now) - set(then), "cases gone": set(then) - set(now)}
        return "".join(f"; {label}: {listing(sorted(cases))}" for label, cases in differences.items() if cases)

    def _changed_in_backend(self, experiment: Experiment) -> str | None:
        with suppress(StoreError):
            if backend := self._home.compile_cache.open(experiment.compiled).manifest.backend:
                return changed_file(backend)
        return None

    def _cases_of(self, experiment: Experiment) -> Collection[str] | None:
        with suppress(StoreError):
            return self._home.compile_cache.open(experiment.compiled).manifest.cases
        return None

    def _spec_at(self, source: str) -> _Spec | str:
        """Or why it cannot be had."""
        if source not in self._specs:
            self._specs[source] = _read_spec(source)
        return self._specs[source]


def _read_spec(source: str) -> _Spec | str:
    from mcp_evalenv.spec.loader import load_spec

    if not os.path.isfile(source):  # noqa: PTH113 - unlike Path's, this answers no where it may not look
        return f"{source} is gone"
    try:
        loaded = load_spec(Path(source))
        # Only compiling tells which cases a template or an injection gives.
        has_template = any((loaded.node / "cases" / case / "for_each").value for case in loaded.declared("cases"))
        cases = None if has_template or loaded.spec.injections else [str(case) for case in loaded.declared("cases")]
        return _Spec(loaded.folder.digest(), cases)
    except EvalEnvError:
        # It loaded when it ran, so it has changed.
        return _Spec("", None)
