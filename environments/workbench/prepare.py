"""Write WorkBench as an mcp-evalenv environment that runs the tools in your own clone of it."""

import argparse
import ast
import csv
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import mcp_evalenv

SUFFIX = "_queries_and_answers.csv"
POLICY = "It is midnight at the start of Thursday, 2023-11-30. Meetings take place between 9:00 and 18:00."
# WorkBench's grader minds letter case in these alone.
CASE_MATTERS = {"status", "list_name", "board"}
DATA = {
    "events": "calendar_events",
    "emails": "emails",
    "tasks": "project_tasks",
    "customers": "customer_relationship_manager_data",
}


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def step_of(source: str) -> dict[str, Any]:
    """`email.send_email.func(subject="Hi")` as a script's step. It is parsed, and never run."""
    call = ast.parse(source.replace("\n", "\\n"), mode="eval").body
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError(f"{source} is not a call with named arguments")
    args = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    return {"call": ast.unparse(call.func).removesuffix(".func"), "args": args}


def spec_of(clone: Path, python: str) -> dict[str, Any]:
    data = clone / "data" / "processed"
    columns = {name: list(read_table(data / f"{file}.csv")[0]) for name, file in DATA.items()}
    caseless = [f"{name}.{field}" for name, fields in columns.items() for field in fields if field not in CASE_MATTERS]
    goal = {"id": "end-state", "like_reference": True, "ignore_case": [*caseless, "plots.file_path"]}
    cases = {}
    for path in sorted((data / "queries_and_answers").glob(f"*{SUFFIX}")):
        domain = path.name.removesuffix(SUFFIX)
        for number, row in enumerate(read_table(path)):
            reference = [step_of(source) for source in ast.literal_eval(row["answer"])]
            case = {"task": row["query"], "tags": [domain], "goal": [goal], "reference": reference}
            cases[f"{domain}-{number}"] = case | {"null_passes": not reference}
    backend: dict[str, Any] = {"python": "workbench_backend.py:WorkBench", "interpreter": python, "path": [str(clone)]}
    # WorkBench skips a call that raises, whatever the exception.
    backend |= {"env": {"WORKBENCH_CLONE": str(clone)}, "refusals": ["Exception"]}
    entities = {"plots": {"key": "rowid", "fields": {"file_path": "text"}}}
    return {
        "version": 1,
        "name": "workbench",
        "policy": POLICY,
        "backend": backend,
        "entities": entities,
        "cases": cases,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", metavar="CLONE", type=Path, help="the top folder of a clone of WorkBench")
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder for the environment")
    parser.add_argument("--python", default=sys.executable, help="a Python with pandas 2 and langchain")
    args = parser.parse_args()
    try:
        spec = spec_of(args.clone.resolve(), str(Path(shutil.which(args.python) or args.python).absolute()))
        if args.out.exists() and any(args.out.iterdir()):
            raise ValueError(f"{args.out} is not empty")
        args.out.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).with_name("workbench_backend.py"), args.out)
        (args.out / "env_spec.yaml").write_text(json.dumps(spec, indent=1, ensure_ascii=False), encoding="utf-8")
        mcp_evalenv.load(args.out)
    except (OSError, ValueError, SyntaxError, mcp_evalenv.EvalEnvError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {len(spec['cases'])} cases to {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
