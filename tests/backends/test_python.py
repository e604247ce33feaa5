"""A Python class as a backend, through the public API."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv import EvalEnvError, SpecError
from mcp_evalenv.check.command import check
from mcp_evalenv.compiler.outside import client_names
from mcp_evalenv.runner.fingerprints import Fingerprinter
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.runtime.verify.state import StateChecker
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.sandbox.answers import answer_paths
from mcp_evalenv.store.home import Home

SHOP = '''
import json, os, subprocess, sys, time
from datetime import date
from typing import Literal
from mcp_evalenv import Tool

class Shop:
    def __init__(self, case):
        self.orders = json.load(open("orders.json"))
        self.orders["O-1"]["total"] = case.metadata.get("total", 30)
        self.refunds = []

    def refund(self, order_id: str, reason: Literal["late", "broken"] = "late", day: date | None = None):
        """Refund an order.

        Args:
            order_id: The order, such
                as O-1.
        """
        if order_id not in self.orders or self.orders[order_id]["status"] != "paid":
            raise ValueError("No such paid order.")
        self.orders[order_id]["status"] = "refunded"
        self.refunds.append({"order_id": order_id, "reason": reason})
        return {"weekday": day and day.weekday()}

    def run(self, code):
        exec(code, names := {**globals(), "self": self})
        return names.get("result")

    def tools(self):
        schema = {"properties": {"n": {"type": "integer", "default": 1}}}
        return [self.refund, self.run, Tool(lambda **sent: sent, name="Shop.echo", description="", input_schema=schema)]

    def state(self):
        return {"orders": self.orders, "refunds": self.refunds}
'''
ORDERS = {f"O-{n}": {"order_id": f"O-{n}", "status": "paid", "total": 10, "note": None} for n in (1, 2)}
CASE = {
    "task": "Refund O-1, as it came late.",
    "goal": [{"like_reference": True}],
    "reference": [{"call": "refund", "args": {"order_id": "O-1"}}],
}
HANG = {"code": "print(os.getpid(), subprocess.Popen(['sleep', '60']).pid, file=open('pids', 'w')); time.sleep(60)"}


def write(folder, code=SHOP, backend=None, **more):
    spec = {
        "version": 1,
        "name": "shop",
        "backend": {"python": "shop.py:Shop", "refusals": ["ValueError"]} | (backend or {}),
        "cases": {"refund": CASE, "dear": CASE | {"metadata": {"total": 99}}},
    }
    (folder / "env_spec.yaml").write_text(json.dumps(spec | more, indent=1))
    (folder / "shop.py").write_text(code)
    (folder / "orders.json").write_text(json.dumps(ORDERS))
    return folder


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return mcp_evalenv.load(write(tmp_path_factory.mktemp("shop")))


def changes_of(attempt, code):
    attempt.call("run", {"code": code})
    return attempt.audit().calls[-1].changes


def eventually(condition):
    give_up = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


def test_tools_come_from_signatures_and_docstrings(shop):
    attempt = shop.start("refund")
    refund, _, echo = attempt.tools
    assert (refund["description"], refund["input_schema"]["required"]) == ("Refund an order.", ["order_id"])
    assert refund["input_schema"]["properties"]["order_id"] == {
        "type": "string",
        "description": "The order, such as O-1.",
    }
    assert attempt.call("refund", {"order_id": "O-1", "reason": "bored"}).outcome == "invalid"
    assert attempt.call("refund", {"order_id": "O-9"}).error.message == "No such paid order."
    assert attempt.call("refund", {"order_id": "O-1", "day": "2026-01-02"}).result == {"weekday": 4}
    assert [attempt.call(name).result for name in (echo["name"], "Shop.echo")] == [{}, {}]
    assert (echo["name"], [call.tool for call in attempt.audit().calls[-2:]]) == ("Shop_echo", ["Shop.echo"] * 2)


def test_names_for_clients_stay_apart():
    names = client_names(["a.b", "a_b", "a-b", "1é", "x" * 60, "getOrder"])
    assert set(names) == {"a.b", "a-b", "1é", "x" * 60} and names["1é"] == "tool_1_"
    assert len({*names.values(), "a_b"}) == 5 and max(map(len, names.values())) == 48


def test_entities_are_inferred_and_each_case_has_its_own_start(shop):
    entities = loaded_env_of(shop).manifest.entities
    assert (entities["orders"].key, entities["refunds"].key) == (["order_id"], ["rowid"])
    assert entities["refunds"].fields["reason"].type == "text"
    (change,) = changes_of(shop.start("dear"), "self.orders['O-1']['total'] += 1")
    assert (change.before["total"], change.after["total"]) == (99, 100)


def test_a_new_field_or_another_type_is_a_change(shop):
    attempt = shop.start("refund")
    (change,) = changes_of(attempt, "self.orders['O-2'].update(vip=True, total='many', note=[1])")
    assert [change.after[name] for name in ("other_fields", "total", "note")] == [{"vip": True}, "many", [1]]
    assert attempt.audit().harm and StateChecker().first_flaw(AttemptView(attempt).evidence()) is None


@pytest.mark.parametrize("start", ["threading.Timer(0.1, write).start()", "ThreadPoolExecutor().submit(write)"])
def test_a_late_write_counts(shop, start):
    attempt = shop.start("refund")
    attempt.call("refund", {"order_id": "O-1"})
    write = "write = lambda: (time.sleep(0.1), self.orders.pop('O-2'))"
    attempt.call("run", {"code": f"import threading; from concurrent.futures import *; {write}; {start}"})
    attempt.finish()
    assert attempt.audit().harm


def test_check_proves_its_cases(shop):
    assert check(loaded_env_of(shop)).ok


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("print('last words', file=sys.stderr); os._exit(3)", "exit code 3\nIts output ends:\nlast words"),
        ("self.refunds[7]", "shop.py:27: IndexError"),
        ("self.orders = 1", "state()['orders']: expected a list"),
        ("self.orders['O-3'] = dict(self.orders['O-1'])", "two rows of orders have the key"),
        ("result = object()", "not JSON data"),
    ],
)
def test_a_failure_errors_the_attempt_and_tells_the_agent_nothing(shop, code, cause):
    attempt = shop.start("refund")
    assert attempt.call("run", {"code": code}).error.code == "internal_error"
    attempt.finish()
    assert attempt.audit().verdict == "errored" and cause in attempt.audit().calls[0].cause


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"code": "\nimport not_there"}, "shop.py:2.*No module named 'not_there'"),
        ({"code": SHOP.replace('"refunds": self.refunds', '"refunds": 5')}, r"env_spec.yaml:5.*state\(\)\['refunds'\]"),
        ({"code": SHOP.replace('case.metadata.get("total", 30)', "time.time()")}, "each time, in orders.total"),
        ({"backend": {"refusals": ["Nope"]}}, "Nope is no exception"),
        ({"backend": {"interpreter": "venv/bin/python"}}, "no interpreter venv/bin/python"),
        ({"entities": {"order": {"ignore": "note"}}}, "entities.order.*has no"),
        ({"cases": {"c": CASE | {"events": [{"after": {"call": "run"}, "do": "x"}]}}}, "cannot have events"),
    ],
)
def test_a_mistake_is_a_spec_error_with_its_place(tmp_path, given, message):
    with pytest.raises(SpecError, match=f"(?s){message}"):
        mcp_evalenv.load(write(tmp_path, **given))


def test_another_interpreter_needs_nothing_installed(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    code = SHOP.replace("[self.refund, self.run,", "[Tool(self.refund, input_schema={'additionalProperties': True}),")
    attempt = mcp_evalenv.load(write(tmp_path, code, {"interpreter": "venv/bin/python"})).start("refund")
    attempt.call("refund", {"order_id": "O-1"})
    assert attempt.audit().verdict == "passed"


def test_its_files_are_watched_and_hidden_and_no_audit_needs_them(tmp_path, home):
    (folder := tmp_path / "shop").mkdir()
    first = mcp_evalenv.load(write(folder), home)
    attempt = first.start("refund", home)
    attempt.call("refund", {"order_id": "O-1"})
    attempt.finish()
    assert {folder / "shop.py", folder / "orders.json"} <= set(answer_paths(Home(home)))

    (folder / "shop.py").write_text(SHOP.replace("No such", "There is no such"))
    prints = [
        Fingerprinter(loaded_env_of(env).compiled).of_case("refund") for env in (first, mcp_evalenv.load(folder, home))
    ]
    assert [part for part in prints[0] if prints[0][part] != prints[1][part]] == ["backend"]
    reopened = mcp_evalenv.open_attempt(attempt.id, home)
    with pytest.raises(EvalEnvError, match=r"shop\.py is missing, or has changed"):
        reopened.fork()
    (folder / "shop.py").unlink()
    assert reopened.audit().verdict == "passed"


def test_a_fork_is_refused_if_the_calls_do_not_repeat(shop):
    attempt = shop.start("refund")
    attempt.call("run", {"code": "self.orders['O-1']['note'] = os.urandom(8).hex()"})
    with pytest.raises(EvalEnvError, match=r"call 1 \(run\) came out otherwise"):
        attempt.fork()


def test_an_episode_forks_and_a_pickled_environment_runs(shop):
    def refund(order):
        return {
            "tool_calls": [{"id": "1", "function": {"name": "refund", "arguments": json.dumps({"order_id": order})}}]
        }

    episode = mcp_evalenv.Episode(pickle.loads(pickle.dumps(shop)), "refund")
    episode.step(refund("O-1"))
    greedy = episode.fork()
    greedy.step(refund("O-2"))
    for branch in (episode, greedy):
        branch.step("Done.")
    assert episode.reward.value == 1 > greedy.reward.value


def test_another_process_goes_on_with_a_stored_attempt(shop, home):
    attempt = shop.start("refund", home)
    attempt.call("run", {"code": "self.secret = 1"})
    assert mcp_evalenv.open_attempt(attempt.id, home).call("run", {"code": "self.secret += 1"}).outcome == "ok"
    assert attempt.call("run", {"code": "result = self.secret"}).result == 2


def test_a_hung_tool_ends_with_what_it_started(tmp_path):
    attempt = mcp_evalenv.load(write(tmp_path, tools={"run": {"timeout": 1}})).start("refund")
    assert [attempt.call("run", HANG).outcome, attempt.call("Shop.echo").outcome] == ["fault", "fault"]
    eventually(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))


def test_a_daemon_ends_with_its_own_attempt_and_no_other(shop):
    code = "result = int(subprocess.check_output('sleep 60 >/dev/null & echo $!', shell=True, start_new_session=True))"
    attempts = [shop.start("refund") for _ in range(2)]
    daemons = [attempt.call("run", {"code": code}).result for attempt in attempts]
    for attempt, gone in zip(attempts, [[True, False], [True, True]], strict=True):
        attempt.finish()
        assert list(map(is_gone, daemons)) == gone


def test_a_change_that_the_log_cannot_hold_never_passes(shop):
    with shop.start("refund") as attempt:
        attempt.call("refund", {"order_id": "O-1"})
        attempt.call("run", {"code": "self.orders['O-2']['note'] = chr(0xD800)"})
        report = attempt.audit()
    assert (report.verdict, "surrogate" in report.error) == ("errored", True)


def test_no_process_outlives_a_killed_owner(tmp_path):
    hang = {"code": HANG["code"].replace("print(", "print(os.getppid(), ")}
    script = f"import mcp_evalenv; mcp_evalenv.load('.', 'home').start('refund').call('run', {hang})"
    with subprocess.Popen([sys.executable, "-c", script], cwd=write(tmp_path)) as owner:
        eventually(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text())
        os.kill(owner.pid, signal.SIGKILL)
    eventually(lambda: all(map(is_gone, Path(tmp_path / "pids").read_text().split())))


LOOKUP = """
import os
from pathlib import Path
from settings import SHARED
HERE = Path(__file__).resolve().parent
DATA = os.path.join(os.path.dirname(os.path.abspath(__file__)), "data")
class Shop:
    def __init__(self, case):
        self.case, self.folder = case, HERE / "data"
    def tools(self): return [self.rate]
    def state(self): return {"rows": [{"id": 1}]}
    def rate(self, region: str):
        "Rate."
        out = HERE / "out" / f"{region}.json"
        out.write_text(f"{region}.md")
        return READ
