"""Eight attempts whose tool sleeps for a second, by each way in."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mcp_evalenv
from benchmarks.figures import Figure, Rounds, timed
from benchmarks.servers import BareClient, our_server

_ATTEMPTS = 8
_SPEC = """
version: 1
name: sleepy
tools:
  wait: {description: Wait for a second., handler: "tools.py:wait"}
cases:
  wait: {task: Wait., goal: [{call: wait}], reference: [{call: wait}]}
"""


def figures(scratch: Path) -> Iterator[Figure]:
    folder, home = scratch / "sleepy", scratch / "home"
    folder.mkdir()
    (folder / "env_spec.yaml").write_text(_SPEC)
    (folder / "tools.py").write_text("import time\n\n\ndef wait(ctx):\n    time.sleep(1)\n")
    environment = mcp_evalenv.load(folder)

    def at_once(call: Callable[[mcp_evalenv.Attempt], object]) -> None:
        attempts = [environment.start("wait", home) for _ in range(_ATTEMPTS)]
        with ThreadPoolExecutor(_ATTEMPTS) as pool:
            list(pool.map(call, attempts))
        assert all(attempt.audit().verdict == "passed" for attempt in attempts)

    def in_a_run() -> None:
        spec = {"environments": [str(folder)], "agents": ["reference"], "runs": _ATTEMPTS, "concurrency": _ATTEMPTS}
        run = mcp_evalenv.run(spec, home=home)
        assert [result.verdict for result in run.results] == ["passed"] * _ATTEMPTS

    with our_server(home) as (url, _):
        ways = {
            "in threads": timed(lambda: at_once(lambda attempt: attempt.call("wait"))),
            "over HTTP": timed(lambda: at_once(lambda attempt: BareClient(url).call(attempt.token or "", "wait", {}))),
            "in a run": timed(in_a_run),
        }
        first = {name: way() for name, way in ways.items()}
        rounds = Rounds(ways, 3)
    for name in ways:
        detail = f"{first[name]:.2f} s the first time"
        yield Figure(f"Eight attempts that each wait 1 s, {name}", rounds.median(name), " s", detail, at_most=2)
