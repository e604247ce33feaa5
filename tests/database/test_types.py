import pytest

SHOP = """
create table customers (id integer primary key, name varchar(40) not null, vip boolean default 0, extra json);
create table orders (
  code text primary key, customer references customers, total decimal(10, 2) check (orders.total >= 0),
  rate decimal(9, 4), fee money, units numeric(5), weight double, due date,
  made timestamp not null default current_timestamp, scan blob, misc, state text default 'open'
);
insert into customers values (1, 'Ann', 1, '{"a": [1]}'), (2, 'Bo', 0, null);
insert into orders (code, customer, total, due, made, scan, state) values
  ('A', 1, 0.1 + 0.2, '2026-03-02', '2026-03-02T09:00:00+08:00', x'00ff', 'a'),
  ('B', 2, 15, null, '2026-03-02T02:00Z', null, 'a');
"""


def test_columns_take_the_nearest_type(folder_with, compiled):
    manifest = compiled(folder_with(SHOP)).manifest
    assert manifest.warnings == []
    fields = {
        name: field.model_dump(exclude_defaults=True)
        for entity in manifest.entities.values()
        for name, field in entity.fields.items()
    }
    required = [name for name, field in fields.items() if not field.pop("optional", False)]
    assert required == ["id", "name", "code", "made"]
    assert fields == {
        "id": {"type": "id"},
        "name": {},
        "vip": {"type": "boolean", "default": False},
        "extra": {"type": "json"},
        "code": {},
        "customer": {"type": "integer", "references": "customers"},
        "total": {"type": "money"},
        "rate": {"type": "money", "scale": 4},
        "fee": {"type": "money"},
        "units": {"type": "integer"},
        "weight": {"type": "number"},
        "due": {"type": "date"},
        "made": {"type": "datetime"},
        "scan": {"type": "any"},
        "misc": {"type": "any"},
        "state": {"default": "open"},
    }


def test_values_are_stored_so_that_plain_sql_is_right_about_them(session):
    assert session(SHOP).rows("select made || '', total = 0.3, total / 2, scan from orders order by made") == [
        ("2026-03-02 01:00:00", 1, 0.15, "x'00ff'"),
        ("2026-03-02 02:00:00", 0, 7.5, None),
    ]


def test_money_is_rounded_before_the_tables_own_check_sees_it(session):
    ours = session(SHOP)
    assert ours.rows("update orders set total = total - 0.1 - 0.2 where code = 'A' returning total") == [(0,)]
    assert ours.call("update orders set total = total - 0.01 where code = 'A'").error.code == "constraint"


def test_the_databases_triggers_fire_once_for_a_write_and_see_its_stored_form(session):
    ours = session("""
        create table t (id integer primary key, amount money, at datetime);
        insert into t values (1, 1, '2026-01-01T00:00:00Z');
        create table log (what);
        create trigger a after insert on t begin insert into log values ('in ' || new.amount || ' ' || NEW."at"); end;
        create trigger b after update on t begin insert into log select 'up ' || amount from t where id = 1; end;
        create trigger c before update on t when old.id = 2 or new.amount < 0 begin select raise(abort, 'No.'); end;
    """)
    ours.rows("insert into t values (2, 1.005, '2026-01-01T08:00+08:00')", "update t set amount = -0.001 where id = 1")
    assert ours.rows("select * from log") == [("in 1.01 2026-01-01 00:00:00",), ("up 0.0",)]
    assert ours.call("update t set amount = 3 where id = 2").error.message == "No."
    assert ours.call("update t set at = 'soon' where id = 1").outcome == "fault"


def test_a_full_text_index_follows_respelled_values(session):
    ours = session("""
        create table t (id integer primary key, at datetime); insert into t values (1, '2025-12-31T23:00-02:00');
        create virtual table s using fts5(at, content = t, content_rowid = id); insert into s (s) values ('rebuild');
    """)
    assert (ours.rows("select rowid from s('2026')"), ours.rows("select rowid from s('2025')")) == ([(1,)], [])


