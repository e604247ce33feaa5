import multiprocessing
import shutil
import signal
import subprocess
import sys
import time
from io import BytesIO

import apsw
import pytest

import mcp_evalenv
from mcp_evalenv import EvalEnvError, open_attempt
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.migrations import MIGRATIONS
from mcp_evalenv.store.transfer import read_parcel, write_parcel

WRITER = """
import sys
from mcp_evalenv.runtime.manager import AttemptManager
print(flush=True)
input()
attempt = AttemptManager().resume_or_start(sys.argv[1], "c")
for n in range(int(sys.argv[3])):
    print(attempt.call("note", {"body": f"{sys.argv[2]}{n}"}).result["id"], flush=True)
"""


def in_store(home, sql):
    connection = apsw.Connection(str(home / "store.db"))
    try:
        return connection.execute(sql).fetchall()
    finally:
        connection.close()


def start_writers(folder, names, calls):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, folder, name, str(calls)], **pipes) for name in names]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    return writers


def logged_and_stored(attempt):
    logged = [change.after["body"] for call in attempt.audit().calls for change in call.changes]
    return logged, [row["body"] for row in attempt.call("notes").result][1:]


@pytest.fixture
def stored(bank, home):
    attempt = bank().start("c", home)
    for body in "abc":
        attempt.call("note", {"body": body})
    return attempt


def test_processes_that_race_on_a_new_home_share_one_attempt_and_lose_no_write(write_bank, home):
    writers = start_writers(write_bank(), "xy", 150)
    ids = [int(line) for writer in writers for line in writer.communicate(timeout=100)[0].split()]
    assert sorted(ids) == list(range(2, 302))
    logged, state = logged_and_stored(open_attempt("latest", home))
    assert logged == state and len(set(state)) == 300


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_may_go_on_with_a_stored_attempt(stored):
    child = multiprocessing.get_context("fork").Process(target=stored.call, args=("note", {"body": "d"}))
    child.start()
    child.join(30)
    assert stored.call("note", {"body": "e"}).n == 5
    assert logged_and_stored(stored) == (list("abcde"), list("abcde"))


def test_a_killed_process_loses_no_call_that_it_answered(write_bank, home):
    (writer,) = start_writers(write_bank(), "x", 1500)
    for _ in range(30):
        writer.stdout.readline()
    writer.send_signal(signal.SIGKILL)
    answered = 30 + len(writer.stdout.read().split())
    writer.communicate()
    logged, state = logged_and_stored(open_attempt("latest", home))
    assert logged == state and len(state) - answered in (0, 1)


def test_a_token_is_stored_hashed_and_ends_with_its_attempt(stored, home):
    manager, fork = AttemptManager(home), stored.fork()
    assert stored.token not in repr(in_store(home, "select * from attempts, log"))
    assert open_attempt(stored.id, home).token is None
    assert [manager.opened_by(attempt.token).id for attempt in (stored, fork)] == [stored.id, fork.id]
    stored.finish()
    assert [manager.opened_by(token) for token in (stored.token, "", "\ud800", fork.token[:-1])] == [None] * 4


def test_a_token_expires_but_its_attempt_does_not(bank, home, monkeypatch):
    attempt = bank().start("c", home, ttl=60)
    assert AttemptManager(home).opened_by(attempt.token).id == attempt.id
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert AttemptManager(home).opened_by(attempt.token) is None
    assert attempt.call("notes").outcome == "ok"


def test_a_ttl_that_could_not_work_is_refused(bank, home):
    env = bank()
    for where, ttl in ((home, 0), (home, -1), (home, float("nan")), (None, 60)):
        with pytest.raises(EvalEnvError, match="ttl"):
            env.start("c", where, ttl=ttl)


def test_an_attempt_is_found_by_id_prefix_or_latest(stored, home):
    ids = [stored.id, *(stored.fork(0).id for _ in range(32))]
    assert [open_attempt(name, home).id for name in (ids[0], ids[1][:8], "latest")] == [ids[0], ids[1], ids[-1]]
    initials = [each[0] for each in ids]
    with pytest.raises(EvalEnvError, match="several attempts"):
        open_attempt(max(initials, key=initials.count), home)
    for name in ("", "%", "_", "../x", "\ud800", "z" * 13):
        with pytest.raises(EvalEnvError, match="there is no attempt"):
            open_attempt(name, home)


def test_looking_leaves_no_trace(home):
    home.mkdir()
    with pytest.raises(EvalEnvError, match="there is no attempt"):
        open_attempt("latest", home)
    assert AttemptManager(home).opened_by("evt_x") is None
    assert list(home.iterdir()) == []


def test_a_new_home_is_private_and_ignores_itself(stored, home):
    assert (home / ".gitignore").read_text() == "*\n"
    assert home.stat().st_mode & 0o077 == 0


