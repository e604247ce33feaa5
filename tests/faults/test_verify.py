import hashlib
import json

import apsw
import pytest
from typer.testing import CliRunner

import mcp_evalenv
from mcp_evalenv.cli.app import app
from mcp_evalenv.runtime.attempt import log_writer_of
from mcp_evalenv.store import connection


def edit(ledger, sql, *values):
    ledger.manager.home.store.rows(sql, values)


def problems(report):
    return [(problem.kind, problem.subject) for problem in report.problems]


def contents(home):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in home.rglob("*") if path.is_file()}


@pytest.fixture
def busy(ledger):
    """An attempt with every kind of entry."""
    attempt = ledger.start("eventful")
    attempt.hear("Hello.")
    calls = [
        *[("note", {"tag": tag}) for tag in ("first", "out", "unheard")],
        *[("refuse", {}), ("draw", {}), ("nothing", {}), ("note", {"tag": float("nan")})],
        *[("spin", {}), ("outside", {}), ("note", {"tag": "last"})],
    ]
    outcomes = [attempt.call(*call).outcome for call in calls]
    assert " ".join(outcomes) == "ok unavailable unavailable refused ok invalid invalid fault ok ok"
    attempt.finish("Done.")
    return attempt


def test_a_sound_home_passes_and_is_left_byte_for_byte(ledger, busy, cli):
    fork = busy.fork(4)
    fork.call("draw")
    log_writer_of(fork).note_lost_call("a note that any other reader would now log")
    ledger.manager.home.store.close()
    before = contents(ledger.home)
    assert cli("verify", "--replay", "--json").json == {
        "format": "mcp-evalenv.verify",
        "version": 1,
        "ok": True,
        "checked": {
            "environments": 1,
            "attempts": 2,
            "calls": 15,
            "replayed_calls": 13,
            "unreplayed_attempts": 0,
            "runs": 0,
        },
        "problems": [],
    }
    assert contents(ledger.home) == before


def test_every_problem_is_listed_with_its_mend(ledger, cli):
    attempts = [ledger.start() for _ in range(3)]
    for attempt, tag in zip(attempts, ("one", "two", "three"), strict=True):
        attempt.call("note", {"tag": tag})
    edit(ledger, "update log set body = '{' where body like '%one%'")
    edit(ledger, "update log set pages = null where body like '%three%'")
    lines = cli("verify", code=1).stdout.splitlines()
    assert [line.partition(":")[0] for line in lines[:4:2]] == [f"✗ attempt {attempts[n].id}" for n in (0, 2)]
    assert all("backup" in line for line in lines[1:4:2])
    assert lines[4].startswith("2 problems in 1 environment, 3 attempts")
    assert "No problems" in cli("verify", attempts[1].id).stdout
    assert "there is no attempt" in cli("verify", "unknown", code=2).stderr


def test_a_missing_home_is_bad_input_and_is_not_made(home, cli):
    assert "there is no home" in cli("verify", code=2).stderr
    assert not home.exists()


def test_a_slow_check_shows_its_progress(ledger, monkeypatch):
    ledger.start()
    monkeypatch.setattr("mcp_evalenv.cli.verify._QUIET_SECONDS", -1)
    ran = CliRunner().invoke(app, ["verify", "--json"])
    assert (json.loads(ran.stdout)["ok"], ran.stderr) == (True, "0 of 1 attempts checked\n")


LAST = "body like '%\"last\"%'"


@pytest.mark.parametrize(
    ("damage", "kind", "cause"),
    [
        ("delete from log where body like '%\"draw\"%'", "log", "gap"),
        ("delete from log where body like '%Hello%'", "log", "gap"),
        ("delete from log where body not like '%role%' and body not like '%,%'", "log", "lacks the end"),
        (f"update log set body = '[]' where {LAST}", "log", "damaged"),
        (f"update log set pages = substr(pages, 1, 30) where {LAST}", "log", "damaged"),
        (f"update log set pages = null where {LAST}", "state", "after call 10"),
        (f"update log set body = json_set(body, '$.changes', json('[]')) where {LAST}", "state", "at its end"),
        ("update log set body = replace(body, 'first', 'other')", "state", "after call 1"),
        ("update log set body = replace(body, '\"count\":7', '\"count\":9')", "state", "the events after call 4"),
    ],
)
def test_a_damaged_log_is_found_without_a_replay(ledger, busy, damage, kind, cause):
    edit(ledger, damage)
    report = ledger.verify(replay=False)
    assert problems(report) == [(kind, busy.id)]
    assert cause in report.problems[0].cause