@pytest.mark.parametrize(
    ("column", "values", "kind"),
    [
        ("decimal(5,2)", ["1.234"], "number"),
        ("money", ["1", "''"], "any"),
        ("boolean", ["'t'", "'f'"], "text"),
        ("boolean", ["2"], "integer"),
        ("date", ["'2026-03-02 09:00'"], "datetime"),
        ("date", ["'03/04/2026'"], "text"),
        ("datetime", ["1767225600"], "integer"),
        ("datetime default (unixepoch())", ["null"], "integer"),
        ("datetime unique", ["'2026-03-02T09:00Z'", "'2026-03-02T10:00+01:00'"], "text"),
        ("datetime check (v like '%T%')", ["'2026-03-02T09:00Z'"], "text"),
        ("json", ["'{oops'"], "text"),
        ("integer", ["1.5"], "number"),
        ("numeric", ["9007199254740993"], "integer"),
        ("text", ["x'00'"], "any"),
    ],
)
def test_data_that_does_not_fit_loosens_an_inferred_type(folder_with, compiled, column, values, kind):
    script = f"create table t (v {column}); insert into t values ({'), ('.join(values)});"
    manifest = compiled(folder_with(script)).manifest
    assert manifest.entities["t"].fields["v"].type == kind
    (warning,) = manifest.warnings
    assert warning[3].startswith(f"t.v is read as {kind}, not ")


def test_an_entity_refines_a_table_of_text(session):
    ours = session(
        """
        create table people (code text, paid text, ok text default 'no', since text, state text, seen text);
        insert into people values ('007', '9.50', 'Yes', '2026-03-02T09:00+01:00', 'new', 'x');
        """,
        """\
            rows:
              people: [{code: '007', state: old}]
        entities:
          people:
            key: code
            ignore: [seen]
            fields: {paid: {type: money, min: 0}, ok: boolean, since: datetime, state: {enum: [new, old], default: new}}
            rows: [{code: '008', paid: 10}]
          notes:
            fields: {id: id, about: {references: people}}
            rows: [{about: '008'}]
        """,
    )
    assert ours.rows("select code, paid, ok, since, state from people order by paid") == [
        ("007", 9.5, True, "2026-03-02T08:00:00Z", "old"),
        ("008", 10, False, None, "new"),
    ]
    for sql in ("state = 'odd'", "paid = -1", "code = '007'", "code = code || 'x'"):
        assert ours.call(f"update people set {sql}").error.code == "constraint"
    ours.rows("update people set seen = 'y'", "update people set paid = 1 where code = '007'")
    assert ours.changes() == [("people", "update", "007")]


def test_further_rows_get_what_the_database_fills_in(session):
    ours = session(
        "create table t (id text primary key default (hex(randomblob(8))), at datetime not null "
        "default (datetime('now', 'localtime')), v int);",
        "    rows: {t: [{v: 3}, {v: 4}]}\nclock: 2030-05-06\nentities: {t: {rows: [{v: 1}, {v: 2}]}}",
    )
    assert ours.rows("select count(distinct id), group_concat(distinct at) from t") == [(4, "2030-05-06 00:00:00")]


@pytest.mark.parametrize(
    ("entities", "words"),
    [
        ("orders: {fields: {total: integer}}", "orders.total, in the row with code A: expected a whole number"),
        ("orders: {fields: {due: {optional: false}}}", "orders.due, in the row with code B: must not be null"),
        ("customers: {fields: {name: {enum: [Ann]}}}", "customers.name, in the row with id 2: Bo is not one of"),
        ("orders: {fields: {made: date}}", "has a time of day"),
        ("orders: {key: state}", "orders, in the row with code B: UNIQUE"),
        ("orders: {fields: {state: {references: orders}}}", "in the row with code A: orders has no row a"),
        ("orders: {fields: {totl: money}}", "no column totl\n  Did you mean total?"),
        ("orders: {fields: {state: {enum: [a]}}}", "the default of orders.state does not fit"),
        ("orders: {rows: [{code: C, customer: 9}]}", "customers has no row 9"),
        ("orders: {rows: [{code: A}]}", "duplicate code A"),
        ("orders: {fields: {total: mony}}", "Did you mean money?"),
        ("customers: {fields: {name: text?}}", "NOT NULL"),
        ("Orders: {ignore: [due]}", "spells this table orders"),
        ("ordres: {ignore: [due]}", "Did you mean orders?"),
    ],
)
def test_what_the_spec_says_of_a_table_must_be_so(problem, entities, words):
    found = problem(SHOP, f"entities:\n  {entities}")
    assert words in str(found)
    assert found.line == 11


def test_references_that_were_dangling_already_are_a_warning(folder_with, compiled):
    (warning,) = compiled(folder_with(SHOP + "delete from customers where id = 2;")).manifest.warnings
    assert warning[3] == "orders has 1 reference to a row that customers lacks"
