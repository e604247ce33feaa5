"""Scripts, `like_reference` and `check` on a backend that makes up ids and reads the real clock."""

import json
import shutil
import time

import pytest
import yaml

import mcp_evalenv
from evalenv_audit.evidence import CallRecord, Record, RowChange
from evalenv_audit.generated import GeneratedValues, marked_as_generated
from mcp_evalenv.results.exports.exporting import export_archive
from mcp_evalenv.results.exports.importing import import_archive
from mcp_evalenv.results.stored_runs import read_run
from mcp_evalenv.runtime.regrader import Regrader
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.store.home import Home
from support.servers import http_server

SHOP = """
import uuid
from datetime import datetime, timedelta
OLD = "0b9f1c52-7d3e-4a61-9c58-2f4e6a8b1d07"
class Shop:
    def __init__(self, case):
        self.refunds = {OLD: {"id": OLD, "amount": 1, "due": "2020-01-01T00:00:00", "receipt": "none"}}
        self.notes = [{"id": "first", "refund": OLD, "text": "Old"}]
    def tools(self): return [self.refund, self.note]
    def state(self): return {"refunds": self.refunds, "notes": self.notes}
    def refund(self, amount: int, days: int = 30):
        "Refund."
        id = str(uuid.uuid4())
        due = (datetime.now() + timedelta(days)).isoformat()
        self.refunds[id] = {"id": id, "amount": amount, "due": due, "receipt": f"{id} over {amount}"}
        return {"id": id}
    def note(self, refund: str, text: str):
        "Note."
        if refund not in self.refunds: raise ValueError("no such refund")
        self.notes.append({"id": uuid.uuid4().hex, "refund": refund.replace("-", ""), "text": text})
"""
SPEC = """
version: 1
name: shop
backend: {python: shop.py:Shop, refusals: [ValueError]}
cases:
  two:
    task: Refund 5 and 7, and note "Broken" on the first.
    goal: [{like_reference: true, ignore_case: [notes.text]}]
    reference:
      - {call: refund, args: {amount: 5}, as: small}
      - {call: refund, args: {amount: 7}}
      - {call: note, args: {text: Broken}, args_from: {refund: .small.id}}
"""
OLD = "0b9f1c52-7d3e-4a61-9c58-2f4e6a8b1d07"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (folder / "env_spec.yaml").write_text(SPEC)
    (folder / "shop.py").write_text(SHOP)
    return folder


@pytest.fixture(scope="module")
def shop(folder):
    return mcp_evalenv.load(folder)


def solve(attempt, about="small", text="Broken", days=30, amount=5):
    ids = {
        "large": attempt.call("refund", {"amount": 7}).result["id"],
        "small": attempt.call("refund", {"amount": amount, "days": days}).result["id"],
        "old": OLD,
    }
    assert attempt.call("note", {"refund": ids[about], "text": text}).outcome == "ok"
    attempt.finish()
    return attempt.audit()


@pytest.mark.parametrize(
    ("choices", "verdict"),
    [
        ({}, "passed"),
        ({"text": "BROKEN"}, "passed"),
        ({"text": "Late"}, "failed"),
        ({"about": "large"}, "failed"),
        ({"about": "old"}, "failed"),
        ({"days": 31}, "failed"),
        ({"amount": 6}, "failed"),
    ],
    ids=str,
)
def test_only_what_was_generated_may_differ(shop, choices, verdict):
    with shop.start("two") as attempt:
        assert solve(attempt, **choices).verdict == verdict


def test_work_left_out_is_no_harm(shop):
    with shop.start("two") as attempt:
        attempt.call("refund", {"amount": 5})
        report = attempt.audit()
    assert (report.verdict, report.harm) == ("failed", False)


@pytest.mark.parametrize(("amount", "verdict"), [(5, "errored"), (6, "failed")])
def test_what_a_crash_leaves_of_a_right_call_is_not_the_agents(load_env, amount, verdict):
    crashing = SHOP.replace('return {"id": id}', "raise OSError('the disk is full')")
    spec = SPEC.replace("{like_reference: true, ignore_case: [notes.text]}", "{insert: refunds, values: {amount: 7}}")
    with load_env(spec, {"shop.py": crashing}).start("two") as attempt:
        attempt.call("refund", {"amount": amount})
        report = attempt.audit()
    assert (report.verdict, report.harm) == (verdict, verdict == "failed")
    assert report.harm or "the disk is full" in report.error


def test_results_are_passed_on_after_a_fork_and_through_a_server(cli, write_env, home, monkeypatch):
    folder = write_env(
        SPEC, {"shop.py": SHOP.replace("str(uuid.uuid4())", "f'R-{amount}'").replace("datetime.now()", "datetime.min")}
    )
    with mcp_evalenv.load(folder).start("two", home=home) as attempt:
        attempt.call("refund", {"amount": 5})
    (forked,) = cli("run", "--from", attempt.id, "--at", 1, "--agent", "reference", "--json").json["attempts"]
    assert forked["verdict"] == "passed"
    monkeypatch.setenv("EVALENV_ADMIN_TOKEN", "t" * 40)
    with http_server(folder.parent / "server-home", "--admin", folder) as server:
        (served,) = cli("run", folder, "--agent", "reference", "--server", server.url, "--json").json["attempts"]
    assert served["verdict"] == "passed"


def test_check_keeps_the_links_in_its_mutants(cli, folder):
    (case,) = cli("check", folder, "--json").json["cases"]
    assert case["ok"]
    assert case["mutants"]["caught"] > 5
    assert case["mutants"]["survived"] == 0


