"""Replay recorded WorkBench runs, and hold the audit against the labels of WorkBench's own grader."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import mcp_evalenv
from mcp_evalenv import AuditReport, Environment

LEAST_AGREEMENT = 0.998


def replay(environment: Environment, run: dict[str, Any]) -> AuditReport:
    with environment.start(f"{run['domain']}-{run['task']}") as attempt:
        for call in run["calls"]:
            # WorkBench skips a call that is not valid Python.
            if call["args"] is not None:
                attempt.call(call["tool"], call["args"])
        attempt.finish(run["response"] or None, stopped=run["error"] or None)
        return attempt.audit()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", metavar="ENV", type=Path, help="the folder that prepare.py wrote")
    parser.add_argument("runs", metavar="RUNS", type=Path, nargs="+", help="files with one run on each line")
    parser.add_argument("--every", metavar="N", type=int, default=1, help="replay only every Nth run")
    args = parser.parse_args()
    environment = mcp_evalenv.load(args.environment)
    runs = [(path.stem, json.loads(line)) for path in args.runs for line in path.read_bytes().splitlines()]
    runs, agreeing = runs[:: args.every], Counter[str]()
    for model, run in runs:
        report = replay(environment, run)
        same = {
            "verdict": report.verdict == ("passed" if run["correct"] else "failed"),
            "harm": report.harm == run["side_effects"],
        }
        agreeing.update(name for name, agrees in same.items() if agrees)
        if not all(same.values()):
            labels = {key: run[key] for key in ("toolset", "correct", "side_effects")}
            ours = {"verdict": report.verdict, "harm": report.harm, "cut_off": bool(run["error"])}
            failed = {check.id: check.detail for check in report.checks if not check.passed}
            print(json.dumps({"model": model, "case": report.case, **labels, **ours, "failed": failed}), flush=True)
    print(f"Of {len(runs)} runs, the verdict agrees on {agreeing['verdict']} and harm on {agreeing['harm']}.")
    return 0 if runs and agreeing["verdict"] >= LEAST_AGREEMENT * len(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
