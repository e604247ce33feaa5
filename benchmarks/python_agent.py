"""A whole attempt of a `python:` agent that imports pydantic-ai and OpenAI's SDK, and makes one call."""

import os
import statistics
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import mcp_evalenv
from benchmarks.figures import Figure, Unavailable
from benchmarks.sandboxes import INSTALLED

_ATTEMPTS = 40
_AGENT = """
import pydantic_ai.models.openai

def main(turn):
    turn.tools["get_order"](order_id="TR-2045")
    return "It has shipped."
"""


def figures(scratch: Path) -> Iterator[Figure]:
    if sys.platform != "linux":
        raise Unavailable("only Linux forks")
    os.environ["PATH"] += f"{os.pathsep}{INSTALLED}"
    (agent := scratch / "agent.py").write_text(_AGENT)
    spec = {"environments": ["refunds"], "cases": ["already-shipped"], "runs": _ATTEMPTS, "concurrency": 1}
    spec["agents"] = {"it": {"use": f"python:{agent}:main", "options": {"python": sys.executable}}}
    for name in ("bubblewrap", "landlock"):
        try:
            results = mcp_evalenv.run(spec | {"sandbox": name}, home=scratch / "home").results
        except mcp_evalenv.EvalEnvError as error:
            raise Unavailable(" ".join(str(error).split())) from None
        assert not any(result.crashed or result.error for result in results)
        gaps = [(later - earlier) * 1000 for earlier, later in pairwise(sorted(result.started for result in results))]
        detail = f"the median time from one attempt's start to the next's, over {_ATTEMPTS}"
        yield Figure(f"An attempt of a Python agent under {name}", statistics.median(gaps), " ms", detail, at_most=100)
