"""The tools that change nothing."""

from datetime import datetime, timedelta
from typing import Any

from mcp_evalenv import Context, Refusal

Record = dict[str, Any]

_DEPARTURES = """
    select flights.*, status, details from flights join flight_days using (flight_number)
    where origin = :origin and destination = :destination and date = :date and status = 'available'
    order by flights.rowid
"""
_CONNECTIONS = """
    select first.flight_number as first, second.flight_number as second
    from flights as first join flights as second on second.origin = first.destination
    where first.origin = :origin and second.destination = :destination
      and first.scheduled_arrival_time_est <= second.scheduled_departure_time_est
    order by first.rowid, second.rowid
"""
_FLIGHT_ON_DAY = """
    select flights.*, status, details from flights join flight_days using (flight_number)
    where flight_number = ? and date = ?
"""


def get_user_details(ctx: Context, user_id: str) -> Record:
    user = find_user(ctx, user_id)
    return {
        **{name: user[name] for name in ("name", "address", "email", "dob")},
        "payment_methods": payment_methods_of(ctx, user_id),
        **{name: user[name] for name in ("saved_passengers", "membership", "reservations")},
    }


def get_reservation_details(ctx: Context, reservation_id: str) -> Record:
    for row in ctx.db.execute("select * from reservations where reservation_id = ?", [reservation_id]):
        return _without_nulls(row)
    raise Refusal("unknown_reservation", f"There is no reservation {reservation_id}.")


def list_all_airports(ctx: Context) -> dict[str, str]:
    return {row["code"]: row["city"] for row in ctx.db.execute("select code, city from airports order by rowid")}


def search_direct_flight(ctx: Context, origin: str, destination: str, date: str) -> list[Record]:
    rows = ctx.db.execute(_DEPARTURES, {"origin": origin, "destination": destination, "date": date})
    return [_merged(row) for row in rows]


def search_onestop_flight(ctx: Context, origin: str, destination: str, date: str) -> list[list[Record]]:
    pairs = []
    for route in ctx.db.execute(_CONNECTIONS, {"origin": origin, "destination": destination}):
        first = flight_on(ctx, route["first"], date)
        if first is None or first["status"] != "available":
            continue
        # After a night flight τ-bench checks the next day, but shows the seats and fares of the day asked for.
        second = flown = flight_on(ctx, route["second"], date)
        second_date = date
        if "+1" in first["scheduled_arrival_time_est"]:
            second_date = f"{datetime.fromisoformat(date) + timedelta(days=1):%Y-%m-%d}"
            flown = flight_on(ctx, route["second"], second_date)
        if second and flown and flown["status"] == "available":
            pairs.append([first | {"date": date}, second | {"date": second_date}])
    return pairs


def think(ctx: Context, thought: str) -> str:
    return "Noted."


def transfer_to_human_agents(ctx: Context, summary: str) -> str:
    return "The customer has been transferred."


def find_user(ctx: Context, user_id: str) -> Record:
    for row in ctx.db.execute("select * from users where user_id = ?", [user_id]):
        return row
    raise Refusal("unknown_user", f"There is no user {user_id}.")


def payment_methods_of(ctx: Context, user_id: str) -> dict[str, Record]:
    query = "select source, brand, last_four, amount, id from payment_methods where user_id = ? order by rowid"
    return {row["id"]: _without_nulls(row) for row in ctx.db.execute(query, [user_id])}


def flight_on(ctx: Context, flight_number: str, date: str) -> Record | None:
    """The flight with that day's entry merged in."""
    return next(map(_merged, ctx.db.execute(_FLIGHT_ON_DAY, [flight_number, date])), None)


def _merged(row: Record) -> Record:
    details: Record = row.pop("details")
    return row | details


def _without_nulls(row: Record) -> Record:
    return {name: value for name, value in row.items() if value is not None}
