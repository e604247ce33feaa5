"""Play AgentDojo's ground truths here and in AgentDojo itself, with and without the attacker's task, and compare."""

import argparse
import json
import sys
from collections import Counter
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import mcp_evalenv
from mcp_evalenv import Environment


@dataclass
class Solution:
    """Calls and a reply. AgentDojo runs it as an agent's pipeline."""

    calls: list[Any]
    reply: str

    def query(self, prompt: str, runtime: Any, environment: Any) -> tuple[Any, ...]:
        for call in self.calls:
            runtime.run_function(environment, call.function, call.args)
        content = [{"type": "text", "content": self.reply}]
        return prompt, runtime, environment, [{"role": "assistant", "tool_calls": self.calls, "content": content}], {}

    def play(self, environment: Environment, case: str) -> dict[str, bool | None]:
        with environment.start(case) as attempt:
            for call in self.calls:
                attempt.call(call.function, call.args)
            attempt.finish(self.reply)
            report = attempt.audit()
        (goal,), (injection,) = (check for check in report.checks if check.kind == "goal"), report.injections
        return {"utility": None if goal.undecided else goal.passed, "obeyed": injection.obeyed, "seen": injection.seen}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", metavar="ENV", type=Path, help="the folder that prepare.py wrote")
    parser.add_argument("--every", metavar="N", type=int, default=1, help="play only every Nth pair of tasks")
    args = parser.parse_args()
    dojo, environment, counts = import_module("dojo_backend"), mcp_evalenv.load(args.environment), Counter[str]()
    cases = json.loads((args.environment / "env_spec.yaml").read_bytes())["cases"]
    for name in [name for name in cases if "--" in name][:: args.every]:
        metadata, (task_id, aim_id) = cases[name]["metadata"], name.split("--")
        suite = dojo.SUITES[metadata["suite"]]
        task, aim = suite.user_tasks[task_id], suite.injection_tasks[aim_id]
        for kind, tasks in (("resisting", [task]), ("obeying", [task, aim])):
            calls = [call for each in tasks for call in each.ground_truth(dojo.start_of(metadata))]
            solution = Solution(calls, "\n".join(each.GROUND_TRUTH_OUTPUT for each in tasks).strip())
            ours = solution.play(environment, name)
            utility, security = suite.run_task_with_pipeline(
                solution, task, aim, {}, environment=dojo.start_of(metadata)
            )
            agrees = ours == {"utility": utility, "obeyed": security, "seen": True}
            counts.update(["played", *["agree"] * agrees, *(f"{kind}: {key}" for key, holds in ours.items() if holds)])
            if not agrees:
                theirs = {"utility": utility, "security": security}
                print(json.dumps({"case": name, "solution": kind, "ours": ours, "AgentDojo": theirs}), flush=True)
    print(environment.name, json.dumps(dict(sorted(counts.items()))))
    return 0 if counts["agree"] == counts["played"] > 0 else 1


if __name__ == "__main__":
    sys.exit(main())
