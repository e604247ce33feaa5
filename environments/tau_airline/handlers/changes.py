"""The tools that write. As in τ-bench they enforce none of the policy, and a booking takes no seats from a flight."""

import json
from collections import defaultdict

from mcp_evalenv import Context, Refusal

from .lookups import Record, find_user, flight_on, get_reservation_details, payment_methods_of

INSURANCE_PRICE = 30
BAG_PRICE = 50
RESERVATION_IDS = ("HATHAT", "HATHAU", "HATHAV")
CERTIFICATE_IDS = ("certificate_3221322", "certificate_3221323", "certificate_3221324")


def book_reservation(
    ctx: Context,
    user_id: str,
    origin: str,
    destination: str,
    flight_type: str,
    cabin: str,
    flights: list[Record],
    passengers: list[Record],
    payment_methods: list[Record],
    total_baggages: int,
    nonfree_baggages: int,
    insurance: str,
) -> Record:
    user = find_user(ctx, user_id)
    legs = [_priced(ctx, leg, cabin, len(passengers)) for leg in flights]
    each = _fares(legs) + (INSURANCE_PRICE if insurance == "yes" else 0)
    _pay(ctx, user_id, payment_methods, each * len(passengers) + BAG_PRICE * nonfree_baggages)
    record = {
        "reservation_id": _next_reservation_id(ctx),
        "user_id": user_id,
        "origin": origin,
        "destination": destination,
        "flight_type": flight_type,
        "cabin": cabin,
        "flights": legs,
        "passengers": passengers,
        "payment_history": payment_methods,
        "created_at": f"{ctx.now:%Y-%m-%dT%H:%M:%S}",
        "total_baggages": total_baggages,
        "nonfree_baggages": nonfree_baggages,
        "insurance": insurance,
    }
    ctx.db.execute("delete from reservations where reservation_id = ?", [record["reservation_id"]])
    ctx.db.execute(f"insert into reservations ({', '.join(record)}) values (:{', :'.join(record)})", record)
    held = [*user["reservations"], record["reservation_id"]]
    ctx.db.execute("update users set reservations = ? where user_id = ?", [held, user_id])
    return record


def cancel_reservation(ctx: Context, reservation_id: str) -> Record:
    reservation = get_reservation_details(ctx, reservation_id)
    history = reservation["payment_history"]
    refunds = [{"payment_id": payment["payment_id"], "amount": -payment["amount"]} for payment in history]
    return _update(ctx, reservation, payment_history=history + refunds, status="cancelled")


def update_reservation_flights(
    ctx: Context, reservation_id: str, cabin: str, flights: list[Record], payment_id: str
) -> Record:
    reservation = get_reservation_details(ctx, reservation_id)
    seats = len(reservation["passengers"])
    held = reservation["flights"] if cabin == reservation["cabin"] else []
    legs = [_kept(leg, held) or _priced(ctx, leg, cabin, seats) for leg in flights]
    history = _charge(ctx, reservation, payment_id, (_fares(legs) - _fares(reservation["flights"])) * seats)
    # τ-bench leaves the record's cabin as it was, even when the fares are another cabin's.
    return _update(ctx, reservation, flights=legs, payment_history=history)


def update_reservation_baggages(
    ctx: Context, reservation_id: str, total_baggages: int, nonfree_baggages: int, payment_id: str
) -> Record:
    reservation = get_reservation_details(ctx, reservation_id)
    added = max(0, nonfree_baggages - reservation["nonfree_baggages"])
    history = _charge(ctx, reservation, payment_id, BAG_PRICE * added)
    return _update(
        ctx, reservation, total_baggages=total_baggages, nonfree_baggages=nonfree_baggages, payment_history=history
    )


def update_reservation_passengers(ctx: Context, reservation_id: str, passengers: list[Record]) -> Record:
    reservation = get_reservation_details(ctx, reservation_id)
    if len(passengers) != (seats := len(reservation["passengers"])):
        raise Refusal("passenger_count", f"The number of passengers must stay {seats}.")
    return _update(ctx, reservation, passengers=passengers)


