from textwrap import dedent

import pytest

from mcp_evalenv import SpecError
from mcp_evalenv.compiler.cache import CompileCache

SPEC = """\
version: 1
name: shop
policy: Be kind.
entities:
  orders:
    fields:
      id: text
      total: money
      status: {enum: [open, paid], default: open}
    rows:
      - {id: O-1, total: 5}
      - {id: O-2, total: 7.25}
  notes:
    fields:
      id: id
      order_id: {references: orders}
      body: text?
tools:
  pay:
    description: Pay an order.
    args:
      order_id: text
    steps:
      - let: |
          select total
          from orders
          where id = :order_id
        else: {code: missing, message: "No order {order_id}."}
      - do: update orders set status = 'paid' where id = :order_id
    returns: "{total}"
  list_orders:
    description: List the orders.
    steps:
      - rows: select * from orders
forbid:
  - {id: keep, delete: orders}
cases:
  one:
    task: Pay O-1.
    rows:
      orders:
        - {id: O-2, status: paid}
    goal:
      - {update: orders, where: {id: O-1}, values: {status: paid}}
    reference:
      - {call: pay, args: {order_id: O-1}}
"""


@pytest.fixture
def edited():
    """A small right spec, with each `old` replaced by its `new`."""

    def edit(*pairs):
        text = SPEC
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert old in text, old
            text = text.replace(old, new, 1)
        return text

    return edit


@pytest.fixture
def compiled(write_env, tmp_path):
    return lambda spec, files=None: CompileCache(tmp_path / "shelf").compile(write_env(spec, files) / "env_spec.yaml")


@pytest.fixture
def problems(compiled):
    """The problems of a spec. They must stand on exactly the lines that are marked with §, in any of its files."""

    def find(spec, files=None):
        texts = {"env_spec.yaml": spec, **(files or {})}
        marked = [
            (name.rpartition("/")[2], number)
            for name, text in texts.items()
            for number, line in enumerate(dedent(text).split("\n"), 1)
            if "§" in line
        ]
        with pytest.raises(SpecError) as raised:
            compiled(spec.replace("§", ""), {name: text.replace("§", "") for name, text in texts.items()})
        found = raised.value.problems
        assert sorted((p.file.rpartition("/")[2], p.line) for p in found) == sorted(marked), str(raised.value)
        return found

    return find
