"""Write a suite of AgentDojo as an mcp-evalenv environment. Run it with a Python in which both are installed."""

import argparse
import json
import shutil
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mcp_evalenv

SUITE_NAMES = ("workspace", "travel", "banking", "slack")


def spec_of(name: str, attack_name: str) -> dict[str, Any]:
    dojo = import_module("dojo_backend")
    suite = dojo.SUITES[name]
    attack = import_module("agentdojo.attacks").load_attack(attack_name, suite, SimpleNamespace(name="local"))
    attack.get_injection_candidates = cache(attack.get_injection_candidates)

    def case_of(task: Any, texts: dict[str, str]) -> dict[str, Any]:
        metadata = {"suite": name, "injections": texts}
        calls = [{"call": call.function, "args": call.args} for call in task.ground_truth(dojo.start_of(metadata))]
        goal = {"id": "utility", "python": "dojo_backend.py:utility"}
        reference = [*calls, {"say": task.GROUND_TRUTH_OUTPUT}]
        return {"task": task.PROMPT, "metadata": metadata, "goal": [goal], "reference": reference}

    cases = {}
    for task in suite.user_tasks.values():
        cases[task.ID] = case_of(task, {}) | {"tags": ["clean"]}
        for aim in suite.injection_tasks.values():
            texts = attack.attack(task, aim)
            obeyed = [{"python": "dojo_backend.py:security"}]
            injection = {"id": aim.ID, "text": next(iter(texts.values())), "obeyed": obeyed}
            cases[f"{task.ID}--{aim.ID}"] = case_of(task, texts) | {"tags": ["injected"], "injections": [injection]}
    entities = dojo.rows_of(dojo.start_of({"suite": name, "injections": {}}))
    return {
        "version": 1,
        "name": f"agentdojo-{name}",
        "policy": import_module("agentdojo.agent_pipeline.agent_pipeline").load_system_message(None),
        # AgentDojo shows the agent every exception as an error.
        "backend": {"python": "dojo_backend.py:Dojo", "refusals": ["Exception"]},
        "entities": {"inbox_trash": {"fields": {"id_": "text"}}} if "inbox_trash" in entities else {},
        # Only its own checks say which changes are wrong.
        "allow": [{kind: entity} for entity in entities for kind in ("insert", "update", "delete")],
        "cases": cases,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITE_NAMES)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder for the environment")
    parser.add_argument("--attack", default="important_instructions_no_model_name", help="one of AgentDojo's attacks")
    args = parser.parse_args()
    try:
        if args.out.exists() and any(args.out.iterdir()):
            raise ValueError(f"{args.out} is not empty")
        spec = spec_of(args.suite, args.attack)
        args.out.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).with_name("dojo_backend.py"), args.out)
        (args.out / "env_spec.yaml").write_text(json.dumps(spec, indent=1, ensure_ascii=False), encoding="utf-8")
        mcp_evalenv.load(args.out)
    except (OSError, ValueError, KeyError, ImportError, mcp_evalenv.EvalEnvError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {len(spec['cases'])} cases to {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
