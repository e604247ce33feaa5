"""Random statements run on attempts and on private databases of the standard library's SQLite, which must agree."""

import sqlite3
from dataclasses import dataclass
from random import Random

import pytest

import mcp_evalenv

ENTITIES = {
    "shelves": {"key": "code", "fields": {"code": "text", "size": {"type": "integer", "unique": True}}},
    "boxes": {"fields": {"id": "id", "shelf": {"references": "shelves"}, "label": "text?", "weight": "number?"}},
    "tags": {"key": ["kind", "n"], "fields": {"note": "text", "n": "integer", "kind": "text"}},
}
ENTITIES["shelves"]["rows"] = [{"code": code, "size": size} for size, code in enumerate("qaz")]
ENTITIES["boxes"]["rows"] = [{"shelf": "q", "label": "seed", "weight": 1}]
KEYS = {"shelves": ["code"], "boxes": ["id"], "tags": ["kind", "n"]}
PLAIN = """
pragma foreign_keys = on;
create table shelves (code text not null primary key, size int not null unique);
create table boxes (
    id integer primary key autoincrement, shelf text not null references shelves, label text, weight real
);
create table tags (note text not null, n int not null, kind text not null, primary key (kind, n));
insert into shelves values ('q', 0), ('a', 1), ('z', 2);
insert into boxes values (1, 'q', 'seed', 1);
"""
HANDLERS = """
from mcp_evalenv import Refusal

def run(ctx, statements, give_up):
    for sql in statements:
        try:
            ctx.db.execute(sql)
        except Refusal:
            if give_up != "never":
                raise
    if give_up == "always":
        raise Refusal("no", "No.")

def dump(ctx):
    return {name: ctx.db.execute(f"select * from {name} order by _rowid_") for name in ("shelves", "boxes", "tags")}
"""
TOOLS = {
    "run": {"handler": "tools.py:run", "args": {"statements": {"type": "list", "items": "text"}, "give_up": "text"}},
    "dump": {"handler": "tools.py:dump", "max_result_chars": 10**8},
}


def random_statement(random):
    a, b = (repr(random.choice("qazws")) for _ in range(2))
    n, m = random.randrange(5), random.randrange(5)
    label = random.choice(["null", "'seed'", f"printf('%.{random.randrange(1, 6000)}c', 'x')"])
    verb = random.choice(["insert", "insert or ignore", "insert or replace", "insert or fail"])
    return random.choice(
        [
            f"{verb} into shelves values ({a}, {n})",
            f"{verb} into tags values ({a}, {n}, {b}), ({b}, {m}, {a})",
            f"insert into tags values ({a}, {n}, {b}) on conflict do update set note = excluded.note",
            f"insert into boxes (shelf, label, weight) values ({a}, {label}, {n} / 2.0)",
            f"insert into boxes (shelf, label) select code, {label} from shelves order by code",
            f"update boxes set label = {label} where id % 3 = {n}",
            f"update boxes set shelf = {a}, weight = {m} where id % 4 = {n}",
            f"update shelves set code = {a} where code = {b}",
            f"update shelves set size = {n} where code = {a}",
            f"update or replace tags set n = {n} where n = {m} and kind = {a}",
            f"delete from shelves where code = {a}",
            f"delete from boxes where id % 5 = {n} or shelf = {a}",
            "delete from tags",
        ]
    )


def plain_database(original=None):
    database = sqlite3.connect(":memory:", isolation_level=None)
    database.row_factory = sqlite3.Row
    database.executescript(PLAIN)
    if original:
        original.backup(database)
    return database


def plain_run(database, statements, give_up):
    database.execute("begin")
    failed = False
    for sql in statements:
        try:
            database.execute(sql)
        except sqlite3.IntegrityError:
            failed = True
    refused = give_up == "always" or (failed and give_up != "never")
    database.execute("rollback" if refused else "commit")
    return "refused" if refused else "ok"


def dump(database):
    return {name: list(map(dict, database.execute(f"select * from {name} order by _rowid_"))) for name in KEYS}


def brute_force_diff(before, after):
    old, new = (
        {(name, *(row[part] for part in KEYS[name])): row for name in KEYS for row in state[name]}
        for state in (before, after)
    )
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def reported(changes):
    found = {(change.entity, *change.key.values()): (change.before, change.after) for change in changes}
    assert len(found) == len(changes)
    return found


@dataclass
class Pair:
    attempt: mcp_evalenv.Attempt
    copies: list
    """The plain database at the start, and after each call."""


@pytest.mark.parametrize("seed", range(6))
def test_states_forks_reloads_and_diffs_agree_with_plain_sqlite(bank, home, seed):
    random, stored = Random(seed), seed % 2
    env = bank(TOOLS, python=HANDLERS, entities=ENTITIES)
    pairs, outcomes = [Pair(env.start("c", home if stored else None), [plain_database()])], set()
    for _ in range(150):
        pair, roll = random.choice(pairs), random.random()
        if roll < 0.04:
            at = random.randrange(len(pair.copies))
            pairs.append(Pair(pair.attempt.fork(at), pair.copies[: at + 1]))
        elif roll < 0.08 and stored:
            pair.attempt = mcp_evalenv.open_attempt(pair.attempt.id, home)
        elif roll < 0.15:
            pair.attempt.close()
        elif roll < 0.3:
            pair.copies.append(pair.copies[-1])
            assert pair.attempt.call("dump").result == dump(pair.copies[-1])
        else:
            statements = [random_statement(random) for _ in range(random.randint(1, 4))]
            args = {"statements": statements, "give_up": random.choice(["never", "never", "on failure", "always"])}
            pair.copies.append(plain_database(pair.copies[-1]))
            outcomes.add(outcome := plain_run(pair.copies[-1], **args))
            assert pair.attempt.call("run", args).outcome == outcome, args
    assert outcomes == {"ok", "refused"}
    for pair in pairs:
        report, states = pair.attempt.audit(), list(map(dump, pair.copies))
        assert reported(report.changes) == brute_force_diff(states[0], states[-1])
        for call, before, after in zip(report.calls, states[:-1], states[1:], strict=True):
            assert reported(call.changes) == brute_force_diff(before, after)
        for at, state in enumerate(states):
            assert pair.attempt.fork(at).call("dump").result == state
