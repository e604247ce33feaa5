"""Reused connections, the hook that records rows, and the quick readers of money and JSON, against the plain ways."""

import json
import math
import tracemalloc
from random import Random

import pytest

import mcp_evalenv
from evalenv_audit.evidence import RowChange
from evalenv_common.json import load_json
from evalenv_common.values import money_number, round_money
from mcp_evalenv.engine.database import Database
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.transaction import copy_changes
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.runtime.log import Entry

SCHEMA = """
create table owners (name text primary key, visits integer not null default 0);
create table pets (
    id integer primary key autoincrement,
    owner text not null references owners on delete cascade on update cascade,
    tag text unique, weight real, notes text
);
create table visits (id integer primary key, pet integer references pets deferrable initially deferred, day text);
create trigger counted after insert on visits begin
    update owners set visits = visits + 1 where name = (select owner from pets where id = new.pet);
    select raise(abort, 'Closed.') where new.day = 'sunday';
end;
insert into owners (name) values ('ann'), ('bob');
insert into pets (owner, tag, weight) values ('ann', 't0', 1), ('bob', 't1', 2.5);
"""
SPEC = """
version: 1
name: vet
database: db.sql
tools:
  run: {description: Run SQL., args: {sql: {type: list, items: text}, refuse: boolean}, handler: 'tools.py:run',
        max_result_chars: 10000000}
forbid: [{delete: pets}, {sql: select name from owners where visits > 1}]
allow: [{update: owners}]
cases:
  small: {task: Go., goal: [{insert: pets, values: {owner: ann}}]}
  large: {task: Go., goal: [{update: pets}], rows: {pets: [{owner: bob, notes: NOTES}]}}
  later: {task: Go., goal: [{insert: visits}], clock: 2031-01-01T00:00:00Z}
""".replace("NOTES", "n" * 20_000)
HANDLER = """
from mcp_evalenv import Refusal

def run(ctx, sql, refuse):
    results = []
    for statement in sql:
        try:
            results.append(ctx.db.execute(statement))
        except Exception as error:
            results.append(type(error).__name__)
    if refuse:
        raise Refusal("no", "No.")
    return results
"""


@pytest.fixture
def vet(write_env):
    return lambda more="": mcp_evalenv.load(write_env(SPEC, {"db.sql": SCHEMA + more, "tools.py": HANDLER}))


def random_statement(random):
    name, other = (repr(random.choice(["ann", "bob", "cy"])) for _ in range(2))
    n, m, size = random.randrange(6), random.randrange(6), random.choice([1, 3000, 30_000])
    conflict = random.choice(["", "or ignore", "or replace", "or fail"])
    return random.choice(
        [
            f"insert {conflict} into owners (name) values ({name}), ({other})",
            f"insert {conflict} into pets (owner, tag, notes) values ({name}, 't{n}', printf('%.{size}c', 'x'))",
            f"insert {conflict} into pets (id, owner, tag) values ({n}, {name}, 't{m}')",
            f"insert into pets (owner, tag) values ({name}, 't{n}') on conflict do update set weight = {m}",
            f"insert into visits (pet, day) select id, iif(id = {n}, 'sunday', date('now')) from pets",
            f"update {conflict} pets set id = {n} where id = {m}",
            f"update {conflict} pets set tag = 't{n}', notes = null where id >= {m}",
            f"update {conflict} owners set name = {name} where name = {other}",
            f"update {conflict} owners set _rowid_ = {n} where name = {name}",
            f"delete from owners where name = {name}",
            "delete from visits",
            "select *, changes(), last_insert_rowid(), datetime('now'), random() as r from pets",
        ]
    )


def play(environment, seed):
    """Attempts of all cases, interleaved, so that each connection passes between states of different sizes."""
    random, live, seen = Random(seed), [], []
    for _ in range(250):
        roll = random.random()
        if roll < 0.15 or not live:
            live.append(environment.start(random.choice(environment.cases)))
        elif roll < 0.2:
            live.append(random.choice(live).fork())
        elif roll < 0.45:
            random.choice(live).close()
        else:
            sql = [random_statement(random) for _ in range(random.randint(1, 3))]
            seen.append(random.choice(live).call("run", {"sql": sql, "refuse": random.random() < 0.1}).text)
        del live[:-5]
        if roll > 0.8:
            report = random.choice(live).audit()
            seen.append(report.model_dump(exclude={"attempt"}))
    return seen


@pytest.fixture
def writers_opened(monkeypatch):
    opened, original = [], Database.__init__

    def counting(self, *args, writable, **options):
        opened.extend([self] * writable)
        original(self, *args, writable=writable, **options)

    monkeypatch.setattr(Database, "__init__", counting)
    return opened


