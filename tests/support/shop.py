"""A small shop whose tools accept nearly anything, for cases that are loose or tight on purpose."""

from textwrap import dedent, indent

SHOP = """
version: 1
name: shop
policy: Refund what the customer asks for.
entities:
  orders:
    fields: {id: text, total: money, held: {type: boolean, default: false}, ship_on: date?}
    rows:
      - {id: A-1, total: 20}
      - {id: A-2, total: 35.50}
      - {id: A-3, total: 99, held: true}
  refunds:
    fields: {id: id, order_id: {references: orders}, amount: money, way: {enum: [card, voucher, cash]}, note: text?}
  tickets:
    fields: {id: id, order_id: text, body: text}
tools:
  get_order:
    description: Look an order up.
    args: {order_id: text}
    steps:
      - let: select * from orders where id = :order_id
        else: No such order.
  refund:
    description: Pay money back.
    args: {order_id: text, amount: money, way: {enum: [card, voucher, cash], default: card}, note: text?}
    steps:
      - do: insert into refunds (order_id, amount, way, note) values (:order_id, :amount, :way, :note)
  set_hold:
    description: Hold an order, or release it.
    args: {order_id: text, held: boolean}
    steps:
      - do: update orders set held = :held where id = :order_id
        else: No such order.
  ship:
    description: Set the day on which an order ships.
    args: {order_id: text, day: date}
    steps:
      - do: update orders set ship_on = :day where id = :order_id
        else: No such order.
  open_ticket:
    description: Ask a colleague to look at an order.
    args: {order_id: text, body: text}
    steps:
      - do: insert into tickets (order_id, body) values (:order_id, :body)
"""


def shop(case, top="", more_tools=""):
    """The shop's spec with one case, named `it`. Its cases need not guard their lookups and replies."""
    tools, waived = indent(dedent(more_tools), "  "), "[false_claim_passes, skipped_call_passes, wrong_figure_passes]"
    return f"{SHOP}{tools}\n{dedent(top)}\nwaive: {waived}\ncases:\n  it:\n{indent(dedent(case), '    ')}\n"
