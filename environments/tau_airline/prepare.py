"""Write τ-bench's airline domain as an mcp-evalenv environment, from your own clone of τ-bench."""

import argparse
import json
import re
import shutil
import sys
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import yaml

import mcp_evalenv
from mcp_evalenv import Environment, EvalEnvError, SpecError

if TYPE_CHECKING:
    from .tau_clone import Clone, Record, Run, read_clone
else:
    from tau_clone import Clone, Record, Run, read_clone

HERE = Path(__file__).parent
SPEC = "env_spec.yaml"
GREETING = "Hello, I need some help with my travel."


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# An id such as 12E345 is a number in a spec, though not in YAML 1.1, so it needs quotes.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?[\d.]+[eE][-+]?\d+$"), list("-0123456789"))


def prepare(clone: Clone, out: Path) -> list[str]:
    """Write the environment, and give its cases. `out` is touched only once all of it has compiled."""
    first_trials = [next(trials) for _, trials in groupby(clone.runs, lambda run: run.task_id)]
    with TemporaryDirectory(prefix="tau-airline-") as scratch:
        # Not the scratch folder itself, whose private mode `out` would take on.
        draft = Path(scratch, "draft")
        _write_domain(clone, draft)
        _check_overwrites(draft, out)
        # Only playing a reference shows which of its actions are refused.
        _write_spec(draft, {"blank": {"task": GREETING, "goal": [{"reply": "anything"}]}})
        try:
            environment = mcp_evalenv.load(draft)
        except SpecError as error:
            problem = error.problems[0]
            raise EvalEnvError(
                f"the clone's data is not as τ-bench has it at commit 59a200c: "
                f"{Path(problem.file).stem}{problem.path}: {problem.cause}"
            ) from None
        cases = {run.case: _case(run, environment) for run in first_trials}
        _write_spec(draft, cases)
        shutil.copytree(draft, out, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return list(cases)


def _check_overwrites(draft: Path, out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise EvalEnvError(f"{out} is a file\n  Give a folder for the environment.")
    mark = (HERE / "domain.yaml").read_bytes().splitlines()[0]
    if (out / SPEC).is_file() and (out / SPEC).read_bytes().startswith(mark):
        return
    for name in [Path(SPEC), *(path.relative_to(draft) for path in draft.rglob("*.*"))]:
        if (out / name).exists():
            raise EvalEnvError(f"{out / name} exists, and this script did not write it\n  Give a new or empty folder.")


def _write_domain(clone: Clone, folder: Path) -> None:
    shutil.copytree(HERE / "handlers", folder / "handlers", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "policy.md").write_text(clone.runs[0].traj[0].content or "", encoding="utf-8")
    (folder / "data").mkdir()
    for name, rows in _tables(clone).items():
        lines = ",\n".join(map(json.dumps, rows))
        (folder / "data" / f"{name}.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")


def _tables(clone: Clone) -> dict[str, list[Record]]:
    users, flights = clone.users.items(), clone.flights.items()
    return {
        "users": [{"user_id": user_id, **_without(user, "payment_methods")} for user_id, user in users],
        "payment_methods": [
            {"user_id": user_id, **method} for user_id, user in users for method in user["payment_methods"].values()
        ],
        "reservations": list(clone.reservations.values()),
        "flights": [_without(flight, "dates") for _, flight in flights],
        "flight_days": [
            {"flight_number": number, "date": date, "status": day.get("status"), "details": _without(day, "status")}
            for number, flight in flights
            for date, day in flight["dates"].items()
        ],
        "airports": [{"code": code, "city": city} for code, city in _airports(clone).items()],
    }


def _airports(clone: Clone) -> Record:
    """The data files name no cities, but a recorded answer does. Without one, each code stands for itself."""
    for message in (message for run in clone.runs for message in run.traj):
        if message.role == "tool" and message.name == "list_all_airports":
            with suppress(ValueError, TypeError):
                return dict(json.loads(message.content or ""))
    codes = (flight.get(end, "") for flight in clone.flights.values() for end in ("origin", "destination"))
    return {code: code for code in map(str, codes)}


def _case(run: Run, environment: Environment) -> Record:
    task = run.info.task
    replies = [
        {
            "id": f"states-{output}" if output.isdecimal() else f"states-output-{n}",
            "description": f"Tells the customer {output}, commas and letter case aside.",
            "reply": {"regex": _stating(output)},
        }
        for n, output in enumerate(dict.fromkeys(task.outputs), 1)
    ]
    return {
        "task": _opening(run),
        "user": {"persona": task.instruction},
        "goal": [{"id": "end-state", "like_reference": True}, *replies],
        "reference": _reference(run, environment),
    }


def _opening(run: Run) -> str:
    """What the simulated customer said first, unless that gave away its instruction."""
    said = next((message.content for message in run.traj if message.role == "user"), None)
    return said if said and run.info.task.instruction not in said else GREETING


def _stating(output: str) -> str:
    """A regex for: the output occurs in the message once that is lower-cased and stripped of commas."""
    characters = ("(?!)" if character == "," else re.escape(character) for character in output.lower())
    return ("(?i)" if output.lower() != output.upper() else "") + ",*".join(characters)


def _reference(run: Run, environment: Environment) -> list[Record]:
    script: list[Record] = []
    with environment.start("blank") as attempt:
        for action in run.info.task.actions:
            outcome = attempt.call(action.name, action.kwargs).outcome
            if outcome == "fault":
                cause = attempt.audit().calls[-1].cause
                raise EvalEnvError(f"{run.case}: its reference action {action.name} fails on the clone's data: {cause}")
            script.append(
                {"call": action.name, "args": action.kwargs} | ({} if outcome == "ok" else {"outcome": outcome})
            )
    if outputs := run.info.task.outputs:
        script.append({"say": "; ".join(outputs)})
    return script


def _write_spec(folder: Path, cases: dict[str, Record]) -> None:
    text = yaml.dump({"cases": cases}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=116)
    (folder / SPEC).write_text(f"{(HERE / 'domain.yaml').read_text(encoding='utf-8')}\n{text}", encoding="utf-8")


def _without(record: Record, name: str) -> Record:
    return {key: value for key, value in record.items() if key != name}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", metavar="TAU_BENCH_DIR", type=Path, help="the top folder of a clone of τ-bench")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write the environment into")
    args = parser.parse_args()
    try:
        cases = prepare(read_clone(args.clone), args.out)
    except EvalEnvError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"error: cannot write {args.out}: {error.strerror or error}", file=sys.stderr)
        return 2
    print(f"Wrote {len(cases)} cases, {cases[0]} to {cases[-1]}, to {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
