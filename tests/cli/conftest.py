import io
import json
import sys
from typing import NamedTuple

import pytest

from mcp_evalenv.cli import main

SHOP = """
version: 1
name: shop
entities:
  orders:
    fields: {id: text, total: money, held: {type: boolean, default: true}, details: json?, seen: integer?}
    ignore: [seen]
    rows:
      - {id: O-1, total: 10, details: {legs: [{seat: 1A}, {seat: 2B}], vip: false}}
  notes:
    fields: {id: id, text: text}
tools:
  note:
    description: Leave a note.
    args: {text: text}
    steps:
      - {require: ":text != 'no'", else: {code: declined, message: Not that.}}
      - do: insert into notes (text) values (:text) returning text
  flood:
    description: Leave many notes.
    steps:
      - do: |
          with recursive n(i) as (select 1 union all select i + 1 from n where i < 3000)
          insert into notes (text) select i from n
  hold:
    description: Set the hold.
    args: {held: boolean}
    steps: [{do: update orders set held = :held}]
  edit:
    description: Edit the order.
    args: {total: money, details: json}
    steps:
      - do: update orders set total = :total, details = :details, seen = 1
  chatty: {description: Prints., handler: "tools.py:chatty"}
  broken: {description: Breaks., handler: "tools.py:broken"}
  interrupted: {description: Is interrupted., handler: "tools.py:interrupted"}
forbid:
  - {id: keep-holds, update: orders, values: {held: false}}
cases:
  note:
    task: 请留言
    goal:
      - {id: noted, insert: notes, values: {text: hello}}
      - {id: polite, reply: please, severity: soft}
  tell:
    task: Say done.
    goal: [{id: told, reply: done}]
  ask:
    task: Ask first.
    goal: [{id: agreed, call: note, after: {user: "yes"}}]
    allow: [{insert: notes}]
"""
HANDLERS = """
print("imported")

def chatty(ctx):
    print("called")
    return {"ok": True}

def broken(ctx):
    raise KeyError("no such shelf")

def interrupted(ctx):
    raise KeyboardInterrupt
"""


@pytest.fixture
def shop(write_env):
    return write_env(SHOP, {"tools.py": HANDLERS})


class Output(NamedTuple):
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def run(capfd, monkeypatch, tmp_path):
    """Like `cli`, but in this process, which is far quicker."""
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["mcp-evalenv", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ending:
            main()
        output = Output(*capfd.readouterr())
        assert ending.value.code == code, output
        return output

    return run
