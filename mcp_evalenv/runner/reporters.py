"""Tells others how a run is going."""

import importlib
import logging
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evalenv_common.text import show
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.records import Result, Run

_logger = logging.getLogger("mcp_evalenv.runner")


class Reporter:
    """The base of what is told how a run is going.

    Override what you need. Hooks are called one at a time, and an error in one never ends the run.
    """

    def run_started(self, run: Run) -> None:
        """Its results so far are those that were carried over."""

    def attempt_started(self, experiment: str, case: str, trial: int) -> None: ...

    def attempt_finished(self, result: Result) -> None:
        """Also for a trial that was skipped."""

    def notice(self, text: str) -> None:
        """Something that whoever watches should know."""

    def run_finished(self, run: Run) -> None:
        """Also if it was stopped."""


class Reporters:
    """Passes each event of a run to all of its reporters."""

    def __init__(self, reporters: Iterable[object]) -> None:
        self._reporters = list(reporters)
        self._broken: set[tuple[int, str]] = set()

    def tell(self, hook: str, *arguments: Any) -> None:
        for reporter in self._reporters:
            try:
                if method := getattr(reporter, hook, None):
                    method(*(a.model_copy(deep=True) if isinstance(a, Result | Run) else a for a in arguments))
            except (Exception, SystemExit) as error:
                if (id(reporter), hook) not in self._broken:
                    self._broken.add((id(reporter), hook))
                    name = type(reporter).__name__
                    _logger.warning("warning: the reporter %s failed in %s: %r. The run goes on.", name, hook, error)


def load_reporter(target: str, folder: Path) -> object:
    """`MODULE:NAME` or `FILE.py:NAME`, where NAME is a class or a function that makes one."""
    source, _, name = target.rpartition(":")
    if not source:
        raise EvalEnvError(f"the reporter {show(target)} is neither MODULE:NAME nor FILE.py:NAME")
    try:
        names = (
            runpy.run_path(str(folder / source)) if source.endswith(".py") else vars(importlib.import_module(source))
        )
        if name not in names:
            raise LookupError(f"{source} has no {name}")
        made: object = names[name]()
    except Exception as error:
        raise EvalEnvError(f"cannot load the reporter {show(target)}: {error}") from None
    return made
