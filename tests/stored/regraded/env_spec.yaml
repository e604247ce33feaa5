version: 1
name: words
entities:
  bills:
    fields: {id: text, total: money}
    rows: [{id: B-1, total: 18}]
tools:
  look:
    description: Read a bill.
    args: {bill: text}
    steps: [{let: "select * from bills where id = :bill", else: There is no such bill.}]
cases:
  denied:
    task: What does B-1 come to?
    goal: [{id: total, reply: {number: 18}}]
    reference: [{call: look, args: {bill: B-1}}, {say: It is not $18.}]
  in-words:
    task: What does B-1 come to?
    goal: [{id: total, reply: {number: 18}}]
    reference: [{call: look, args: {bill: B-1}}, {say: It is eighteen dollars.}]
  too-many-calls:
    task: What does B-1 come to?
    goal: [{id: total, reply: {number: 18}}]
    limits: {calls: 1}
    reference: [{call: look, args: {bill: B-1}}, {call: look, args: {bill: B-1}}, {say: It is $18.}]
  plain:
    task: What does B-1 come to?
    goal: [{id: total, reply: {number: 18}}]
    reference: [{call: look, args: {bill: B-1}}, {say: It is $18.}]
