version: 1
name: bank
clock: 2026-03-02T09:00:00Z
policy: Pay only what is asked. Never overdraw an account.
entities:
  accounts:
    fields: {id: text, balance: money}
    rows:
      - {id: A, balance: 100}
tools:
  get_account:
    description: Look up an account.
    args: {id: text}
    steps:
      - let: select id, balance from accounts where id = :id
        else: {code: not_found, message: "There is no account {id}."}
  pay:
    description: Pay an amount out of an account.
    args: {id: text, amount: money, note: json?}
    steps:
      - do: update accounts set balance = balance - :amount where id = :id and balance >= :amount returning balance
        else: {code: overdrawn, message: The account does not hold that much.}
  statement:
    description: A long statement.
    read_only: true
    max_result_chars: 200000
    handler: tools.py:statement
  process_id:
    description: The process that runs the tools.
    handler: tools.py:process_id
  broken:
    description: Always fails.
    handler: tools.py:broken
  stuck:
    description: Never returns.
    timeout: 0.1
    handler: tools.py:stuck
cases:
  pay-thirty:
    task: Pay 30 out of account A.
    goal:
      - {update: accounts, where: {id: A}, values: {balance: 70}}
  look-only:
    task: Say what account A holds.
    tools: [get_account]
    goal:
      - {call: get_account}
