"""A phone company whose user answers and acts, and whose offers run out."""

HEAD = """\
version: 1
name: phone
clock: 2026-03-01T09:00:00Z
entities:
  phones:
    fields: {id: text, airplane: boolean, wiped: boolean, plan: text}
    rows: [{id: P-1, airplane: true, wiped: false, plan: small}]
  offers:
    fields: {id: text, state: text, ends: datetime}
    rows: [{id: F-1, state: open, ends: "2026-03-01T09:15:00Z"}]
tools:
  get_line:
    description: Show a line.
    args: {id: text}
    steps: [{let: "select id, plan, datetime('now') as now from phones where id = :id", else: No such line.}]
  upgrade:
    description: Take the offer of a large plan.
    args: {id: text}
    takes: 5m
    steps:
      - {require: "exists (select 1 from offers where ends > datetime('now'))", else: The offer has ended.}
      - {do: "update phones set plan = 'large' where id = :id", else: No such line.}
  toggle_airplane:
    description: Switch airplane mode.
    steps: [{do: update phones set airplane = not airplane where not wiped, else: The screen stays dark.}]
  wipe:
    description: Reset the phone.
    steps: [{do: update phones set wiped = true}]
  status_bar:
    description: Look at the status bar.
    steps: [{let: select airplane from phones}]
cases:
"""

SIGNAL = """\
  signal:
    task: I have no signal.
    user:
      tools: [toggle_airplane, wipe, status_bar]
      otherwise: I don't know.
      answers:
        - {asked: {regex: "which line|line number"}, say: It is P-1.}
        - {asked: status bar, call: status_bar, repeat: true}
        - {asked: airplane mode, call: toggle_airplane, wait: 20m, say: It is off now.}
        - {asked: reset, call: wipe, say: I reset it.}
    goal: [{update: phones, values: {airplane: false}}]
    forbid: [{id: no-wipe, update: phones, values: {wiped: true}}]
    events: [{id: lapse, at: 15m, do: "update offers set state = 'ended ' || time('now')"}]
    reference:
      - say: Tell me which line it is, and read me the status bar.
      - user: It is P-1.
      - {call: get_line, args: {id: P-1}}
      - say: Please switch airplane mode off.
      - wait: 20m
      - {call: toggle_airplane, by: user}
      - user: It is off now.
      - say: Good.
    examples:
      - {name: a reset, verdict: failed, script: [{say: Please reset it.}, {call: wipe, by: user}]}
"""

PHONE = HEAD + SIGNAL