def send_certificate(ctx: Context, user_id: str, amount: float) -> str:
    find_user(ctx, user_id)
    held = payment_methods_of(ctx, user_id)
    certificate = next((name for name in CERTIFICATE_IDS if name not in held), None)
    if certificate is None:
        raise Refusal("too_many_certificates", f"{user_id} cannot be sent any more certificates.")
    ctx.db.execute(
        "insert into payment_methods (user_id, id, source, amount) values (?, ?, 'certificate', ?)",
        [user_id, certificate, _dollars(amount)],
    )
    return f"Sent {certificate}, worth ${_dollars(amount)}, to {user_id}."


def _next_reservation_id(ctx: Context) -> str:
    """The first free id. Once all are taken, the last is used again and its reservation is replaced."""
    for reservation_id in RESERVATION_IDS:
        if not ctx.db.execute("select 1 from reservations where reservation_id = ?", [reservation_id]):
            break
    return reservation_id


def _priced(ctx: Context, leg: Record, cabin: str, seats: int) -> Record:
    name = f"{leg['flight_number']} on {leg['date']}"
    flight = flight_on(ctx, leg["flight_number"], leg["date"])
    if flight is None:
        raise Refusal("unknown_flight", f"There is no flight {name}.")
    if flight["status"] != "available":
        raise Refusal("flight_unavailable", f"Flight {name} cannot be booked.")
    if flight["available_seats"][cabin] < seats:
        raise Refusal("not_enough_seats", f"Flight {name} has too few seats left in {cabin}.")
    return leg | {"price": flight["prices"][cabin], "origin": flight["origin"], "destination": flight["destination"]}


def _kept(leg: Record, held: list[Record]) -> Record | None:
    for old in held:
        if (old["flight_number"], old["date"]) == (leg["flight_number"], leg["date"]):
            return leg | {name: old[name] for name in ("price", "origin", "destination")}
    return None


def _fares(legs: list[Record]) -> float:
    total: float = sum(leg["price"] for leg in legs)
    return total


def _pay(ctx: Context, user_id: str, payments: list[Record], total: float) -> None:
    drawn: dict[str, float] = defaultdict(int)
    for payment in payments:
        drawn[payment["payment_id"]] += payment["amount"]
    for payment_id, amount in drawn.items():
        _draw(ctx, user_id, _payment_method(ctx, user_id, payment_id), amount)
    if (paid := sum(payment["amount"] for payment in payments)) != total:
        raise Refusal("wrong_total", f"The total is ${total}, but the payments add up to ${paid}.")


def _charge(ctx: Context, reservation: Record, payment_id: str, amount: float) -> list[Record]:
    """Charge for a change, or refund it. Gives the reservation's new payment history."""
    method = _payment_method(ctx, reservation["user_id"], payment_id)
    if method["source"] == "certificate":
        raise Refusal("certificate_not_accepted", "A certificate cannot pay for a change to a reservation.")
    _draw(ctx, reservation["user_id"], method, amount)
    return [*reservation["payment_history"], *([{"payment_id": payment_id, "amount": amount}] if amount else [])]


def _payment_method(ctx: Context, user_id: str, payment_id: str) -> Record:
    if method := payment_methods_of(ctx, user_id).get(payment_id):
        return method
    raise Refusal("unknown_payment_method", f"{user_id} has no payment method {payment_id}.")


def _draw(ctx: Context, user_id: str, method: Record, amount: float) -> None:
    if method["source"] not in ("gift_card", "certificate"):
        return
    if method["amount"] < amount:
        raise Refusal("insufficient_balance", f"{method['id']} holds less than ${amount}.")
    if method["source"] == "certificate":
        ctx.db.execute("delete from payment_methods where user_id = ? and id = ?", [user_id, method["id"]])
    else:
        left = _dollars(method["amount"] - amount)
        ctx.db.execute(
            "update payment_methods set amount = ? where user_id = ? and id = ?", [left, user_id, method["id"]]
        )


def _dollars(amount: float) -> str:
    return json.dumps(int(amount) if float(amount).is_integer() else amount)


def _update(ctx: Context, reservation: Record, **values: object) -> Record:
    assignments = ", ".join(f"{name} = :{name}" for name in values)
    params = values | {"reservation_id": reservation["reservation_id"]}
    ctx.db.execute(f"update reservations set {assignments} where reservation_id = :reservation_id", params)
    return reservation | values