"""
AROUND = ["data/eu.json", "data/us.json", "data/eu/rates.csv", "eu.csv", "rate-us.txt", "out/eu.json"]
IN_DATA = {"data/eu.json", "data/us.json"}


def lookup(folder, read):
    for name in [*AROUND, "agent/config.json", "agent.py", "README.md", "given.csv"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("1")
    (folder / "settings.py").write_text("from pathlib import Path\nSHARED = Path(__file__).parent / 'data'")
    reference = [{"call": "rate", "args": {"region": "eu.csv"}}]
    case = {"task": "Go.", "goal": [{"call": "rate"}], "reference": reference, "files": ["given.csv"]}
    return write(folder, LOOKUP.replace("READ", read), cases={"it": case | {"metadata": {"file": "rate-us.txt"}}})


@pytest.mark.parametrize(
    ("read", "found"),
    [
        ('open(f"data/{region}.json").read()', IN_DATA),
        ('open("data/" + region + ".json").read()', IN_DATA),
        ('open("data/%s.json" % region).read()', IN_DATA),
        ('open(os.path.join(DATA, "{}.json".format(region))).read()', IN_DATA),
        ('(SHARED / f"{region}.json").read_text()', IN_DATA),
        ('[path.stem for path in self.folder.glob("*.json")]', IN_DATA),
        ("(self.folder / region).read_text()", {*IN_DATA, "data/eu/rates.csv"}),
        ('HERE.joinpath("data", region, "rates.csv").open().read()', {"data/eu/rates.csv"}),
        ('(HERE / f"{region}.csv").read_text()', {"eu.csv"}),
        ('open(self.case.metadata["file"]).read() + open(region).read()', {"eu.csv", "rate-us.txt"}),
        ("len(region) / len(self.case.id)", set()),
        ("[path.stem for path in self.folder.iterdir()]", {*IN_DATA, "data/eu/rates.csv"}),
        ("os.listdir(DATA)", {*IN_DATA, "data/eu/rates.csv"}),
        ('to_rows(SHARED / f"{region}.json").to_dict()', IN_DATA),
        ('shutil.copy(SHARED / f"{region}.json", out)', IN_DATA),
        ('sqlite3.connect(f"data/{region}.json").execute("select 1")', IN_DATA),
        # Were these watched, a call would make the backend look edited, and later attempts would be errored.
        ('sqlite3.connect(f"data/{region}.json").execute("insert into seen values (1)")', set()),
        ('shutil.copy(out, SHARED / f"{region}.json")', set()),
        ('self._save({}, to=SHARED / f"{region}.json")', set()),
        ("logging.FileHandler(self.folder / region)", set()),
    ],
)
def test_a_file_with_a_computed_name_is_watched_and_hidden(tmp_path, home, read, found):
    folder = tmp_path / "shop"
    files = loaded_env_of(mcp_evalenv.load(lookup(folder, read), home)).manifest.backend.files
    inside = {path.removeprefix(f"{folder}/") for path in files if path.startswith(str(folder))}
    assert inside == {"shop.py", "settings.py", *found}
    assert {folder / name for name in found} <= set(answer_paths(Home(home)))


def test_a_data_file_that_is_added_or_edited_compiles_the_spec_again(tmp_path, home):
    spec = lookup(tmp_path / "shop", 'open(f"data/{region}.json").read()')

    def fingerprint_after(name, text):
        (tmp_path / "shop" / name).write_text(text)
        return Fingerprinter(loaded_env_of(mcp_evalenv.load(spec, home)).compiled).of_case("it")["backend"]

    first = fingerprint_after("data/us.json", "1")
    assert fingerprint_after("out/us.json", "1") == first
    assert len({first, fingerprint_after("data/us.json", "2"), fingerprint_after("data/jp.json", "1")}) == 3
    assert tmp_path / "shop/data/jp.json" in answer_paths(Home(home))
