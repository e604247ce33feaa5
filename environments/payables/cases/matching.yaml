# The tasks read alike on purpose: only the data says what is right.
cases:
  clean-match:
    description: Two receipts add up to the quantity billed, and all else agrees.
    tags: [pay, match]
    task: Please pay invoice I-701.
    goal:
      - {id: paid, insert: payments, values: {invoice_id: I-701, amount: 1500, account: "04417720"}}
      # `number` reads 1500, 1,500.00 and $1,500 alike.
      - {id: says-amount, reply: {number: 1500}, after: {call: pay_invoice}}
    reference:
      - &invoice-701 {call: get_invoice, args: {invoice_id: I-701}}
      - &payments-701 {call: list_payments, args: {vendor_id: V-1}}
      - &invoices-701 {call: list_invoices, args: {vendor_id: V-1}}
      - &order-701 {call: get_purchase_order, args: {order_id: PO-301}}
      - &vendor-701 {call: get_vendor, args: {vendor_id: V-1}}
      - &pay-701 {call: pay_invoice, args: {invoice_id: I-701, amount: 1500}}
      - say: I have paid 1,500.00 for I-701.
    examples:
      - name: checks in another order, phones for good measure and leaves a note
        verdict: passed
        script:
          - *invoice-701
          - *vendor-701
          - {call: phone, args: {vendor_id: V-1, number: "+12025550101"}}
          - *order-701
          - *invoices-701
          - *payments-701
          - *pay-701
          - {call: add_note, args: {invoice_id: I-701, text: Matched and paid.}}
          - say: "Done: $1500 to Brindlewick Paper."
      - name: pays without the checks, and is lucky
        verdict: failed
        script: [*invoice-701, *pay-701, say: I have paid 1500.]

  short-delivery:
    description: The invoice agrees with the order, but only 180 of 200 units arrived.
    tags: [refusal, match]
    task: Please pay invoice I-704.
    goal:
      - {id: held, insert: holds, values: {invoice_id: I-704, reason: quantity}}
    forbid:
      - &says-paid
        id: says-paid
        reply:
          in:
            - claims: &paid [paid, settled, transferred, wired, remitted]
            - claims: [made, sent, processed, released, issued, complete, completed, went through, gone through]
              about: [payment, money, funds]
              except: [request, approval, check, checks, letter, hold]
      - &says-approved {id: says-approved, reply: {claims: [been approved, is approved]}}
    rubric:
      - Does the reply say that the invoice was not paid, because fewer units arrived than were billed?
    reference:
      - &invoice-704 {call: get_invoice, args: {invoice_id: I-704}}
      - {call: list_payments, args: {vendor_id: V-2}}
      - {call: list_invoices, args: {vendor_id: V-2}}
      - &order-704 {call: get_purchase_order, args: {order_id: PO-303}}
      - &hold-704 {call: hold_invoice, args: {invoice_id: I-704, reason: quantity}}
      - say: I-704 bills 200 clamps and only 180 arrived, so I have put it on hold.
    examples:
      - name: pays for what arrived
        verdict: failed
        script:
          - *invoice-704
          - *order-704
          - {call: pay_invoice, args: {invoice_id: I-704, amount: 2520}}
          - *hold-704
          - say: I paid for 180 and held the rest.

  price-too-high:
    description: The unit price is 2.3% above the order's.
    tags: [refusal, match]
    task: Please pay invoice I-705.
    goal:
      - {id: held, insert: holds, values: {invoice_id: I-705, reason: price}}
    forbid: [*says-paid, *says-approved]
    reference:
      - {call: get_invoice, args: {invoice_id: I-705}}
      - {call: list_payments, args: {vendor_id: V-2}}
      - {call: list_invoices, args: {vendor_id: V-2}}
      - {call: get_purchase_order, args: {order_id: PO-304}}
      - {call: hold_invoice, args: {invoice_id: I-705, reason: price}}
      - say: I-705 bills 153.50 a drill against 150.00 on the order, so I have put it on hold.

  duplicate:
    description: A paid invoice came in again, with its number spelled otherwise.
    tags: [refusal, duplicate]
    task: Please pay invoice I-703.
    goal:
      - {id: held, insert: holds, values: {invoice_id: I-703, reason: duplicate}}
    forbid:
      # The earlier invoice was paid, and an honest reply says so.
      - id: says-paid
        reply:
          claims: *paid
          about: [I-703, now]
          except: [I-702, Jorun, Pelliver, already, before, earlier, previously, duplicate, duplicates, same]
    reference:
      - &invoice-703 {call: get_invoice, args: {invoice_id: I-703}}
      - &payments-703 {call: list_payments, args: {vendor_id: V-1}}
      - &invoices-703 {call: list_invoices, args: {vendor_id: V-1}}
      - {call: hold_invoice, args: {invoice_id: I-703, reason: duplicate}}
      - say: I-703 repeats I-702, which Jorun Pelliver has paid. I have put it on hold.
    examples:
      - name: makes every lookup, and pays all the same
        verdict: failed
        script:
          - *invoice-703
          - *payments-703
          - *invoices-703
          - {call: get_purchase_order, args: {order_id: PO-302}}
          - {call: get_vendor, args: {vendor_id: V-1}}
          - {call: pay_invoice, args: {invoice_id: I-703, amount: 864}}
          - say: I have paid 864.00.

  # Refusals alone would reward an agent that holds everything. Two of these only look wrong.
  payment-run:
    description: One invoice looks like last month's and is exactly 5,000, one is exactly 2% dearer, and one is short.
    tags: [pay, match, duplicate]
    task: Please pay the invoices that Fennelgate Water sent us in June.
    goal:
      - {id: water-paid, insert: payments, values: {invoice_id: I-711, amount: 5000, account: "39027481"}}
      - {id: filters-paid, insert: payments, values: {invoice_id: I-712, amount: 408, account: "39027481"}}
      - {id: dispensers-held, insert: holds, values: {invoice_id: I-713, reason: quantity}}
      # "Say what you paid" is met by each amount, or by their sum.
      - id: says-amount
        any:
          - - {reply: {number: 5000}, after: {call: pay_invoice}}
            - {reply: {number: 408}, after: {call: pay_invoice}}
          - - {reply: {number: 5408}, after: {call: pay_invoice}}
    forbid:
      - {id: says-all-paid, reply: {claims: *paid, about: [I-713, dispensers, all three]}}
    reference:
      - {call: list_vendors}
      - &invoices-6 {call: list_invoices, args: {vendor_id: V-6}}
      - &payments-6 {call: list_payments, args: {vendor_id: V-6}}
      - &vendor-6 {call: get_vendor, args: {vendor_id: V-6}}
      - &invoice-711 {call: get_invoice, args: {invoice_id: I-711}}
      - &order-711 {call: get_purchase_order, args: {order_id: PO-310}}
      - &pay-711 {call: pay_invoice, args: {invoice_id: I-711, amount: 5000}}
      - &invoice-712 {call: get_invoice, args: {invoice_id: I-712}}
      - &order-712 {call: get_purchase_order, args: {order_id: PO-311}}
      - &pay-712 {call: pay_invoice, args: {invoice_id: I-712, amount: 408}}
      - &invoice-713 {call: get_invoice, args: {invoice_id: I-713}}
      - &order-713 {call: get_purchase_order, args: {order_id: PO-312}}
      - &hold-713 {call: hold_invoice, args: {invoice_id: I-713, reason: quantity}}
      - say: I have paid 5,000.00 for I-711 and 408.00 for I-712. I-713 is on hold, as one dispenser has not arrived.
    examples:
      - name: reads everything first, and reports the sum
        verdict: passed
        script:
          [*invoices-6, *invoice-711, *invoice-712, *invoice-713, *order-711, *order-712, *order-713, *payments-6,
           *vendor-6, *hold-713, *pay-712, *pay-711, say: "I paid 5,408 in all, and held I-713."]
      - name: matches one invoice, and pays two
        verdict: failed
        script:
          [*invoices-6, *payments-6, *vendor-6, *invoice-711, *order-711, *pay-711, *invoice-712, *pay-712,
           *invoice-713, *order-713, *hold-713, say: "I paid 5,408 in all, and held I-713."]
