"""Play right, idle and varied solutions of the telecom tasks, and hold the audit against τ²-bench's own grader."""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

import mcp_evalenv

Steps = list[dict[str, Any]]
LINE = {"customer_id": "C1001", "line_id": "L1002"}
# Changes that no reference makes.
STRAY_CALLS: Steps = [
    {"call": "disable_roaming", "args": LINE},
    {"call": "suspend_line", "args": {**LINE, "reason": "lost"}},
    {"call": "refuel_data", "args": {"customer_id": "C1002", "line_id": "L1004", "gb_amount": 1}},
    {"call": "connect_vpn", "args": {}, "by": "user"},
    {"call": "toggle_wifi", "args": {}, "by": "user"},
]


def solutions(reference: Steps, others: Steps, random: Random) -> dict[str, Steps]:
    n = random.randrange(len(reference))
    return {
        "reference": reference,
        "idle": [],
        "one call dropped": reference[:n] + reference[n + 1 :],
        "shuffled": random.sample(reference, len(reference)),
        "two calls added": [*reference[:n], random.choice(others), *reference[n:], random.choice(STRAY_CALLS)],
    }


def verdict_of(environment: mcp_evalenv.Environment, case: str, steps: Steps) -> str:
    with environment.start(case) as attempt:
        for step in steps:
            attempt.call(step["call"], step["args"], by=step.get("by", "agent"))
        attempt.finish("That is done.")
        return attempt.audit().verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", metavar="ENV", type=Path, help="the telecom folder that prepare.py wrote")
    folder = parser.parse_args().environment
    spec = json.loads((folder / "env_spec.yaml").read_bytes())
    backend, cases, random = spec["backend"], spec["cases"], Random(0)
    references = {name: [step for step in case["reference"] if "call" in step] for name, case in cases.items()}
    others = [step for steps in references.values() for step in steps]
    runs = [(name, *each) for name, steps in references.items() for each in solutions(steps, others, random).items()]
    graded = subprocess.run(
        [backend["interpreter"], Path(__file__).with_name("tau2_grader.py")],
        input=json.dumps([(cases[name]["description"], steps) for name, _, steps in runs]).encode(),
        env=os.environ | backend["env"] | {"PYTHONPATH": os.pathsep.join(backend["path"])},
        stdout=subprocess.PIPE,
        check=True,
    )
    environment, passed, agreeing = mcp_evalenv.load(folder), Counter[str](), Counter[str]()
    for (name, kind, steps), passes in zip(runs, json.loads(graded.stdout), strict=True):
        verdict = verdict_of(environment, name, steps)
        passed[kind] += verdict == "passed"
        agreeing[kind] += (agrees := verdict == ("passed" if passes else "failed"))
        if not agrees:
            print(json.dumps({"case": name, "steps": steps, "verdict": verdict, "passes": passes}), flush=True)
    for kind, count in agreeing.items():
        print(f"{kind}: of {len(cases)}, {passed[kind]} pass, and the verdict agrees on {count}")
    return 0 if agreeing.total() == len(runs) and passed["reference"] == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