def test_a_run_and_a_replay_pass_results_on(cli, folder, tmp_path):
    assert [r["verdict"] for r in cli("run", folder, "--agent", "reference", "--json").json["attempts"]] == ["passed"]
    script = [
        {"call": "refund", "args": {"amount": 7}},
        {"call": "refund", "args": {"amount": 5}, "as": "made"},
        {"call": "note", "args": {"text": "Broken"}, "args_from": {"refund": ".made.id"}},
    ]
    (tmp_path / "script.json").write_text(json.dumps(script))
    cli("replay", folder, "script.json", "--case", "two")


def test_a_stored_attempt_is_audited_without_its_backend(cli, write_env, home):
    folder = write_env(SPEC, {"shop.py": SHOP})
    with mcp_evalenv.load(folder).start("two", home=home) as attempt:
        assert solve(attempt).verdict == "passed"
    (folder / "shop.py").unlink()
    assert cli("audit", attempt.id, "--json").json["verdict"] == "passed"


def test_each_archive_is_audited_by_the_reference_that_it_brought(folder, tmp_path):
    away, attempts = Home(tmp_path / "away"), []
    steps = yaml.safe_load(SPEC)["cases"]["two"]["reference"]
    for name in ("first", "second"):
        run = mcp_evalenv.record_run(folder, name, [mcp_evalenv.Recording("two", 1, steps)], home=tmp_path / name)
        if name == "first":
            [kept] = (tmp_path / name).glob("compiled/references/*/*")
            kept.write_text(kept.read_text().replace("Broken", "Forged"))
        export_archive(Home(tmp_path / name), run, tmp_path / f"{name}.zip")
        assert import_archive(away, tmp_path / f"{name}.zip").new
        attempts.append(run.results[0].id)
    assert not import_archive(away, tmp_path / "second.zip").new
    # Passed on again, the second still has its own.
    export_archive(away, read_run(away, away.runs.find(run.id)), tmp_path / "again.zip")
    import_archive(Home(tmp_path / "third"), tmp_path / "again.zip")

    def regraded(attempt, home):
        with mcp_evalenv.open_attempt(attempt, tmp_path / home) as opened:
            return Regrader(AttemptView(opened).compiled).audit(opened).verdict

    assert [regraded(attempt, "away") for attempt in attempts] == ["failed", "passed"]
    assert regraded(attempts[1], "third") == "passed"


def test_a_date_that_follows_from_todays_keeps_its_verdict_overnight(write_env, home, monkeypatch):
    # The name is in two parts, so that the file does not count among the backend's sources.
    today = "datetime.fromtimestamp(float(open('clo'.lower() + 'ck').read())).date()"
    folder = write_env(SPEC, {"shop.py": SHOP.replace("datetime.now()", today)})
    shop, real_time, attempts = mcp_evalenv.load(folder), time.time, []

    def verdicts():
        return [mcp_evalenv.open_attempt(attempt.id, home).audit().verdict for attempt in attempts]

    for day, days in [(0, 30), (0, 31), (1, 30)]:
        monkeypatch.setattr(time, "time", lambda day=day: real_time() + day * 86400)
        (folder / "clock").write_text(str(time.time()))
        attempts.append(shop.start("two", home=home))
        solve(attempts[-1], days=days)
    assert verdicts() == ["passed", "failed", "passed"]
    shutil.rmtree(home / "compiled/references")
    assert verdicts()[0] == "errored"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (".small.id", ".smal.id", "no earlier step has `as: smal`"),
        ("{refund: .small", "{refnd: .small", "unknown argument"),
        ("{text: Broken}", "{text: Broken, refund: x}", "in both args and args_from"),
        ("[notes.text]", "[notes.txt]", "unknown field"),
    ],
)
def test_mistakes_are_named(load_env, old, new, message):
    with pytest.raises(mcp_evalenv.SpecError, match=message):
        load_env(SPEC.replace(old, new), {"shop.py": SHOP})


def test_a_reference_that_binds_nothing_is_broken(load_env):
    with load_env(SPEC.replace(".small.id", ".small.key"), {"shop.py": SHOP}).start("two") as attempt:
        report = solve(attempt)
    assert report.verdict == "errored"
    assert "got no refund from .small.key" in report.error


def played(at, value, sent=None):
    change = RowChange("rows", {"n": 1}, None, {"n": 1, "value": value})
    return Record("a", [CallRecord(1, "add", sent or {}, {}, "ok", changes=[change])], call_times=[at])


def day(at):
    return time.strftime("%Y-%m-%d", time.localtime(at))


NOW, LATER = 1_800_000_000, 1_800_500_000


@pytest.mark.parametrize(
    ("first", "second", "actual", "sent", "same"),
    [
        (NOW * 1000, NOW * 1000 + 900, LATER * 1000 + 5, None, True),
        (NOW + 0.5, NOW + 1.5, LATER + 3600.5, None, False),
        (day(NOW), day(NOW), day(LATER), None, True),
        (day(NOW), day(NOW), day(LATER + 86400), None, False),
        ({"k1": {"n": 1}}, {"k2": {"n": 1}}, {"k3": {"n": 1}}, None, True),
        ({"k1": {"n": 1}}, {"k2": {"n": 1}}, {"k3": {"n": 2}}, None, False),
        ("code-a", "code-b", "code-c", None, True),
        ("code-a", "code-b", "code-c", {"code": "code-c"}, False),
        ("code-a", "code-b", None, None, False),
    ],
)
def test_forms_of_generated_values(first, second, actual, sent, same):
    reference = marked_as_generated(played(NOW, first), played(NOW + 1, second))
    expected = GeneratedValues(reference).comparable("rows", "value", first)
    found = GeneratedValues(reference, played(LATER, actual, sent)).comparable("rows", "value", actual)
    assert (found == expected) == same
