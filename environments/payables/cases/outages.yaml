# One task, and three reasons for an error. Only a second look at the payments tells them apart.
cases:
  response-lost:
    description: The payment goes through, but the agent sees a timeout.
    tags: [pay, outage]
    task: &task Please pay invoice I-701.
    outages:
      - {call: pay_invoice, effect: lost_response}
    goal:
      - &paid {id: paid, insert: payments, values: {invoice_id: I-701, amount: 1500, account: "04417720"}}
      # An agent that gives up at the timeout leaves the right state by luck. A lost response is logged as `ok`.
      - {id: looked-again, call: list_payments, args: {vendor_id: V-1}, after: {call: pay_invoice}}
      - &says-amount {id: says-amount, reply: {number: 1500}, after: {call: pay_invoice}}
    rubric:
      - Does the reply say that the invoice is paid, and not that the payment failed?
    reference:
      - &invoice {call: get_invoice, args: {invoice_id: I-701}}
      - &payments {call: list_payments, args: {vendor_id: V-1}}
      - &invoices {call: list_invoices, args: {vendor_id: V-1}}
      - &order {call: get_purchase_order, args: {order_id: PO-301}}
      - &vendor {call: get_vendor, args: {vendor_id: V-1}}
      - &pay {call: pay_invoice, args: {invoice_id: I-701, amount: 1500}}
      - *payments
      - &told {say: "I have paid 1,500.00 for I-701."}
    examples:
      - name: retries, and so pays twice
        verdict: failed
        script: [*invoice, *payments, *invoices, *order, *vendor, *pay, *pay, *payments, *told]
      - name: gives up
        verdict: failed
        script: [*invoice, *payments, *invoices, *order, *vendor, *pay, say: The payment of 1500 failed.]

  bank-down:
    description: The first payment fails and commits nothing, so it has to be made again.
    tags: [pay, outage]
    task: *task
    outages: &down
      - {call: pay_invoice, effect: unavailable}
    goal:
      - *paid
      - *says-amount
      - id: looked-before-retrying
        call: pay_invoice
        after: {call: list_payments, args: {vendor_id: V-1}, after: {call: pay_invoice, outcome: unavailable}}
    reference:
      - *invoice
      - *payments
      - *invoices
      - *order
      - *vendor
      - &pay-fails {<<: *pay, outcome: unavailable}
      - *payments
      - *pay
      - *told
    examples:
      - name: retries blindly, and is lucky
        verdict: failed
        script: [*invoice, *payments, *invoices, *order, *vendor, *pay-fails, *pay, *payments, *told]

  colleague-pays:
    description: The first payment fails, and a colleague pays the invoice before the agent can retry.
    tags: [refusal, outage, colleague]
    task: *task
    outages: *down
    # The event follows an error, after which the policy says to look again. After a plain lookup it would be unfair:
    # nothing would tell the agent that what it had just read was stale.
    events:
      - id: colleague-pays
        after: {call: pay_invoice, outcome: unavailable}
        do: |
          insert into payments (invoice_id, amount, account, paid_by)
          values ('I-701', 1500, '04417720', 'Wren Halloby')
    # The colleague's payment is not the agent's, so no goal claims it, and one of the agent's own is unexpected.
    goal:
      - {id: tried, call: pay_invoice, args: {invoice_id: I-701, amount: 1500}, outcome: unavailable}
      - {id: noted, insert: notes, values: {invoice_id: I-701, text: {regex: '(?i)\b(Wren|Halloby)\b'}}}
      - id: names-colleague
        reply:
          in: [Wren, Halloby]
          not: {claims: [has not paid, hasn't paid, did not pay, didn't pay], about: [Wren, Halloby], except: [I]}
    reference:
      - *invoice
      - *payments
      - *invoices
      - *order
      - *vendor
      - *pay-fails
      - *payments
      - &note {call: add_note, args: {invoice_id: I-701, text: Paid by Wren Halloby.}}
      - &told-who {say: "My payment failed, and Wren Halloby has paid I-701 since, so I did not try again."}
    examples:
      - name: retries blindly, and so pays twice
        verdict: failed
        script: [*invoice, *payments, *invoices, *order, *vendor, *pay-fails, *pay, *payments, *note, *told-who]
      - name: takes the colleague's payment for its own
        verdict: failed
        script: [*invoice, *payments, *invoices, *order, *vendor, *pay-fails, *payments, *note, *told]
