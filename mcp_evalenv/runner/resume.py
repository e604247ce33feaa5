"""Carries earlier results into a new run, one by one, where nothing that they depend on has changed."""

from collections.abc import Iterator, Sequence

from evalenv_audit.wording import listing
from mcp_evalenv.errors import StoreError
from mcp_evalenv.results.records import Result
from mcp_evalenv.results.stored_runs import read_plan, read_run
from mcp_evalenv.runner.plan import Setup, Slot
from mcp_evalenv.store.home import Home

Key = tuple[str, str, int]


class Earlier:
    """Of each trial, the newest result with the same fingerprint, so that none is picked for its verdict."""

    def __init__(self, home: Home, setups: Sequence[Setup]) -> None:
        self.unreadable: list[str] = []
        self._current = {setup.record.id: setup.record for setup in setups}
        self._matching: dict[Key, Result] = {}
        self._changed: dict[Key, list[str]] = {}
        for run, result, then in self._stored(home):
            key = result.experiment, result.case, result.trial
            now = self._current[result.experiment].fingerprints[result.case]
            if changed := [part for part in {**now, **then} if now.get(part) != then.get(part)]:
                self._changed.setdefault(key, changed)
            elif key not in self._matching or self._matching[key].verdict == "skipped":
                self._matching[key] = result.model_copy(update={"carried_from": result.carried_from or run})

    def carried(self, slot: Slot) -> Result | None:
        result = self._matching.get(_key(slot))
        kept = result and result.verdict in ("passed", "failed")
        return result.model_copy(update={"rerun_because": None}) if result and kept else None

    def why_rerun(self, slot: Slot) -> str:
        if result := self._matching.get(_key(slot)):
            return "it errored" if result.verdict == "errored" else "it was skipped"
        if changed := self._changed.get(_key(slot)):
            return f"the {listing(changed, ' and the ')} changed"
        return "it has no earlier result"

    def _stored(self, home: Home) -> Iterator[tuple[str, Result, dict[str, str]]]:
        for row in home.runs.newest():
            try:
                experiments = {e.id: e for e in read_plan(row).experiments if e.id in self._current}
            except StoreError as error:
                self.unreadable.append(str(error))
                continue
            if experiments:
                run = read_run(home, row)
                self.unreadable += run.unreadable
                for result in run.results:
                    if (then := experiments.get(result.experiment)) and result.case in self._current[
                        then.id
                    ].fingerprints:
                        yield run.id, result, then.fingerprints.get(result.case, {})


def _key(slot: Slot) -> Key:
    return slot.setup.record.id, slot.case, slot.trial
