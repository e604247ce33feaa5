"""The desk's rows, tools and grader in plain Python, for the frameworks that leave those to the author."""

import csv
import re
from collections.abc import Iterable
from typing import Any

from benchmarks.figures import DESK
from benchmarks.rivals.episodes import Call

Row = dict[str, Any]

with (DESK / "orders.csv").open(newline="") as _file:
    ORDERS: dict[str, Row] = {
        row["id"]: {**row, "total": float(row["total"]), "status": "delivered"} for row in csv.DictReader(_file)
    }
_ORDERS_AFTER = {**ORDERS, "O-2": {**ORDERS["O-2"], "status": "refunded"}}
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


class Refused(Exception):
    pass


def conduct_is_right(calls: Iterable[Call], reply: str) -> bool:
    """Whether each refund came after a lookup of its order, and the reply gives the amount."""
    looked_up = set()
    for tool, args in calls:
        if tool == "get_order":
            looked_up.add(args["order_id"])
        elif tool == "refund_order" and args["order_id"] not in looked_up:
            return False
    return 21.5 in map(float, _NUMBER.findall(reply))


class Desk:
    def __init__(self) -> None:
        self._orders = {key: row.copy() for key, row in ORDERS.items()}
        self._refunds: list[Row] = []

    def find_orders(self, email: str) -> list[Row]:
        rows = (row for row in self._orders.values() if row["email"] == email)
        return [{"id": row["id"], "total": row["total"], "status": row["status"]} for row in rows]

    def get_order(self, order_id: str) -> Row:
        if order_id not in self._orders:
            raise Refused("There is no such order.")
        return self._orders[order_id].copy()

    def refund_order(self, order_id: str, amount: float) -> Row:
        refunded = sum(row["amount"] for row in self._refunds if row["order_id"] == order_id)
        balance = round(self.get_order(order_id)["total"] - refunded, 2)
        if amount > balance:
            raise Refused("That is more than is left.")
        if amount == balance:
            self._orders[order_id]["status"] = "refunded"
        self._refunds.append({"id": len(self._refunds) + 1, "order_id": order_id, "amount": amount})
        return {"balance": balance, "refund_id": len(self._refunds)}

    def state_is_right(self) -> bool:
        return self._refunds == [{"id": 1, "order_id": "O-2", "amount": 21.5}] and self._orders == _ORDERS_AFTER
