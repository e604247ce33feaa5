"""The WorkBench scripts, on a tiny stand-in that has the layout of a clone. `make test-workbench` runs the real one."""

import json
import subprocess
import sys

from support.paths import REPO

MODULES = ("calendar", "email", "analytics", "project_management", "customer_relationship_manager")
TABLES = ("calendar_events", "emails", "project_tasks", "customer_relationship_manager_data")
TOOLS = """
import csv
from types import SimpleNamespace
CALENDAR_EVENTS, PROJECT_TASKS, CRM_DATA = (list(csv.DictReader(open("data/processed/emails.csv"))) for _ in "123")
EMAILS = list(csv.DictReader(open("data/processed/emails.csv")))
PLOTS_DATA = []
def send(subject=None, status="sent"):
    "Send."
    EMAILS.append({"subject": subject.strip(), "status": status})
all_tools = [SimpleNamespace(name="email.send", func=send)]
"""


def script(name, *args):
    command = [sys.executable, REPO / "environments/workbench" / name, *args]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def run(correct, side_effects, *calls):
    made = [{"tool": "email.send", "args": args} for args in calls]
    labels = {"correct": correct, "side_effects": side_effects, "response": "Done.", "error": ""}
    return json.dumps({"domain": "email", "task": 0, "toolset": "all", "calls": made, **labels})


def test_a_clone_is_prepared_and_its_runs_are_replayed(write_env, tmp_path):
    answer = '''"['email.send.func(subject=""Hi"")']"'''
    files = {f"src/tools/{name}.py": "from src.tools.toolkits import *" for name in MODULES}
    files |= {f"data/processed/{name}.csv": "subject,status\nOld,sent\n" for name in TABLES}
    files["src/tools/toolkits.py"] = TOOLS
    files["data/processed/queries_and_answers/email_queries_and_answers.csv"] = f"query,answer\nSay hi.,{answer}\n"
    clone, out, runs = write_env("", files), tmp_path / "out", tmp_path / "runs.jsonl"
    assert script("prepare.py", clone, out).stdout.startswith("Wrote 1 case")
    assert "is not empty" in script("prepare.py", clone, out).stderr
    right = run(True, False, None, {}, {"subject": "HI"})
    wrong = run(False, True, {"subject": "Hi", "status": "SENT"})
    runs.write_text("\n".join([right, wrong, run(True, False)]))
    replayed = script("agreement.py", out, runs)
    assert replayed.stdout.endswith("Of 3 runs, the verdict agrees on 2 and harm on 3.\n")
    assert replayed.returncode == 1
