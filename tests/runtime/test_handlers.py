import decimal

import pytest

WRITE = "ctx.db.execute(\"insert into notes (account, body) values ('A', 'lost')\")\n"


def test_values_cross_as_decimals_dates_and_json(with_handler):
    attempt = with_handler(
        """
        assert args["amount"] == Decimal("0.10") and ctx.now == datetime(2026, 3, 25, 14, 30, 15, 250000, UTC)
        sql = "update accounts set balance = balance + ?, extra = ?, seen = ?, born = ?, vip = ? where id = 'B'"
        ctx.db.execute(sql, [args["amount"], {"d": Decimal("1.5")}, ctx.now, date(2000, 1, 2), True])
        (row,) = ctx.db.execute("select balance, extra, seen, born, vip from accounts where id = :id", {"id": "B"})
        assert ctx.db.execute("select id from accounts where seen = ?", [row["seen"]]) == [{"id": "B"}]
        return [repr(row["balance"]), row]
        """,
        args={"amount": "money"},
    )
    row = {"balance": 20.09, "extra": {"d": 1.5}, "seen": "2026-03-25T14:30:15.250Z", "born": "2000-01-02", "vip": True}
    assert attempt.call("t", {"amount": 0.1}).result == ["Decimal('20.09')", row]


@pytest.mark.parametrize(
    ("marks", "params"),
    [
        (("?", "?"), [2.675, 2]),
        (("?2", "?1"), [2, 2.675]),
        ((":a", ":b"), {"a": 2.675, "b": 2}),
        ((":a", ":b"), [2.675, 2]),
    ],
)
def test_returning_sees_rounded_money_however_parameters_are_given(with_handler, marks, params):
    sql = "update accounts set balance = {} where id = 'A' and '?' = '?' returning balance * {} as twice".format(*marks)
    assert with_handler(f"return ctx.db.execute({sql!r}, {params})").call("t").result == [{"twice": 5.36}]


def test_a_refusal_undoes_the_call(with_handler, fails_cleanly):
    attempt = with_handler(WRITE + "raise Refusal('no', 'Not today.')")
    assert fails_cleanly(attempt, "refused").error == {"code": "no", "message": "Not today."}


@pytest.mark.parametrize(
    "sql",
    [
        "update accounts set balance = balance - 20",
        "update accounts set email = 'same@example.com'",
        "insert into accounts (id, balance) values ('C', -1)",
        "insert into notes (account, body) values ('A', 'x'), ('Z', 'x')",
    ],
)
def test_a_caught_constraint_undoes_only_its_statement(with_handler, sql):
    attempt = with_handler(
        f"{WRITE}try: ctx.db.execute({sql!r})\nexcept Refusal as refusal:\n"
        "    return [refusal.code, ctx.db.execute('select sum(balance) as s, count(email) as e from accounts')]"
    )
    assert attempt.call("t").result == ["constraint", [{"s": 119.99, "e": 1}]]
    assert [(change.entity, change.after["body"]) for change in attempt.audit().changes] == [("notes", "lost")]


@pytest.mark.parametrize("then", ["return 1", WRITE])
def test_going_on_after_a_rollback_is_a_fault(with_handler, fails_cleanly, then):
    sql = "insert or rollback into accounts (id, balance) values ('A', 1)"
    attempt = with_handler(f"{WRITE}try: ctx.db.execute({sql!r})\nexcept Refusal: pass\n{then}")
    assert "rolled" in fails_cleanly(attempt, "fault").cause


def test_sql_cannot_leave_the_transaction_or_the_entities(with_handler, fails_cleanly, tmp_path):
    attempt = with_handler(WRITE + "ctx.db.execute(args['sql'])", args={"sql": "text"})
    attempt.call("notes")
    for sql in [
        *("commit", "begin", "end", "rollback", "savepoint s", "/* select */ commit", "select 1; commit"),
        *(f"attach '{tmp_path}/x.db' as x", f"vacuum into '{tmp_path}/x.db'", "vacuum", "analyze", "reindex"),
        *("pragma foreign_keys = off", "create table x (a)", "create temp table x (a)", "drop table notes"),
        *('drop trigger "evalenv update accounts"', "delete from sqlite_sequence", "delete from sqlite_master"),
        *("select * from pragma_optimize", "select * from sqlite_stmt", "delete from sqlite_dbpage"),
        *("select load_extension('x')", "select total_changes()", "select * from seed.notes", 'select "A"', ""),
    ]:
        assert fails_cleanly(attempt.fork(), "fault", {"sql": sql}).cause.startswith("tools.py:8: "), sql
    assert not (tmp_path / "x.db").exists()


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("1 / 0", "tools.py:8: ZeroDivisionError: division by zero"),
        ("sys.exit(0)", "SystemExit"),
        ("t(ctx)", "RecursionError"),
        ("raise GeneratorExit", "GeneratorExit"),
        ("raise ValueError('\\ud800')", "ValueError"),
        ("return {1, 2}", "a set is not JSON data"),
        ("return b'x'", "a bytes is not JSON data"),
        ("return float('nan')", "not finite"),
        ("return '\\ud800'", "surrogate"),
        ("kept.append(kept); return kept", "Circular"),
        ("return eval('[' * 150 + ']' * 150)", "nested deeper"),
        ("return 'x' * 40_000", "max_result_chars"),
        ("ctx.db.execute('update accounts set rate = ?', [float('nan')])", "NaN"),
    ],
)
def test_a_broken_handler_is_a_fault_whose_cause_only_the_audit_has(with_handler, fails_cleanly, ending, cause):
    assert cause in fails_cleanly(with_handler(WRITE + ending), "fault").cause


def test_a_read_only_handler_cannot_write(with_handler, fails_cleanly):
    assert "read_only" in fails_cleanly(with_handler(WRITE, read_only=True), "fault").cause


def test_printing_goes_to_stderr(with_handler, capsys):
    assert with_handler("print('hello')").call("t").text == "null"
    assert capsys.readouterr() == ("", "hello\n")


@pytest.mark.parametrize("sql", ["delete from notes", "select * from notes"])
def test_a_kept_context_cannot_reach_its_attempt_later(with_handler, fails_cleanly, on_a_thread, sql):
    first = with_handler(f"kept.append(ctx)\nif len(kept) > 1: kept[0].db.execute({sql!r})")
    assert on_a_thread(lambda: first.call("t")).outcome == "ok"
    assert "has ended" in on_a_thread(lambda: fails_cleanly(first, "fault")).cause


def test_what_a_handler_alters_in_place_reaches_nothing_else(with_handler):
    attempt = with_handler(
        "args['tags'].append('x'); decimal.getcontext().prec = 2; return args['tags']",
        args={"tags": {"type": "list", "default": ["a"]}},
    )
    assert [attempt.call("t").result for _ in range(2)] == [["a", "x"]] * 2
    assert attempt.audit().calls[0].args.get("tags", ["a"]) == ["a"]
    assert decimal.getcontext().prec == 28


def test_randomness_repeats_across_attempts_and_forks(with_handler):
    attempt = with_handler("return [ctx.random.random(), ctx.db.execute('select random(), hex(randomblob(8))')]")
    rival = attempt.fork()
    drawn = [attempt.call("t").text for _ in range(3)]
    assert len(set(drawn)) == 3
    assert [attempt.fork(at).call("t").text for at in range(3)] == drawn
    rival.call("notes")
    rival.call("t", {"slip": 1})
    assert rival.call("t").text == drawn[0]