def test_an_attempt_keeps_the_spec_and_handlers_that_it_started_with(write_bank, home):
    folder = write_bank({"t": {"handler": "tools.py:t"}}, python="def t(ctx): return 'old'")
    old = mcp_evalenv.load(folder).start("c", home).id
    (folder / "tools.py").write_text("def t(ctx): return 'new'")
    (folder / "env_spec.yaml").write_text((folder / "env_spec.yaml").read_text().replace('"done"', '"other"'))
    new = mcp_evalenv.load(folder, home).start("c", home).id
    shutil.rmtree(folder)
    moved = shutil.move(home, home.with_name("moved"))
    for name, result, verdict in ((old, "old", "passed"), (new, "new", "failed")):
        attempt = open_attempt(name, moved)
        attempt.call("note", {"body": "done"})
        assert (attempt.call("t").result, attempt.audit().verdict) == (result, verdict)


def test_an_attempt_of_a_deleted_home_cannot_write_into_its_successor(bank, home):
    env = bank()
    old, server = env.start("c", home), AttemptManager(home)
    assert server.opened_by(old.token)
    shutil.rmtree(home)
    with pytest.raises(EvalEnvError, match="no longer in its home"):
        old.call("note", {"body": "stray"})
    new = env.start("c", home)
    with pytest.raises(EvalEnvError, match="no longer in its home"):
        old.call("note", {"body": "stray"})
    assert server.opened_by(new.token).call("notes").n == 1
    assert old.audit().calls == []


def test_an_attempt_goes_on_in_a_home_that_got_it_back_under_another_number(bank, home):
    env, parcel = bank(), BytesIO()
    attempt = env.start("c", home)
    write_parcel(Home(home), [attempt.id], parcel, environments=False)
    shutil.rmtree(home)
    other = env.start("c", home)
    read_parcel(Home(home), BytesIO(parcel.getvalue()))
    attempt.call("note", {"body": "done"})
    attempt.finish()
    assert open_attempt(attempt.id, home).audit().verdict == "passed"
    assert in_store(home, "select id from attempts where finished is null") == [(other.id,)]


def test_a_call_that_cannot_be_stored_did_not_happen(stored, home):
    in_store(home, "alter table log rename to aside")
    with pytest.raises(EvalEnvError, match="is damaged"):
        stored.call("note", {"body": "lost"})
    in_store(home, "alter table aside rename to log")
    assert logged_and_stored(stored) == (list("abc"), list("abc"))


def test_an_older_store_is_migrated_whole_or_not_at_all(stored, home, monkeypatch):
    before, version = stored.audit(), len(MIGRATIONS)
    step = "alter table attempts add column colour text;"
    monkeypatch.setattr("mcp_evalenv.store.connection.MIGRATIONS", [*MIGRATIONS, step + "not sql"])
    with pytest.raises(EvalEnvError) as failure:
        open_attempt(stored.id, home)
    assert in_store(home, "begin immediate; pragma user_version") == [(version,)], failure
    monkeypatch.setattr("mcp_evalenv.store.connection.MIGRATIONS", [*MIGRATIONS, step])
    assert open_attempt(stored.id, home).audit() == before
    assert in_store(home, "select colour, user_version from attempts, pragma_user_version") == [(None, version + 1)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("pragma user_version = 999", "written by a newer mcp-evalenv"),
        ("pragma application_id = 7", "another program's database"),
        ("drop table log", "is damaged"),
        ("update log set body = '{' where position = 1", "entry 2 in the log"),
        ("update log set body = '[]' where position = 1", "entry 2 in the log"),
        ("update log set body = cast(x'ff' as text)", "is damaged"),
        ("update log set kind = 'other' where position = 2", "entry 3 in the log"),
        ("update log set pages = x'7a00'", "entry 1 in the log"),
        ("delete from log where position = 1", "has a gap"),
    ],
)
def test_a_store_that_cannot_be_trusted_is_refused(stored, home, damage, message):
    in_store(home, damage)
    with pytest.raises(EvalEnvError, match=message):
        open_attempt(stored.id, home)


def test_a_file_that_is_no_store_is_left_alone(bank, home):
    home.mkdir()
    (home / "store.db").write_text("precious " * 100)
    with pytest.raises(EvalEnvError, match="is damaged"):
        bank().start("c", home)
    assert (home / "store.db").read_text() == "precious " * 100


@pytest.mark.parametrize("place", ["file", "file/home", "x" * 300], ids=range(3))
def test_an_unusable_home_is_named(bank, tmp_path, place):
    (tmp_path / "file").touch()
    with pytest.raises(EvalEnvError, match=r"cannot use .* as the home"):
        bank().start("c", tmp_path / place)
    with pytest.raises(EvalEnvError, match="there is no attempt"):
        open_attempt("latest", tmp_path / place)


@pytest.mark.parametrize("damage", [None, lambda data: data[:5000], lambda data: data.replace(b"first", b"FIRST")])
def test_a_bad_template_is_refused_until_the_spec_is_compiled_again(write_bank, home, damage):
    folder = write_bank()
    attempt = mcp_evalenv.load(folder).start("c", home)
    (template,) = (home / "templates").iterdir()
    template.write_bytes(damage(template.read_bytes())) if damage else template.unlink()
    with pytest.raises(EvalEnvError, match="the template of bank"):
        open_attempt(attempt.id, home)
    mcp_evalenv.load(folder, home)
    assert open_attempt(attempt.id, home).call("notes").result == [{"body": "first"}]
