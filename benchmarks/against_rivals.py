"""In-memory episodes on the small refund environment, against other frameworks doing the same."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.figures import Figure, Rounds, Unavailable

_REPO = Path(__file__).parents[1]
_PYTHONS = _REPO / ".tools" / "rivals" / "contenders"
_TARGETS = {"openenv": 1, "seahaven": 4, "inspect-ai": None, "plain Python": None}
# Each contender's virtual environment, and its module in `rivals`.
_CONTENDERS = {
    "ours": ("ours", "with_evalenv"),
    "seahaven": ("seahaven", "with_seahaven"),
    "inspect-ai": ("inspect", "with_inspect"),
    "openenv": ("openenv", "with_openenv"),
    "plain Python": ("openenv", "with_plain_calls"),
}
_TURN_SECONDS = 0.25
_FEWEST_EPISODES = 16


class _Worker:
    """A contender that gives the seconds for one episode. Its last turn sets the size of its next."""

    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self._name, self._process = name, process
        self._episodes = _FEWEST_EPISODES

    def read(self) -> str:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"the worker for {self._name} stopped; its error is above")
        return line

    def __call__(self) -> float:
        print(self._episodes, file=self._process.stdin, flush=True)
        each = float(self.read()) / self._episodes
        self._episodes = max(_FEWEST_EPISODES, round(_TURN_SECONDS / each))
        return each


@contextmanager
def _worker(name: str, scratch: Path) -> Iterator[_Worker]:
    folder, module = _CONTENDERS[name]
    python = _PYTHONS / folder / "bin" / "python"
    if not python.exists():
        raise Unavailable("run benchmarks/rivals/install")
    (home := scratch / name).mkdir()
    environment = {
        "PATH": os.defpath,
        "HOME": str(home),
        "TMPDIR": str(home),
        "PYTHONPATH": str(_REPO),
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "GRADIO_ANALYTICS_ENABLED": "False",
        "FASTMCP_CHECK_FOR_UPDATES": "off",
    }
    command = [str(python), "-m", f"benchmarks.rivals.{module}"]
    # Leaving closes the worker's input, which ends it.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=home, env=environment
    ) as process:
        yield _Worker(name, process)


def figures(scratch: Path) -> Iterator[Figure]:
    if not hasattr(os, "sched_setaffinity"):
        raise Unavailable("it needs Linux, to keep each contender on one core")
    # The workers inherit it, and so does OpenEnv's server.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_worker(name, scratch)) for name in _CONTENDERS}
        for worker in workers.values():
            worker.read()  # Nobody is timed while another still starts.
        rounds = Rounds(workers)
    for rival, target in _TARGETS.items():
        detail = f"{1 / rounds.median('ours'):,.0f} against {1 / rounds.median(rival):,.0f} episodes a second"
        measure = f"In-memory episodes on one core, against {rival}"
        yield Figure(measure, rounds.ratio(rival, "ours"), "x", detail, at_least=target)
