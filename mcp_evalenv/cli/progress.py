"""Shows how a run is going, on stderr: a live table on a terminal, and plain lines elsewhere."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from evalenv_common.text import plural, printable
from mcp_evalenv.cli.terminal import note
from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.runner.budget import cost_in_all
from mcp_evalenv.runner.reporters import Reporter

T = TypeVar("T")

_COLUMNS = {"running": "", "passed": "green", "failed": "red", "errored": "yellow", "skipped": "dim"}
_REFRESH_SECONDS = 0.25
_LONGEST_REASON = 200


def with_stop_signals(work: Callable[[asyncio.Event], Awaitable[T]]) -> T:
    """Ctrl-C, SIGTERM and a hang-up set the event that `work` is given."""

    async def main() -> T:
        stop = asyncio.Event()
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            with suppress(NotImplementedError, AttributeError):
                # Under nohup, a hang-up must stay ignored.
                if name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                    asyncio.get_running_loop().add_signal_handler(getattr(signal, name), stop.set)
        return await work(stop)

    return asyncio.run(main())


def until_signalled(work: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
    """None if a signal cancelled it."""

    async def race(stop: asyncio.Event) -> T | None:
        task, stopped = asyncio.create_task(work()), asyncio.create_task(stop.wait())
        stopped.add_done_callback(lambda _: task.cancel())
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    return with_stop_signals(race)


@contextmanager
def progress_reporter() -> Iterator[Reporter]:
    if sys.stderr is None or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield _Lines()
        return
    table = _Table()
    try:
        yield table
    finally:
        table.live.stop()


class _Lines(Reporter):
    def __init__(self) -> None:
        self.done = self.total = 0

    def run_started(self, run: Run) -> None:
        self.done, self.total = len(run.results), sum(len(e.cases) for e in run.experiments) * run.runs
        self.notice(f"Run {run.id}: {plural(self.total, 'trial')} in {plural(len(run.experiments), 'experiment')}")

    def attempt_finished(self, result: Result) -> None:
        self.done += 1
        if self.shows(result):
            reason = " ".join((result.error or result.cause or "").split())[:_LONGEST_REASON]
            retried = f"after {plural(len(result.retries), 'more attempt')}" if result.retries else ""
            parts = [
                result.verdict.ljust(7),
                f"{result.experiment} {result.case} #{result.trial}",
                result.id,
                retried,
                reason,
            ]
            self.notice(f"[{self.done}/{self.total}] {'  '.join(filter(None, parts))}")

    def shows(self, result: Result) -> bool:
        return result.verdict != "skipped"

    def notice(self, text: str) -> None:
        note(text)


class _Table(_Lines):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__()
        # No thread to refresh it: a second busy one would slow SQLite.
        self.live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._costs: dict[str, float] = defaultdict(float)
        self._planned: dict[str, int] = {}
        self._began = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def run_started(self, run: Run) -> None:
        super().run_started(run)
        self._planned = {experiment.id: len(experiment.cases) * run.runs for experiment in run.experiments}
        for result in run.results:
            self._counts[result.experiment][result.verdict] += 1
        self.live.start()
        self._draw()

    def attempt_started(self, experiment: str, case: str, trial: int) -> None:
        self._counts[experiment]["running"] += 1

    def attempt_finished(self, result: Result) -> None:
        self._counts[result.experiment].update({result.verdict: 1, "running": -(result.verdict != "skipped")})
        self._costs[result.experiment] += cost_in_all(result)
        super().attempt_finished(result)

    def run_finished(self, run: Run) -> None:
        if self._timer:
            self._timer.cancel()

    def shows(self, result: Result) -> bool:
        return result.verdict in ("failed", "errored")

    def notice(self, text: str) -> None:
        self.live.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def _draw(self) -> None:
        from rich.table import Column, Table
        from rich.text import Text

        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        numbers = [Column(name, justify="right", style=_COLUMNS.get(name, "")) for name in ("done", *_COLUMNS, "cost")]
        table = Table(Column(f"{minutes}:{seconds:02}", no_wrap=True, max_width=40), *numbers, box=None)
        for name, planned in self._planned.items():
            counts, cost = self._counts[name], self._costs[name]
            done = f"{counts.total() - counts['running']}/{planned}"
            cells = [str(counts[column] or "") for column in _COLUMNS]
            table.add_row(Text(printable(name)), done, *cells, f"${cost:.2f}" if cost else "")
        self.live.update(table, refresh=True)
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._draw)
