"""Write τ²-bench's retail domain as an mcp-evalenv environment that runs the tools in your own clone of it."""

import argparse
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import mcp_evalenv

GREETING = "Hello, I need some help with an order."
INSTRUCTIONS = {
    "reason_for_call": "Why you call",
    "known_info": "What you know",
    "unknown_info": "What you do not know",
    "task_instructions": "How you behave",
}


def case_of(task: dict[str, Any]) -> dict[str, Any]:
    scenario, criteria = task["user_scenario"], task["evaluation_criteria"]
    told = [f"{label}: {text}" for key, label in INSTRUCTIONS.items() if (text := scenario["instructions"].get(key))]
    is_judged = "NL_ASSERTION" in criteria["reward_basis"]
    assertions = (criteria.get("nl_assertions") or []) if is_judged else []
    facts = (criteria.get("communicate_info") or []) if assertions else []
    # As τ²-bench looks for them: anywhere in a message, whatever the letter case and the commas.
    replies = [{"reply": {"regex": "(?i)" + ",*".join(map(re.escape, fact.replace(",", "")))}} for fact in facts]
    calls = [{"call": action["name"], "args": action["arguments"]} for action in criteria["actions"]]
    return {
        "task": GREETING,
        "user": {"persona": "\n".join(filter(None, [scenario["persona"], *told]))},
        "goal": [{"id": "end-state", "like_reference": True}, *replies],
        "rubric": [f"Is this so? {assertion}" for assertion in assertions],
        "reference": [*calls, {"say": "; ".join(facts) or "That is done."}],
    }


def prepare(clone: Path, out: Path, python: str) -> int:
    """Write the environment, and give the number of its cases."""
    data = clone / "data" / "tau2" / "domains" / "retail"
    cases = {f"retail-{task['id']}": case_of(task) for task in json.loads((data / "tasks.json").read_bytes())}
    backend: dict[str, Any] = {"python": "tau2_backend.py:Retail", "interpreter": python, "path": [str(clone / "src")]}
    # Without the last, importing τ²-bench downloads a list of prices.
    variables = {"TAU2_DATA_DIR": str(clone / "data"), "LOGURU_LEVEL": "ERROR", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    # τ²-bench shows the agent every exception as an error.
    backend |= {"env": variables, "refusals": ["Exception"]}
    policy = (data / "policy.md").read_text(encoding="utf-8")
    spec = {"version": 1, "name": "tau2-retail", "policy": policy, "backend": backend, "cases": cases}

    def write() -> None:
        (out / "env_spec.yaml").write_text(json.dumps(spec, indent=1, ensure_ascii=False), encoding="utf-8")

    if out.exists() and any(out.iterdir()):
        raise ValueError(f"{out} is not empty")
    out.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("tau2_backend.py"), out)
    write()
    # Only playing a reference shows which of its actions are refused, and whether it changes anything.
    environment = mcp_evalenv.load(out)
    for name, case in cases.items():
        with environment.start(name) as attempt:
            for step in case["reference"]:
                if "call" in step and attempt.call(step["call"], step["args"]).outcome == "refused":
                    step["outcome"] = "refused"
            attempt.finish()
            case["null_passes"] = not attempt.audit().changes and len(case["goal"]) == 1
    write()
    return len(cases)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", metavar="CLONE", type=Path, help="the top folder of a clone of τ²-bench")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder for the environment")
    parser.add_argument("--python", default=sys.executable, help="a Python in which τ²-bench is installed")
    args = parser.parse_args()
    try:
        count = prepare(args.clone.resolve(), args.out, str(Path(shutil.which(args.python) or args.python).absolute()))
    except (OSError, ValueError, mcp_evalenv.EvalEnvError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {count} cases to {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