def test_pages_that_give_no_sound_database_are_found(ledger):
    attempt = ledger.start()
    attempt.call("note", {"tag": "long", "body": "x" * 15_000})
    attempt.call("note", {"tag": "next"})
    edit(ledger, "update log set pages = null where body like '%long%'")
    (problem,) = ledger.verify(replay=False).problems
    assert problem.kind == "state"
    assert "damaged database" in problem.cause


@pytest.mark.parametrize(
    ("where", "change", "cause"),
    [
        ("draw", "'$.result.number', 5", "call 5 (draw) differs in its result.number: the log has 5,"),
        ("first", "'$.sent.tag', 'x', '$.args.tag', 'x'", "call 1 (note) differs in its changes[1].after.tag"),
        ("out", "'$.outcome', 'refused'", "call 2 (note) differs in its outcome"),
        ("unheard", "'$.shown', null", "call 3 (note) differs in its outage"),
        ("Never.", "'$.error.message', 'No.'", "call 4 (refuse) differs in its error.message"),
        ("event-1", "'$.id', 'other'", "call 4 (refuse) differs in its events[0].id"),
    ],
)
def test_a_replay_names_the_first_call_that_differs(ledger, busy, where, change, cause):
    edit(ledger, f"update log set body = json_set(body, {change}) where instr(body, ?)", json.dumps(where))
    assert ledger.verify(replay=False).ok
    (problem,) = ledger.verify().problems
    assert problem.kind == "replay"
    assert cause in problem.cause


def test_only_a_replay_runs_handlers_and_it_finds_one_that_does_not_repeat(ledger, busy, monkeypatch, tmp_path):
    monkeypatch.setenv("LEDGER_MARK", str(tmp_path / "ran"))
    monkeypatch.setenv("LEDGER_VALUE", "new")
    assert ledger.verify(replay=False).ok
    assert not (tmp_path / "ran").exists()
    assert "call 9 (outside) differs in its result.value" in ledger.verify().problems[0].cause
    assert (tmp_path / "ran").exists()


def test_a_fork_must_begin_as_its_parent_does(ledger):
    parent = ledger.start()
    parent.hear("Hello.")
    fork = parent.fork()
    edit(ledger, "update log set body = replace(body, 'Hello', 'Bye') where rowid = (select max(rowid) from log)")
    assert problems(ledger.verify()) == [("log", fork.id)]


@pytest.mark.parametrize("file", ["templates/*", "compiled/*/manifest.json", "compiled/*/files/*", "**/tools.py"])
@pytest.mark.parametrize("gone", [False, True])
def test_a_pinned_file_is_held_to_its_hash(ledger, file, gone):
    ledger.start()
    (path,) = ledger.home.glob(file)
    data = path.read_bytes()
    path.unlink()
    if not gone:
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    report = ledger.verify()
    assert problems(report) == [("environment", ledger.loaded_env.compiled.id)]
    assert path.name in report.problems[0].cause
    if "delete it" in report.problems[0].mend:
        path.unlink(missing_ok=True)
    mcp_evalenv.load(ledger.folder, ledger.home)
    assert ledger.verify().ok, "compiling again is the mend that it gives"


def test_a_replay_runs_no_handler_beside_a_file_that_was_not_pinned(ledger, busy):
    (ledger.loaded_env.compiled.sources / "time.py").write_text("")
    report = ledger.verify()
    assert (problems(report), report.checked.replayed_calls) == ([("environment", ledger.loaded_env.compiled.id)], 0)


