"""Write a domain of τ²-bench as an mcp-evalenv environment that runs the tools in your own clone of it."""

import argparse
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import mcp_evalenv

INSTRUCTIONS = {
    "reason_for_call": "Why you call",
    "known_info": "What you know",
    "unknown_info": "What you do not know",
    "task_instructions": "How you behave",
}

Task = dict[str, Any]


def conversation_of(task: Task, greeting: str, last_reply: str = "That is done.") -> dict[str, Any]:
    scenario = task["user_scenario"]
    told = [f"{label}: {text}" for key, label in INSTRUCTIONS.items() if (text := scenario["instructions"].get(key))]
    calls = [
        {"call": action["name"], "args": action["arguments"]}
        | ({"by": "user"} if action.get("requestor") == "user" else {})
        for action in task["evaluation_criteria"]["actions"]
    ]
    return {
        "task": greeting,
        "user": {"persona": "\n".join(filter(None, [scenario["persona"], *told]))},
        "reference": [*calls, {"say": last_reply}],
    }


def retail_case(task: Task) -> dict[str, Any]:
    criteria = task["evaluation_criteria"]
    is_judged = "NL_ASSERTION" in criteria["reward_basis"]
    assertions = (criteria.get("nl_assertions") or []) if is_judged else []
    facts = (criteria.get("communicate_info") or []) if assertions else []
    # As τ²-bench looks for them: anywhere in a message, whatever the letter case and the commas.
    replies = [{"reply": {"regex": "(?i)" + ",*".join(map(re.escape, fact.replace(",", "")))}} for fact in facts]
    return conversation_of(task, "Hello, I need some help with an order.", "; ".join(facts) or "That is done.") | {
        "goal": [{"id": "end-state", "like_reference": True}, *replies],
        "rubric": [f"Is this so? {assertion}" for assertion in assertions],
    }


def retail(data: Path) -> dict[str, Any]:
    cases = {f"retail-{task['id']}": retail_case(task) for task in json.loads((data / "tasks.json").read_bytes())}
    return {"policy": (data / "policy.md").read_text(encoding="utf-8"), "cases": cases}


def telecom_case(task: Task, task_set: str) -> dict[str, Any]:
    criteria = task["evaluation_criteria"]
    actions = criteria["actions"] if "ACTION" in criteria["reward_basis"] else []
    if {*criteria["reward_basis"]} - {"ENV_ASSERTION", "ACTION"} or any(each["compare_args"] != [] for each in actions):
        raise ValueError(f"the task {task['id']} is graded by more than assertions and the names of calls")
    goals = [
        {
            "id": f"{each['func_name']}-{n}",
            "description": f"{each['func_name']}({json.dumps(each['arguments'])}) is {each['assert_value']}",
            "sql": f"select name from assertions where id = {n} and holds",
        }
        for n, each in enumerate(criteria["env_assertions"], 1)
    ]
    return conversation_of(task, "Hello, I need some help with my phone.") | {
        "description": task["id"],
        "tags": [task_set],
        "metadata": {"initial_state": task["initial_state"], "assertions": criteria["env_assertions"]},
        "goal": [*goals, *({"id": each["name"], "call": each["name"]} for each in actions)],
        # τ²-bench allows 200 messages, and a task with nine faults needs many turns.
        "limits": {"turns": 100},
    }


def telecom(data: Path) -> dict[str, Any]:
    sets = json.loads((data / "split_tasks.json").read_bytes())
    cases = {}
    for task_set, file in (("small", "tasks_small.json"), ("base", "tasks.json")):
        tasks = {task["id"]: task for task in json.loads((data / file).read_bytes())}
        if missing := [name for name in sets[task_set] if name not in tasks]:
            raise ValueError(f"{data / file} lacks the task {missing[0]}")
        for n, name in enumerate(sets[task_set]):
            cases[f"telecom-{task_set}-{n}"] = telecom_case(tasks[name], task_set)
    parts = {"main_policy": "main_policy.md", "tech_support_policy": "tech_support_manual.md"}
    policy = "\n".join(f"<{tag}>\n{(data / file).read_text('utf-8')}\n</{tag}>" for tag, file in parts.items())
    # Only the assertions count in τ²-bench, whatever else has changed.
    allow = [{"update": entity} for entity in ("customers", "lines", "bills", "phone", "surroundings", "assertions")]
    return {"policy": policy, "allow": [*allow, {"insert": "bills"}], "cases": cases}


def prepare(clone: Path, out: Path, python: str, domain: str) -> int:
    """Write the environment, and give the number of its cases."""
    backend: dict[str, Any] = {"python": f"tau2_backend.py:{domain.title()}", "interpreter": python}
    # Without the last, importing τ²-bench downloads a list of prices.
    variables = {"TAU2_DATA_DIR": str(clone / "data"), "LOGURU_LEVEL": "ERROR", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    # τ²-bench shows the agent every exception as an error.
    backend |= {"path": [str(clone / "src")], "env": {"TAU2_DOMAIN": domain, **variables}, "refusals": ["Exception"]}
    spec: dict[str, Any] = {"version": 1, "name": f"tau2-{domain}", "backend": backend}
    spec |= (retail if domain == "retail" else telecom)(clone / "data" / "tau2" / "domains" / domain)

    def write() -> None:
        (out / "env_spec.yaml").write_text(json.dumps(spec, indent=1, ensure_ascii=False), encoding="utf-8")

    if out.exists() and any(out.iterdir()):
        raise ValueError(f"{out} is not empty")
    out.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("tau2_backend.py"), out)
    write()
    if domain == "retail":
        mark_refusals(mcp_evalenv.load(out), spec["cases"])
        write()
    return len(spec["cases"])


def mark_refusals(environment: mcp_evalenv.Environment, cases: dict[str, Any]) -> None:
    """Only playing a reference shows which of its actions are refused, and whether it changes anything."""
    for name, case in cases.items():
        with environment.start(name) as attempt:
            for step in case["reference"]:
                if "call" in step and attempt.call(step["call"], step["args"]).outcome == "refused":
                    step["outcome"] = "refused"
            attempt.finish()
            case["null_passes"] = not attempt.audit().changes and len(case["goal"]) == 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", metavar="CLONE", type=Path, help="the top folder of a clone of τ²-bench")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder for the environment")
    parser.add_argument("--python", default=sys.executable, help="a Python in which τ²-bench is installed")
    parser.add_argument("--domain", choices=["retail", "telecom"], default="retail")
    args = parser.parse_args()
    python = str(Path(shutil.which(args.python) or args.python).absolute())
    try:
        count = prepare(args.clone.resolve(), args.out, python, args.domain)
    except (OSError, ValueError, mcp_evalenv.EvalEnvError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {count} cases to {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
