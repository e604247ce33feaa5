import codecs
import io
import re
import time
from contextlib import closing

import apsw
import apsw.shell
import pytest

import mcp_evalenv
from mcp_evalenv.compiler.imported import source as script
from support.paths import REPO

SCRIPT = """\
create table t (id integer primary key, body text);
create virtual table s using fts5(body, content = t, content_rowid = id);
create trigger a after insert on t begin
  insert into s (rowid, body) values (new.id, new.body); -- a comment; with 'odd" marks
end;
insert into t values (5, 'semi;colon
客户');
vacuum
"""


def database_bytes(path, sql):
    with closing(apsw.Connection(str(path))) as connection:
        connection.execute(sql).fetchall()
    return path.read_bytes()


def dumped():
    with closing(apsw.Connection("")) as connection:
        connection.execute(SCRIPT)
        apsw.shell.Shell(db=connection, stdout=(out := io.StringIO())).process_command(".dump")
    return out.getvalue().encode()


@pytest.mark.parametrize(
    "content",
    [SCRIPT, codecs.BOM_UTF8 + SCRIPT.replace("\n", "\r\n").encode(), SCRIPT.encode("utf-16"), dumped()],
    ids=["plain", "bom-crlf", "utf-16", "dump"],
)
def test_a_script_loads_however_it_was_saved(session, content):
    ours = session(content)
    assert ours.rows("select * from t") == [(5, "semi;colon\n客户")]
    assert ours.rows("insert into t (body) values ('colon')", "select rowid from s('colon')") == [(5,), (6,)]
    assert ours.changes() == [("t", "insert", 6)]


@pytest.mark.parametrize(
    "pragma", ["page_size = 512", "auto_vacuum = full", "journal_mode = wal", "encoding = 'utf-16'"]
)
def test_the_template_owes_nothing_to_the_files_layout(folder_with, compiled, tmp_path, pragma):
    folder = folder_with(database_bytes(tmp_path / "a.db", f"pragma {pragma}; {SCRIPT}"), name="a.db")
    assert compiled(folder).template.read_bytes() == compiled(folder_with(SCRIPT)).template.read_bytes()
    assert sorted(path.name for path in folder.iterdir()) == ["a.db", "env_spec.yaml", "tools.py"]


def test_what_is_committed_to_the_wal_counts_and_the_files_stay_as_they_are(folder_with, compiled, tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    hashes = set()
    with closing(apsw.Connection(str(tmp_path / "live.db"))) as live:
        live.execute("pragma journal_mode = wal; create table t (v); pragma wal_checkpoint(truncate)").fetchall()
        folder = folder_with((tmp_path / "live.db").read_bytes(), name="a.db")
        for count in (1, 2):
            live.execute("insert into t values (1)")
            (folder / "a.db-wal").write_bytes((tmp_path / "live.db-wal").read_bytes())
            before = files()
            attempt = mcp_evalenv.load(folder).start("c")
            assert len(attempt.call("run", {"sql": ["select * from t"]}).result) == count
            hashes.add(attempt.audit().spec_hash)
            assert files() == before
    assert len(hashes) == 2


def test_a_script_has_the_frozen_clock_and_seeded_randomness(folder_with, compiled, session, monkeypatch):
    sql = "create table t as select datetime('now', 'localtime') a, random() % 1000000 b, random() % 1000000 c;"
    assert compiled(folder_with(sql)).manifest.template == compiled(folder_with(sql)).manifest.template
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "XXX-8")
        time.tzset()
        ((moment, first, second),) = session(sql, "clock: 2031-02-03T04:05:06Z").rows("select * from t")
    time.tzset()
    assert (moment, first == second) == ("2031-02-03 04:05:06", False)


@pytest.mark.parametrize(
    ("sql", "line", "words"),
    [
        ("-- 客户\ninsert into t\n  valus (1);", 4, "syntax error"),
        ("insert into t values (1);\n\ninsert into t values (1);", 4, "UNIQUE"),
        ("attach 'OTHER' as other;", 2, "ATTACH is not allowed"),
        ("vacuum into 'OTHER';", 2, "VACUUM INTO is not allowed"),
        ("select load_extension('OTHER');", 2, "extensions are not allowed"),
        (".import rows.csv t", 2, "command of the sqlite3 shell"),
        ("begin;\ninsert into t values (1);", 2, "never committed"),
        ("insert into t values ('cut", 2, "cut short"),
        ("select 1 \0;", 2, "null"),
        ("with recursive n(i) as (select 1 union all select i from n) select count(*) from n;", 2, "deadline"),
    ],
)
def test_an_error_in_a_script_names_its_line(problem, tmp_path, monkeypatch, sql, line, words):
    if words == "deadline":
        monkeypatch.setattr(script, "SCRIPT_SECONDS", 0.5)
    found = problem("create table t (v unique);\n" + sql.replace("OTHER", str(tmp_path / "other")))
    assert (found.file[-6:], found.line) == ("db.sql", line)
    assert words in str(found)
    assert not (tmp_path / "other").exists()


def test_a_file_that_is_no_usable_database_says_why(problem, tmp_path):
    good = database_bytes(tmp_path / "a.db", "create table t (v); insert into t values (zeroblob(20000))")
    latin = database_bytes(tmp_path / "b.db", "create table t (v text); insert into t values (cast(x'e9' as text))")
    with closing(apsw.Connection("")) as connection:
        connection.create_collation("mine", lambda a, b: 0)
        connection.execute("create table t (v text collate mine unique)")
        collated = connection.serialize("main")
    for content, words in [
        (b"", "is empty"),
        (b"id,name\n1,Ann\n", "is not a SQLite database"),
        (bytes(byte ^ 0x5A for byte in good), "If it is encrypted"),
        (good[:6000], "is damaged"),
        (good[:16] + b"\xff" * 5000, "is damaged"),
        (good[:4096] + b"\xff" * 4096 + good[8192:], "is damaged"),
        (database_bytes(tmp_path / "c.db", "pragma user_version = 1"), "has no tables"),
        (latin, "text in t that is not UTF-8"),
        (collated, "no such collation sequence: mine"),
    ]:
        found = problem(content, name="a.db")
        assert (found.line, found.cause[:5]) == (3, "a.db ")
        assert words in str(found)


def test_the_example_in_the_docs_passes_check(write_env, cli):
    sql, spec = re.findall(r"(?s)```(?:sql|yaml)\n(.*?)```", (REPO / "docs/reference/database.md").read_text("utf-8"))
    assert cli("check", write_env(spec, {"shop.sql": sql}), "--strict").stderr == ""
