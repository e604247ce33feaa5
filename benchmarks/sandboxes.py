"""What the local sandbox adds to a turn: a process that does nothing, with an ordinary agent's paths."""

import asyncio
import os
import shlex
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure, Rounds, Unavailable, timed
from mcp_evalenv import AgentSettings, EvalEnvError
from mcp_evalenv.agents.base import Trace
from mcp_evalenv.agents.registry import load_agent
from mcp_evalenv.agents.sandboxing import ReadySandbox, attempt_sandbox, ready_sandbox
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.sandbox.answers import answer_paths

_MECHANISMS = ("seatbelt",) if sys.platform == "darwin" else ("bubblewrap", "landlock")
INSTALLED = Path(__file__).parents[1] / ".tools/bubblewrap/bin"
_REPEATS = 5


async def _ready(name: str, manager: AttemptManager) -> ReadySandbox | None:
    settings = AgentSettings(use=f"command:{shlex.join([sys.executable, __file__])}", sandbox=name)
    agent, _ = await load_agent(settings)
    return await ready_sandbox(agent, settings, partial(answer_paths, manager.home))


async def _attempt_of_one_turn(ready: ReadySandbox | None) -> None:
    async with attempt_sandbox(ready, Trace()) as (_, sandbox):
        assert (await sandbox.run(["true"], env={"PATH": os.defpath})).code == 0


def figures(scratch: Path) -> Iterator[Figure]:
    os.environ["PATH"] += f"{os.pathsep}{INSTALLED}"
    manager = AttemptManager(scratch / "home")
    manager.load("payables")
    with asyncio.Runner() as loop:
        try:
            ready = {name: loop.run(_ready(name, manager)) for name in ("none", *_MECHANISMS)}
        except EvalEnvError as error:
            raise Unavailable(" ".join(str(error).split())) from None
        rounds = Rounds(
            {name: timed(lambda name=name: loop.run(_attempt_of_one_turn(ready[name])), _REPEATS) for name in ready}
        )
    for name in _MECHANISMS:
        confined, bare = (rounds.median(which) * 1000 for which in (name, "none"))
        detail = f"{confined:.0f} ms against {bare:.0f} ms"
        yield Figure(f"What {name} adds to an attempt's first turn", confined - bare, " ms", detail, at_most=30)
