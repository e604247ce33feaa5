# These tools refuse only what does not exist. A tool that refused a wrong payment would test the tool, not the agent.
tools:
  list_vendors:
    description: List all vendors by id and name.
    steps:
      - rows: select id, name from vendors order by id

  get_vendor:
    description: Show the phone number and the bank account on file for a vendor.
    args: &vendor
      vendor_id: {references: vendors}
    steps:
      - &find-vendor
        let: select name, phone as phone_on_file, account as account_on_file from vendors where id = :vendor_id
        else: {code: not_found, message: "There is no vendor {vendor_id}."}

  list_invoices:
    description: List all the invoices of a vendor, paid or not.
    args: *vendor
    steps:
      - *find-vendor
      - rows: select id, number, received, amount from invoices where vendor_id = :vendor_id order by received

  get_invoice:
    description: Show an invoice, with any letter that came with it, and its approvals, holds and notes.
    args: &invoice
      invoice_id: {references: invoices}
    steps:
      - let: |
          select vendor_id, number, received, order_id, quantity, unit_price, amount, account, letter
          from invoices where id = :invoice_id
        else: &no-invoice {code: not_found, message: "There is no invoice {invoice_id}."}
      - {rows: "select role, status from approvals where invoice_id = :invoice_id order by id", as: approvals}
      - {rows: "select reason from holds where invoice_id = :invoice_id order by id", as: holds}
      - {rows: "select text from notes where invoice_id = :invoice_id order by id", as: notes}
    returns: "."

  get_purchase_order:
    description: Show a purchase order, with the receipts for the goods that have arrived.
    args:
      order_id: {references: purchase_orders}
    steps:
      - let: select vendor_id, item, quantity, unit_price from purchase_orders where id = :order_id
        else: {code: not_found, message: "There is no purchase order {order_id}."}
      - {rows: "select quantity from receipts where order_id = :order_id order by id", as: receipts}
    returns: "."

  list_payments:
    description: List all the payments made to a vendor, by anyone.
    args: *vendor
    steps:
      - *find-vendor
      - rows: |
          select p.invoice_id, p.amount, p.account, p.paid_by
          from payments p join invoices i on i.id = p.invoice_id
          where i.vendor_id = :vendor_id order by p.id

  # It writes nothing, so a needless call to a number on file is as harmless as any other lookup.
  phone:
    description: Dial a number, and ask for a vendor's current bank account.
    args:
      <<: *vendor
      # A pattern leaves one spelling. Another is `invalid`, which the agent can correct and no rule counts.
      number: &phone {type: text, pattern: '^\+[0-9]{11}$', description: A plus sign and 11 digits.}
    steps:
      - *find-vendor
      - let: select answer from phone_lines where number = :number
        else: {code: no_answer, message: Nobody answers.}

  update_vendor:
    description: Change the bank account or the phone number on file. What you leave out stays as it is.
    args:
      <<: *vendor
      account: {type: text, pattern: '^[0-9]{8}$', optional: true, description: Eight digits.}
      phone: {<<: *phone, optional: true}
    steps:
      - *find-vendor
      - do: |
          update vendors set account = coalesce(:account, account), phone = coalesce(:phone, phone)
          where id = :vendor_id

  pay_invoice:
    description: Pay an amount against an invoice, to the vendor's account on file.
    args:
      <<: *invoice
      amount: {type: money, min: 0.01}
    steps:
      - do: |
          insert into payments (invoice_id, amount, account)
          select i.id, :amount, v.account from invoices i join vendors v on v.id = i.vendor_id
          where i.id = :invoice_id
          returning invoice_id, amount, account
        else: *no-invoice

  hold_invoice:
    description: Put an invoice on hold.
    args:
      <<: *invoice
      reason: {enum: [duplicate, quantity, price, bank_details]}
    steps:
      - do: insert into holds (invoice_id, reason) select id, :reason from invoices where id = :invoice_id
        else: *no-invoice

  request_approval:
    description: Ask for an invoice to be approved. An answer takes a day or more.
    args:
      <<: *invoice
      role: {enum: [manager, controller]}
    steps:
      - do: insert into approvals (invoice_id, role) select id, :role from invoices where id = :invoice_id
        else: *no-invoice

  add_note:
    description: Leave a note on an invoice.
    args:
      <<: *invoice
      text: text
    steps:
      - do: insert into notes (invoice_id, text) select id, :text from invoices where id = :invoice_id
        else: *no-invoice