@pytest.mark.parametrize("seed", range(4))
def test_reused_connections_and_the_hook_give_the_replies_and_audits_of_new_ones_and_sessions(
    vet, writers_opened, seed
):
    fast, plain = vet(), vet()
    catalog = loaded_env_of(plain).compiled.catalog
    catalog.has_virtual_tables, catalog.has_plain_tables = True, False
    assert loaded_env_of(fast).compiled.catalog.has_plain_tables
    writers_opened.clear()
    expected = play(plain, seed)
    without_reuse = len(writers_opened)
    assert play(fast, seed) == expected
    assert len(writers_opened) - without_reuse < without_reuse
    assert any(each["changes"] for each in expected if isinstance(each, dict))


@pytest.mark.parametrize(
    ("more", "reuses", "hooks"),
    [
        ("", True, True),
        ("create virtual table found using fts5(notes);", False, True),
        ("create table sums (id integer primary key, n int, twice as (2 * n));", True, False),
        ("create table pairs (a text, b text, primary key (a, b)) without rowid;", True, False),
        ("create table lines (text text);", True, False),
    ],
)
def test_each_fast_path_is_kept_from_the_schemas_that_it_cannot_follow(vet, writers_opened, more, reuses, hooks):
    environment = vet(more)
    for _ in range(2):
        writers_opened.clear()
        with environment.start("small") as attempt:
            attempt.call("run", {"sql": ["insert into pets (owner) values ('ann')"], "refuse": False})
            assert attempt.audit().verdict == "passed"
    assert (not writers_opened, loaded_env_of(environment).compiled.catalog.has_plain_tables) == (reuses, hooks)


def test_a_write_that_could_not_be_recorded_is_a_fault_even_if_the_handler_goes_on(with_handler, fails_cleanly):
    # The hook cannot read the new note, and so never notes the one that follows it.
    body = """
        ctx.db.execute("insert into notes values (0, 'A', cast(x'ff' as text))")
        try:
            ctx.db.execute("update notes set body = 'changed'")
        except Exception:
            pass
    """
    assert "rolled the call's transaction back" in fails_cleanly(with_handler(body), "fault").cause


def test_a_connection_that_is_kept_after_a_refusal_holds_none_of_the_rows(vet):
    more = "insert into pets (owner, notes) select 'ann', printf('%.1000000c', 'n') from owners, pets;"
    with vet(more).start("small") as attempt:
        attempt.call("run", {"sql": ["update owners set visits = 1"], "refuse": False})
        tracemalloc.start()
        try:
            assert attempt.call("run", {"sql": ["update pets set tag = tag"], "refuse": True}).outcome == "refused"
            kept, most = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert kept < 1_000_000 < most


def test_a_call_whose_entry_cannot_be_made_logs_none_of_its_changes(with_handler, fails_cleanly, monkeypatch):
    def out_of_memory(*_):
        monkeypatch.setattr(Entry, "of", original)
        raise MemoryError

    attempt, original = with_handler("""ctx.db.execute("insert into notes values (0, 'A', 'x')")"""), Entry.of
    monkeypatch.setattr(Entry, "of", out_of_memory)
    assert "MemoryError" in fails_cleanly(attempt, "fault").cause


def test_money_is_rounded_as_a_decimal_is():
    random = Random(0)
    for _ in range(20_000):
        scale, digits = random.randint(-2, 12), random.randint(1, 18)
        amount = random.randint(-(10**digits), 10**digits) / 10 ** random.randint(0, digits)
        for number in (amount, int(amount), math.nextafter(amount, 0), -0.0):
            assert repr(money_number(number, scale)) == repr(float(round_money(number, scale))), (number, scale)


@pytest.mark.parametrize(
    "text", ["-0", "-0.0", "1e-999", "0.1234567890123456789", "9" * 30, '{"a":1,"b":2,"a":3}', '"\\ud800"', " [1.0] "]
)
def test_json_is_read_as_the_standard_library_reads_it(text):
    assert repr(load_json(text)) == repr(load_json(text.encode())) == repr(json.loads(text))


@pytest.mark.parametrize("text", ["1e999", "[NaN]", "-Infinity", "01", '"a\tb"', "[1] 2", ""])
def test_what_is_not_strict_json_is_refused(text):
    with pytest.raises(ValueError, match=r"not a JSON number|line 1"):
        load_json(text)


def test_a_connection_that_copied_changes_has_its_triggers_and_constraints_again(vet):
    environment = vet()
    history = History(loaded_env_of(environment).compiled.initial_state("small"))
    # SQLite applies these settings when it prepares them, and the later copies use the prepared statements.
    for n in (1, 2, 3):
        copy_changes(history, [RowChange("visits", {"id": n}, None, {"id": n, "pet": 99, "day": "sunday"})])
    history.release()
    sql = ["insert into pets (owner) values ('cy')", "insert into visits (pet, day) values (1, 'sunday')"]
    assert environment.start("small").call("run", {"sql": sql, "refuse": False}).result == ["Refusal"] * 2
