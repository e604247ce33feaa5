import pytest

import mcp_evalenv

WRITE = {"do": "insert into notes (account, body) values ('A', 'lost')"}
FIND = {"let": "select balance from accounts where id = :id"}
ID = {"id": "text"}


def test_columns_are_decoded_by_the_field_that_they_come_from(with_steps):
    attempt = with_steps({"let": "select a.*, vip as important from accounts a where id = 'A'"})
    row = attempt.call("t").result
    assert (row["seen"], row["extra"], row["balance"], row["born"]) == ("2026-03-01T10:00:00Z", {"k": [1]}, 100, None)
    assert row["vip"] is False and row["important"] is False


def test_computed_columns_are_decoded_by_types(with_steps):
    sql = "select 1 < 2 as yes, json_array(1) as list, 0.1 + 0.2 as sum, datetime('now') as at, 1 < 2 as plain"
    types = {"yes": "boolean", "list": "json", "sum": "money", "at": "datetime"}
    text = with_steps({"let": sql, "types": types}).call("t").text
    assert text == '{"yes":true,"list":[1],"sum":0.3,"at":"2026-03-25T14:30:15Z","plain":1}'


def test_let_with_no_row_binds_nulls(with_steps):
    assert with_steps(FIND, args=ID, returns=".").call("t", {"id": "Z"}).result == {"id": "Z", "balance": None}


def test_let_with_several_rows_is_a_fault(with_steps, fails_cleanly):
    logged = fails_cleanly(with_steps(WRITE, {"let": "select id from accounts"}), "fault")
    assert logged.cause == "steps[1]: expected one row at most, and got 2"


@pytest.mark.parametrize(
    "step",
    [
        FIND,
        {"rows": "select * from accounts where id = :id"},
        {"require": ":id = 'A'"},
        {"require": "null"},
        {"do": "update accounts set vip = 1 where id = :id"},
        {"do": "delete from notes where account = :id returning body"},
    ],
)
def test_else_refuses_and_undoes_the_steps_before(with_steps, fails_cleanly, step):
    attempt = with_steps(WRITE, step | {"else": {"code": "nope", "message": "No {id}."}}, args=ID)
    assert fails_cleanly(attempt, "refused", {"id": "{id}"}).error == {"code": "nope", "message": "No {id}."}


def test_a_message_spells_money_with_its_decimals(with_steps):
    attempt = with_steps(FIND, {"require": "0", "else": "{id} has {balance}"}, args=ID)
    assert attempt.call("t", {"id": "A"}).error == {"code": "refused", "message": "A has 100.00"}


def test_an_update_that_changes_no_value_has_still_touched_its_row(with_steps):
    attempt = with_steps({"do": "update accounts set vip = 0 where id = 'A'", "else": "gone"})
    assert attempt.call("t").result == {"ok": True}
    assert attempt.audit().calls[0].changes == []


@pytest.mark.parametrize(("flag", "expected"), [(True, ["yes", None, 2]), (False, ["no", [{"id": "A"}], None])])
def test_a_skipped_step_binds_nulls_and_refuses_nothing(with_steps, flag, expected):
    attempt = with_steps(
        {"let": "select 'yes' as word", "when": ":flag"},
        {"let": "select 'no' as word", "when": "not :flag"},
        {"rows": "select id from accounts limit 1", "as": "ids", "when": "not :flag"},
        {"do": WRITE["do"] + " returning id", "when": ":flag"},
        {"require": "0", "when": "0", "else": "never"},
        args={"flag": "boolean"},
        returns="[.word, .ids, .id]",
    )
    assert attempt.call("t", {"flag": flag}).result == expected


def test_collected_rows_compare_with_columns_and_show_as_iso(with_steps):
    attempt = with_steps(
        {"rows": "select seen from accounts where seen is not null", "as": "times"},
        {"let": "select a.id from accounts a, json_each(:times) t where seen = t.value ->> 'seen'"},
        returns="[.id, .times]",
    )
    assert attempt.call("t").result == ["A", [{"seen": "2026-03-01T10:00:00Z"}]]


def test_a_column_may_repeat_a_bound_name_but_not_replace_it(with_steps, fails_cleanly):
    step, args = {"let": "select * from accounts where id = 'A'"}, {"balance": "money"}
    assert with_steps(step, args=args, returns=".balance").call("t", {"balance": 100}).result == 100
    assert "alias" in fails_cleanly(with_steps(step, args=args), "fault", {"balance": 5}).cause
    assert "alias" in fails_cleanly(with_steps({"rows": "select a.id, n.id from accounts a, notes n"}), "fault").cause


@pytest.mark.parametrize("program", ["empty", "1, 2", 'error("secret")', "now", "input"])
def test_returns_must_give_exactly_one_result(with_steps, fails_cleanly, program):
    assert fails_cleanly(with_steps(WRITE, returns=program), "fault").cause.startswith("returns: ")


def test_returns_cannot_read_the_environment(with_steps):
    assert with_steps(WRITE, returns="[env, $ENV]").call("t").result == [{}, {}]


@pytest.mark.parametrize(
    "sql",
    [
        "update accounts set email = 'a@example.com' where id = 'B'",
        "insert into accounts (id, balance) values ('A', 1)",
        "insert into notes (id, account, body) values (1, 'A', 'x')",
        "insert into notes (account, body) values ('Z', 'x')",
        "delete from accounts where id = 'A'",
        "update accounts set status = 'lost'",
        "update accounts set balance = balance - 20",
        "update accounts set email = 'nothing' where id = 'B'",
        "update accounts set balance = 1e13",
        "update accounts set balance = 9999999999999.996",
        "update accounts set balance = 1e999",
        "insert or rollback into accounts (id, balance) values ('A', 1)",
        "insert or fail into accounts (id, balance) values ('C', 1), ('A', 1)",
        "insert or ignore into accounts (id, balance) values ('C', -1)",
    ],
)
def test_a_constraint_refuses_without_showing_sql(with_steps, fails_cleanly, sql):
    error = fails_cleanly(with_steps(WRITE, {"do": sql}), "refused").error
    assert error["code"] == "constraint"
    assert not any(word in error["message"].lower() for word in ("constraint", "sql", "evalenv", "accounts."))


