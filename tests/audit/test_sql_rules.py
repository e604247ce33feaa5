"""A forbidden `sql` pattern skips states and pages, and must give the audit of running it in whole on every state."""

import json
from collections import Counter
from random import Random

import pytest

from evalenv_audit.evidence import QueryResult
from evalenv_common.values import freeze
from mcp_evalenv.engine import database, query_tracker
from mcp_evalenv.runtime.evidence import LogEvidence

ROWS = 300
# Wide rows, so that few of them make trees of two and three levels.
DATABASE = f"""
create table owners (id integer primary key, flag int not null default 0);
create table things (
    id integer primary key autoincrement, owner int references owners on delete cascade, n int, loose,
    tag text collate nocase, due text, pad text, doc text, twice int as (n * 2)
);
create index by_pad on things (pad);
create table codes (code text primary key, n int) without rowid;
create table notes (body text, n int);
create virtual table search using fts5(body);
create view big as select id, n from things where n > 6;
create view tags as select distinct tag from things where tag = 'x';
create trigger noted after update of tag on things begin insert into notes values (new.tag, new.n); end;
create trigger indexed after insert on notes when new.n > 5 begin insert into search values (new.body); end;
create table numbers (i integer primary key);
insert into numbers with recursive c(i) as (select 1 union all select i + 1 from c where i < {ROWS}) select i from c;
insert into owners (id) select i from numbers where i <= 60;
insert into things (owner, n, loose, tag, due, pad, doc)
select i % 60 + 1, i % 8, iif(i % 97, 'a', 1), iif(i % 50, 'a', 'X'), date('2026-01-01', (i % 9) || ' days'),
    printf('%03d%.350c', i, 'p'), iif(i % 40, '{{"a": 1}}', printf('{{"pad": "%.5000c", "a": 1}}', 'd')) from numbers;
insert into codes select printf('%03d%.350c', i, 'c'), i % 8 from numbers;
insert into notes select printf('%.350c', 'n'), i % 5 from numbers;
"""
FILTERS = [
    "select id from things where {test}",
    "select n, tag from things where {test}",
    "select loose from things where {test}",
    "select t.rowid, t.id, twice, doc ->> 'a' from main.things t where {test}",
    "with found as (select id, n from things where {test}) select * from found",
    "select things.id from things cross join owners on owners.id = owner where flag and {test}",
    "select id from things where id not in (select id from seed.things) and {test}",
    "select t.id from things t join seed.things s using (id) where t.n <> s.n",
    "select * from big",
    "select id, substr(pad, 1, 4) from things where pad like '%q%'",
    "select substr(code, 1, 4) from codes where n > 6",
    "select rowid from notes where n > 5",
    "select n from notes where n > 3",
]
OTHERS = [
    "select count(*) from things",
    "select count(*) from things where {test}",
    "select max(n) from things where {test}",
    "select n from things where {test} group by n having count(*) > 2",
    "select distinct n from things where {test}",
    "select distinct n from things where n = 9",
    "select distinct substr(pad, 1, 1) from things",
    "select * from tags",
    "select id from things where {test} limit 2",
    "select id from things where {test} limit -1 offset 1",
    "select id from things where {test} order by n desc, id",
    "select id from things where {test} order by id desc",
    "select id, row_number() over () from things where {test}",
    "select id from things where n > (select avg(n) + 3 from things)",
    "select id from things where n > 6 and id + 30 in (select id from things)",
    "select a.id from things a join things b on b.id = a.id + 30 where a.n = b.n",
    "select owners.id from owners cross join things where owners.id < 3 and n > 7",
    "select id from owners where id = 1 and exists (select 1 from things where n > 7)",
    "select flag from owners where id = 2 and id in (select owner from things where {test})",
    "select id from things where n > 7 and exists (select 1 from owners o where o.id = owner and flag)",
    "select o.id, t.id from owners o left join things t on n > 8 where o.id = 5",
    "select min(id) from things where n > 7",
    "select 1 where not exists (select 1 from things where n = 9)",
    "select id from things where {test} union select n from codes where n > 7",
    "select 9 union all select n from things where n > 7",
    "select n from things where {test} except select n from seed.things",
    "select id from things where random() % 3 = 0 and n > 5",
    "select id from things where id < 150 and n > 7",
    "select id from things where id > 290 or pad = 'q'",
    "select things.id from things, json_each(doc) where value = 2",
    "select rowid from search('x')",
    "select id from search_content",
    "select seq from sqlite_sequence",
    "select date('now')",
]
TESTS = [
    "n > 7",
    "n = '9'",
    "twice = 14",
    "tag = 'x'",
    "tag in ('x', 'y', 'z') and n not in (1, 2, 3)",
    "loose = 1",
    "typeof(loose) = 'real'",
    "doc ->> 'a' = 2",
    "n > 5 and due < date('now')",
    "n > 7 and due < current_date",
    "n > 7 and +pad < '150'",
]
TOOLS = """
def run(ctx, sql):
    for statement in sql.split(";"):
        ctx.db.execute(statement)
"""
RUN = {"description": "Run SQL.", "args": {"sql": "text"}, "handler": "tools.py:run"}


