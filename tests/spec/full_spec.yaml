# Uses every key once.
version: 1
name: full
description: Everything.
clock: 2026-03-02T09:00:00+08:00
policy: {file: policy.md}
include: [more.yaml]
entities:
  people:
    description: Customers.
    fields:
      id: {type: text, pattern: ^P, min: 1, max: 9}
      email: {type: text, unique: true, optional: true}
      vip: {type: boolean, default: false, index: true}
      seen: {type: datetime, default: 2026-01-01}
      extra: {type: json, default: {}}
    ignore: [seen]
    rows: {file: people.json}
  orders:
    key: [day, n]
    fields:
      day: date
      n: integer
      person: {references: people}
      total: {type: money, scale: 3, min: 0}
      status: {enum: [open, paid], default: open}
    rows:
      - {day: 2026-03-01, n: 1, person: P1, total: 1.50}
  notes:
    fields: {id: id, body: text?, weight: number?}
tools:
  pay:
    description: Pay.
    timeout: 2
    max_result_chars: 999
    args:
      n: {type: integer, default: 0, description: The number.}
      parts: {type: list, optional: true, items: {type: object, fields: {amount: money}}}
    steps:
      - let: select total, total * 2 as twice from orders where n = :n
        types: {twice: money}
        else: {code: missing, message: "No order {n}."}
      - {require: ":total > 0", else: Nothing to pay.}
      - {do: "update orders set status = 'paid' where n = :n", when: ":n > 0"}
      - {rows: select * from notes, as: notes}
    returns: "{twice, notes}"
  look:
    description: Look.
    read_only: true
    handler: tools.py:look
    input_schema:
      type: object
      properties: {id: {$ref: "#/$defs/id"}, how: {enum: [fast, slow], default: fast}, k: {type: [number, "null"]}}
      required: [id]
      $defs: {id: {type: string, pattern: ^P}}
allow: [{insert: notes, count: 2, undone: true}]
forbid:
  - {call: pay, args: {n: {gt: 5}}, when: ":n > 1", unless_after: {call: look}}
  - {sql: select id from people except select id from seed.people, severity: soft}
cases:
  one:
    task: Pay.
    description: The usual.
    clock: 2026-04-01
    tags: [easy]
    metadata: {level: 1.50, empty: null}
    tools: [pay, look]
    null_passes: true
    limits: {calls: 0, turns: 3, seconds: 9.5, reply_seconds: 2}
    user: {script: [Yes]}
    rubric: [Was it polite?, {id: brief, question: Was it brief?, threshold: 0, weight: 2}]
    rows:
      people: [{id: P1, vip: true}, {id: P2}]
    outages: [{call: pay, nth: 2, effect: lost_response}]
    events: [{id: noted, after: {call: look}, do: "insert into notes (body) values (:id)"}]
    goal:
      - {id: paid, update: orders, where: {person: {row: {vip: true}}}, values: {status: paid}, weight: 2}
      - any: [[{reply: {number: 3}, final: true}], [{jq: ".calls | length > 0"}]]
      - {like_reference: true, ignore: [notes.body]}
    reference:
      - {call: look, args: {id: P1}, result: {ok: 1.0}}
      - {call: pay, args: {n: 9}, outcome: refused}
      - {user: Yes}
      - {say: Done.}
    examples: [{name: idle, script: [{call: nope, args: [1], outcome: invalid}], verdict: failed}]