@pytest.mark.parametrize(
    "change",
    [
        "balance = null",
        "balance = 'lots'",
        "vip = 2",
        "born = 'yesterday'",
        "seen = 5.5",
        "extra = '{'",
        "visits = 1.5",
        "rate = 1e999",
        "extra = '\"\\ud800\"'",
        "id = null",
    ],
)
def test_a_null_or_mistyped_write_is_a_fault(with_steps, fails_cleanly, change):
    attempt = with_steps(WRITE, {"do": f"update accounts set {change} where id = 'B'"})
    assert fails_cleanly(attempt, "fault").cause


@pytest.mark.parametrize(
    ("expression", "stored"),
    [("2.675", 2.68), ("0.1 + 0.2", 0.3), ("1.005", 1.01), ("-0.004", 0), ("9999999999999.99", 9999999999999.99)],
)
def test_money_is_rounded_before_constraints_and_returning(with_steps, expression, stored):
    sql = f"update accounts set balance = {expression} where id = 'A' returning balance, balance + 0 as raw"
    attempt = with_steps({"do": sql})
    assert attempt.call("t").result == {"balance": stored, "raw": stored}
    assert attempt.audit().changes[0].after["balance"] == stored


def test_the_money_function_rounds_half_away_from_zero(with_steps):
    attempt = with_steps({"let": "select money(-2.675) as a, money(19.99 * 3) as b, money(null) as c"})
    assert attempt.call("t").result == {"a": -2.68, "b": 59.97, "c": None}


def test_a_written_time_is_stored_in_one_spelling(with_steps):
    attempt = with_steps(
        {"do": "update accounts set seen = '2026-03-25T22:00:00+08:00', born = '20000102' where id = 'B'"},
        {"let": "select seen, born, seen < datetime('now') as past, seen || '' as raw from accounts where id = 'B'"},
    )
    expected = {"seen": "2026-03-25T14:00:00Z", "born": "2000-01-02", "past": 1, "raw": "2026-03-25 14:00:00"}
    assert attempt.call("t").result == expected


@pytest.mark.parametrize("verb", ["insert", "insert or ignore"])
def test_another_spelling_does_not_get_past_a_unique_field(bank, fails_cleanly, verb):
    slots = {"slots": {"key": "at", "fields": {"at": "datetime"}, "rows": [{"at": "2026-03-02T10:00:00Z"}]}}
    tool = {"steps": [{"do": f"{verb} into slots values ('2026-03-02T11:00:00+01:00')"}]}
    fails_cleanly(bank({"t": tool}, entities=slots).start("c"), "refused")


def test_reordering_the_keys_of_json_is_no_change(with_steps):
    attempt = with_steps({"do": "update accounts set extra = :x where id = 'B'"}, args={"x": "json"})
    for value in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"b": 2, "a": True}):
        attempt.call("t", {"x": value})
    assert [len(call.changes) for call in attempt.audit().calls] == [1, 0, 1]


def test_every_form_of_now_is_the_frozen_clock(with_steps):
    forms = {
        "datetime('now')": "2026-03-25 14:30:15",
        "current_timestamp": "2026-03-25 14:30:15",
        "current_date": "2026-03-25",
        "current_time": "14:30:15",
        "date()": "2026-03-25",
        "unixepoch()": 1774449015,
        "datetime(julianday('now'), 'subsec')": "2026-03-25 14:30:15.250",
        "strftime('%f')": "15.250",
        "timediff('now', '2026-03-24 14:30:15.250')": "+0000-00-01 00:00:00.000",
    }
    attempt = with_steps({"let": "select " + ", ".join(f"{form} as c{n}" for n, form in enumerate(forms))})
    assert list(attempt.call("t").result.values()) == list(forms.values())


def test_each_case_keeps_its_own_clock(bank):
    tool = {"t": {"steps": [{"let": "select datetime('now') as at"}]}}
    clocks = ["2030-01-01T00:00:00.0001Z", "2030-01-01T00:00:00.0002Z", "1969-12-31T23:00:00-01:00"]
    attempts = [bank(tool, case={"clock": clock}).start("c") for clock in clocks]
    years = [attempt.call("t").result["at"] for attempt in attempts]
    assert years == ["2030-01-01 00:00:00", "2030-01-01 00:00:00", "1970-01-01 00:00:00"]


def test_nothing_tells_whether_the_connection_was_cached(with_steps):
    attempt = with_steps(
        {"let": "select changes() as c1, last_insert_rowid() as r1"},
        WRITE,
        {"let": "select changes() as c2, last_insert_rowid() > 0 as r2"},
        returns="[.c1, .r1, .c2, .r2]",
    )
    assert [attempt.call("t").result for _ in range(2)] == [[0, 0, 1, 1]] * 2


@pytest.mark.parametrize(
    "sql",
    ["select * from pragma_optimize", "select * from PRAGMA_database_list", "select datetime('now', 'localtime')"],
)
def test_sql_that_reaches_past_the_state_does_not_compile(with_steps, sql):
    with pytest.raises(mcp_evalenv.SpecError, match=r"not allowed|time zone"):
        with_steps({"rows": sql})