def random_write(random):
    at, n = random.randrange(1, ROWS + 10), random.choice([0, 1, 7, 7, 8, 9, 9])
    rows = random.choice([f"= {at}", f"= {at}", f"in ({at}, {ROWS - at})", f"between {at} and {at + 25}"])
    tag, pad = random.choice(["'x'", "'Y'", "'a'", "null"]), f"printf('%03d%.{random.randrange(900)}c', {at}, 'q')"
    return random.choice(
        [
            f"update things set n = {n} where id {rows}",
            f"update things set n = {n} where id {rows}",
            f"update things set n = 0 where id in (select id from things where n > 7 limit {n})",
            f"update things set tag = {tag} where id {rows}",
            f"update things set loose = {random.choice(['1', '1.0', '2'])} where id {rows}",
            f"update things set pad = {pad} where id {rows}",
            f"update things set doc = replace(doc, '1', '2') where id = {at // 40 * 40}",
            f"update things set doc = iif({at} % 4, json_object('pad', printf('%.5000c', 'e'), 'a', 1), '{{') "
            f"where id = {at // 40 * 40}",
            f"update or replace things set id = id + 1 where id = {at}",
            f"insert into things (n, tag, pad, due) select {n}, {tag}, {pad}, '2026-01-02' from numbers limit {n + 1}",
            f"delete from things where id {rows}",
            f"delete from owners where id = {at % 60}",
            f"update owners set flag = not flag where id % 5 = {at % 5}",
            f"replace into codes values ({pad}, {n})",
            f"update codes set n = {n} where cast(code as int) {rows}",
            f"delete from codes where cast(code as int) {rows}",
            f"update notes set n = {n} where rowid {rows}",
            f"delete from notes where rowid {rows}",
            random.choice(
                ["delete from notes", "insert into owners (id) values (null)", "insert into numbers values (1)"]
            ),
        ]
    )


def load(load_env, rules, **case):
    case = {"task": "Go.", "goal": [{"sql": "select 1"}], "forbid": [{"sql": sql} for sql in rules], **case}
    spec = {"version": 1, "name": "things", "clock": "2026-01-01T00:00:00Z", "database": "things.sql"}
    spec |= {"tools": {"run": RUN}, "cases": {"case": case}}
    return load_env(json.dumps(spec), {"things.sql": DATABASE, "tools.py": TOOLS})


def on_every_state(evidence, sql, states, tracked=LogEvidence.query_each):
    """It also compares each state's result, as a wrong count may reach the document only in a longer attempt."""
    before, results = None, tracked(evidence, sql, states)
    for at, before_events in states:
        rows = evidence.query(sql, {}, at, before_events=before_events)
        counts, spelled = Counter(map(freeze, rows)), {freeze(row): row for row in rows}
        new = [] if before is None else [(spelled[row], before[row]) for row in (counts - before).elements()]
        result = next(results)
        assert (result.counts, repr(result.new)) == (counts, repr(new)), (sql, at)
        yield QueryResult(counts, new)
        before = counts


def assert_same_as_on_every_state(attempt, monkeypatch):
    quick = attempt.audit().model_dump_json()
    with monkeypatch.context() as patch:
        patch.setattr(LogEvidence, "query_each", on_every_state)
        plain = attempt.audit().model_dump_json()
    assert json.loads(quick) == json.loads(plain)
    return json.loads(quick)


@pytest.fixture
def whole_runs(monkeypatch):
    runs, run = [], query_tracker.QueryTracker._run
    monkeypatch.setattr(query_tracker.QueryTracker, "_run", lambda *args: runs.append(args[1]) or run(*args))
    return runs


