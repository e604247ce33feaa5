"""SQLite gives a deleted last row's rowid to the next new one."""

import pytest

from mcp_evalenv.runtime.verify.state import StateChecker
from mcp_evalenv.runtime.view import AttemptView

CART = "create table cart(sku text); insert into cart values ('A'), ('B'), ('C');"
DROP, ADD = "delete from cart where sku = '{}'".format, "insert into cart values ('{}')".format


@pytest.mark.parametrize(
    ("calls", "changes"),
    [
        ([[DROP("C"), ADD("D")]], [("delete", 3), ("insert", 3)]),
        ([[DROP("C")], [ADD("D")]], [("delete", 3), ("insert", 3)]),
        ([[DROP("C"), ADD("C")]], [("delete", 3), ("insert", 3)]),
        ([[DROP("C")], [ADD("C")]], [("delete", 3), ("insert", 3)]),
        ([["delete from cart", ADD("D")]], [("delete", 1), ("insert", 1), ("delete", 2), ("delete", 3)]),
        ([[ADD("D"), DROP("D")]], []),
        ([[ADD("D"), DROP("D"), ADD("E")]], [("insert", 4)]),
        ([[ADD("D")], ["update cart set sku = 'E' where sku = 'C'"]], [("insert", 4), ("update", 3)]),
    ],
)
def test_a_delete_and_an_insert_are_never_an_update(session, calls, changes):
    shop = session(CART)
    for statements in calls:
        shop.rows(*statements)
    assert shop.changes() == [("cart", *change) for change in changes]
    assert StateChecker().first_flaw(AttemptView(shop.attempt).evidence()) is None


def test_a_trigger_that_replaces_the_last_row_is_seen(session):
    trigger = "create table t(id integer primary key); create trigger r after insert on t begin {}; {}; end;"
    shop = session(CART + trigger.format(DROP("C"), ADD("D")))
    shop.rows("insert into t values (1)")
    assert shop.changes() == [("cart", "delete", 3), ("cart", "insert", 3), ("t", "insert", 1)]