@pytest.mark.parametrize("damage", ["index", "cut", "header", "empty", "gone"])
def test_a_damaged_store_is_found(ledger, damage):
    ledger.start().call("note", {"tag": "a"})
    store = ledger.manager.home.store
    ((page,),) = store.rows("select rootpage from sqlite_schema where name = 'attempts_by_token'")
    store.close()
    data = store.path.read_bytes()
    end = page * 4096
    damaged = {"index": data[: end - 8] + bytes(8) + data[end:], "cut": data[:9000], "header": b"?" + data[1:]}
    store.path.write_bytes(damaged.get(damage, b""))
    if damage == "gone":
        store.path.unlink()
    assert set(problems(ledger.verify())) == {("store", str(store.path))}


def test_an_older_store_is_checked_and_not_upgraded(ledger, monkeypatch):
    ledger.start().call("note", {"tag": "a"})
    ledger.manager.home.store.close()
    before = contents(ledger.home)
    monkeypatch.setattr(connection, "MIGRATIONS", [*connection.MIGRATIONS, "create table later (id)"])
    report = ledger.verify()
    assert (report.problems, report.checked.replayed_calls) == ([], 1)
    assert contents(ledger.home) == before


def test_a_runs_results_must_read_and_their_attempts_exist(ledger):
    spec = {"environments": [str(ledger.folder)], "cases": ["plain"], "agents": {"r": {"use": "reference"}}, "runs": 2}
    mcp_evalenv.run(spec)
    report = ledger.verify()
    assert (report.problems, report.checked.runs, report.checked.attempts) == ([], 1, 2)
    edit(ledger, "update results set body = '{}' where trial = 1")
    edit(ledger, "delete from attempts where id in (select attempt from results where trial = 2)")
    unreadable, missing = ledger.verify().problems
    assert (unreadable.kind, missing.kind) == ("run", "run")
    assert "trial 1" in unreadable.cause
    assert "trial 2) is not in the home" in missing.cause


def test_a_finished_run_must_have_every_result_unless_it_was_recorded(ledger):
    mcp_evalenv.record_run(ledger.folder, "earlier", [mcp_evalenv.Recording("plain", 2, [{"say": "No."}])])
    run = mcp_evalenv.run({"environments": [str(ledger.folder)], "cases": ["plain"], "agents": ["null"], "runs": 2})
    edit(ledger, "delete from results where trial = 1")
    (lost,) = ledger.verify().problems
    assert (lost.subject, lost.cause) == (run.id, "it was finished, but lacks 1 of its 2 results")


def test_untrusted_handlers_are_one_problem_and_only_for_a_replay(ledger, busy):
    compiled = log_writer_of(busy.fork()).loaded_env.compiled
    compiled.quarantine.mkdir(parents=True)
    assert ledger.verify(replay=False).ok
    report = ledger.verify()
    assert (problems(report), report.checked.replayed_calls) == ([("environment", compiled.id)], 0)


def test_a_judgment_must_read(ledger):
    attempt = ledger.start()
    edit(ledger, "insert into judgments values (null, ?, '', 0, '{', '{}')", attempt.id)
    assert problems(ledger.verify()) == [("judgment", attempt.id)]


def test_an_imported_database_with_odd_tables_raises_no_false_alarm(ledger, write_env):
    source = apsw.Connection(":memory:")
    source.execute(
        """
        create table loose (a, b);
        create table cased (name text primary key collate nocase, n integer check (n > 0), twice as (n * 2));
        create table timed (at datetime primary key, data blob) without rowid;
        insert into loose values (1, 'x'), (1, 'x');
        insert into cased values ('a', 1), ('b', 2);
        insert into timed values ('2026-01-01 10:00:00', x'00ff');
        """
    )
    spec = """
    version: 1
    name: odd
    database: odd.db
    tools:
      stir:
        description: Stir.
        steps:
          - do: delete from loose where rowid = 1
          - do: insert into loose values (2, 2.5)
          - do: update cased set name = 'A', n = n + 1 where name = 'a'
          - do: update timed set data = randomblob(4)
    cases: {it: {task: Stir., goal: [{call: stir}]}}
    """
    attempt = mcp_evalenv.load(write_env(spec, {"odd.db": source.serialize("main")})).start("it", ledger.home)
    assert [attempt.call("stir").outcome for _ in range(2)] == ["ok", "ok"]
    report = ledger.verify()
    assert (report.problems, report.checked.replayed_calls) == ([], 2)