@pytest.mark.parametrize("seed", range(4))
def test_random_rules_and_writes_give_the_audit_of_running_on_every_state(load_env, monkeypatch, seed):
    random = Random(seed)
    rules = [rule.format(test=random.choice(TESTS)) for rule in FILTERS + OTHERS]
    rules += [FILTERS[0].format(test=test) for test in TESTS]
    events = [{"after": {"call": "run"}, "do": random_write(random)}]
    events += [{"at": f"{days}d", "do": "update things set n = 9 where id % 140 = 3"} for days in (1, 3)]
    env = load(load_env, dict.fromkeys(rules), events=events)
    for _ in range(2):
        with env.start("case") as attempt:
            for _ in range(16):
                if random.random() < 0.15:
                    attempt.wait("1d")
                attempt.call("run", {"sql": ";".join(random_write(random) for _ in range(random.choice([1, 1, 2])))})
            report = assert_same_as_on_every_state(attempt, monkeypatch)
            assert sum(bool(check["findings"]) for check in report["checks"]) > 10


def test_single_writes_on_far_pages_give_the_audit_of_running_on_every_state(load_env, monkeypatch):
    env = load(load_env, [rule.format(test="n > 7") for rule in FILTERS + OTHERS])
    with env.start("case") as attempt:
        for at, change in [(250, "n = 9, loose = 1"), (10, "n = 9, loose = 1.0"), (140, "n = 9"), (10, "n = 0")]:
            attempt.call("run", {"sql": f"update things set {change} where id = {at}"})
        assert_same_as_on_every_state(attempt, monkeypatch)


def test_attempts_share_a_start_only_at_the_same_time(load_env, monkeypatch):
    env = load(
        load_env, ["select id from things where n > 6 and due < date('now')", "select id from things where n > 7"]
    )
    for days in (0, 3, 0):
        with env.start("case") as attempt:
            if days:
                attempt.wait(f"{days}d")
            attempt.call("run", {"sql": "update things set n = 9 where id = 10"})
            assert assert_same_as_on_every_state(attempt, monkeypatch)["verdict"] == "failed"


def test_a_filter_runs_in_whole_once_for_all_attempts(load_env, whole_runs):
    rules = [rule.format(test="n > 7") for rule in FILTERS] + [FILTERS[0].format(test=test) for test in TESTS]
    env = load(load_env, dict.fromkeys(rules))
    for at in (10, 210):
        with env.start("case") as attempt:
            attempt.call("run", {"sql": f"update things set n = 9 where id = {at}"})
            attempt.call("run", {"sql": "insert into things (n, pad) values (0, 'q')"})
            attempt.call(
                "run", {"sql": f"update notes set n = 0 where rowid = {at}; update codes set n = 0 where code < '002'"}
            )
            assert attempt.audit().checks[1].findings
    assert set(whole_runs) == {0} and len(whole_runs) == len(set(rules))


def test_any_other_rule_runs_only_after_a_write_to_what_it_reads(load_env, whole_runs):
    with load(load_env, ["select count(*) from codes"]).start("case") as attempt:
        for table in ("things", "codes", "notes", "things"):
            attempt.call("run", {"sql": f"delete from {table} where n = {len(table)}"})
        attempt.wait("1d")
        assert [finding.call for finding in attempt.audit().checks[1].findings] == [2]
    assert whole_runs == [0, 2]


def test_a_result_that_grows_past_the_limit_is_undecided(load_env, monkeypatch):
    for module in (query_tracker, database):
        monkeypatch.setattr(module, "SQL_RESULT_ROWS", ROWS)
    with load(load_env, ["select id, n from things"]).start("case") as attempt:
        attempt.call("run", {"sql": "insert into things (n) values (1)"})
        assert assert_same_as_on_every_state(attempt, monkeypatch)["checks"][1]["undecided"]


def test_harm_before_a_state_on_which_the_sql_fails_stands_unless_the_end_fails_too(load_env, monkeypatch):
    with load(load_env, ["select id from things where doc ->> 'a' = 2"]).start("case") as attempt:
        for doc, found in [("json_object('a', 2)", ["lasting"]), ("'{'", []), ("'{}'", ["undone"])]:
            attempt.call("run", {"sql": f"update things set doc = {doc} where id = 10"})
            check = assert_same_as_on_every_state(attempt, monkeypatch)["checks"][1]
            assert ([finding["status"] for finding in check["findings"]], check["passed"]) == (found, False)
