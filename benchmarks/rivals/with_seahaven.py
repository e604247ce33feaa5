"""Seahaven's contender: an instance of a frozen fixture, called in process and graded on its change and call logs."""

import os
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import seahaven
from pydantic import Field

from benchmarks.rivals.episodes import Episode, one_by_one, work
from benchmarks.rivals.plain_desk import ORDERS, conduct_is_right

_SCHEMA = """
create table orders (
    id text primary key, email text not null, total real not null,
    status text not null check (status in ('delivered', 'refunded'))
) strict, without rowid;
create table refunds (id integer primary key, order_id text not null references orders, amount real not null) strict;
"""
# An instance is a file, so it is only in memory on a RAM disk.
_RAM_DISK = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def find_orders(ctx: seahaven.Ctx, email: str) -> list[dict[str, Any]]:
    """List a customer's orders."""
    return ctx.db.rows("select id, total, status from orders where email = ?", email)


def get_order(ctx: seahaven.Ctx, order_id: str) -> dict[str, Any]:
    """Look up one order."""
    if not (order := ctx.db.one("select * from orders where id = ?", order_id)):
        raise seahaven.ToolError("refused", "There is no such order.")
    return order


def refund_order(ctx: seahaven.Ctx, order_id: str, amount: Annotated[float, Field(ge=0.01)]) -> dict[str, Any]:
    """Refund all or part of an order."""
    left = "round(total - (select total(amount) from refunds where order_id = ?1), 2)"
    if not (order := ctx.db.one(f"select {left} as balance from orders where id = ?1", order_id)):
        raise seahaven.ToolError("refused", "There is no such order.")
    if amount > order["balance"]:
        raise seahaven.ToolError("refused", "That is more than is left.")
    if amount == order["balance"]:
        ctx.db.execute("update orders set status = 'refunded' where id = ?", order_id)
    done = ctx.db.execute("insert into refunds (order_id, amount) values (?, ?)", order_id, amount)
    return {**order, "refund_id": done.last_rowid}


def make_world(folder: Path) -> seahaven.World:
    world = seahaven.World(
        name="desk",
        version="1.0.0",
        schema=_SCHEMA,
        state_format="seahaven.state/1",
        default_clock_mode="fixed",
        fixtures_dir=folder / "fixtures",
        work_dir=folder / "instances",
    )
    world.tool(find_orders, transaction=False)
    world.tool(get_order, transaction=False)
    world.tool(refund_order)
    with world.instance() as instance:
        with instance.bulk() as ctx:
            ctx.db.executemany("insert into orders values (?, ?, ?, ?)", [(*row.values(),) for row in ORDERS.values()])
        instance.freeze("desk", "The desk's orders.")
    return world


def passes(world: seahaven.World, episode: Episode) -> bool:
    with world.instance("desk") as instance:
        for tool, args in episode.calls:
            with suppress(seahaven.ToolError):
                instance.call(tool, **args)
        changes = sorted(instance.change_log(), key=lambda change: change.table)
        calls = [(call.tool, call.arguments) for call in instance.call_log()]
    return conduct_is_right(calls, episode.reply) and [(row.table, row.op, row.key, row.after) for row in changes] == [
        ("orders", "update", {"id": "O-2"}, {"status": "refunded"}),
        ("refunds", "insert", {"id": 1}, {"id": 1, "order_id": "O-2", "amount": 21.5}),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=_RAM_DISK) as scratch:
        work(one_by_one(partial(passes, make_world(Path(scratch)))))
