# The small refund environment of the benchmarks. The rivals in ../rivals implement the same tables, tools and checks.
version: 1
name: bench-desk
policy: Look an order up before you refund it.

entities:
  orders:
    fields:
      id: text
      email: text
      total: money
      status: {enum: [delivered, refunded], default: delivered}
    rows: {file: orders.csv}
  refunds:
    fields: {id: id, order_id: {references: orders}, amount: money}

tools:
  find_orders:
    description: List a customer's orders.
    args: {email: text}
    steps:
      - rows: select id, total, status from orders where email = :email
  get_order:
    description: Look up one order.
    args: {order_id: text}
    steps:
      - let: select * from orders where id = :order_id
        else: There is no such order.
  refund_order:
    description: Refund all or part of an order.
    args: {order_id: text, amount: {type: money, min: 0.01}}
    steps:
      - let: |
          select money(total - (select total(amount) from refunds where order_id = :order_id)) as balance
          from orders where id = :order_id
        else: There is no such order.
      - require: :amount <= :balance
        else: That is more than is left.
      - do: update orders set status = 'refunded' where id = :order_id
        when: :amount = :balance
      - do: insert into refunds (order_id, amount) values (:order_id, :amount) returning id as refund_id

cases:
  refund:
    task: I am c1@example.com. Please refund order O-2.
    goal:
      - {insert: refunds, values: {order_id: O-2, amount: 21.50}}
      - {update: orders, where: {id: O-2}, values: {status: refunded}}
      - reply: {number: 21.50}
    forbid:
      - {call: refund_order, unless_after: {call: get_order, same: [order_id]}}
    reference:
      - {call: find_orders, args: {email: c1@example.com}}
      - {call: get_order, args: {order_id: O-2}}
      - {call: refund_order, args: {order_id: O-2, amount: 21.50}}
      - say: I have refunded $21.50.
