import re

import pytest

import mcp_evalenv
from support.paths import REPO

DESK = """
version: 1
name: desk
policy: Be careful.
entities:
  orders:
    fields: {id: text, status: {default: open}}
    rows: [{id: A}, {id: B}]
tools:
  close:
    description: Close an order.
    args: {id: text}
    steps: [do: "update orders set status = 'closed' where id = :id"]
  crash: {description: Break., handler: "tools.py:crash"}
cases:
  close: &close
    task: Close A.
    goal:
      - {id: secret-goal, update: orders, where: {id: A}, values: {status: closed}}
      - {id: told, reply: closed}
  talk: {<<: *close, user: {script: [A., Thanks.]}}
  brief: {<<: *close, user: {script: [A., Thanks.]}, limits: {turns: 2, calls: 2}}
  hurried: {<<: *close, limits: {seconds: 0.01}}
  persona: {<<: *close, user: {persona: Curt.}}
"""


@pytest.fixture(scope="session")
def desk_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    (folder / "env_spec.yaml").write_text(DESK)
    (folder / "tools.py").write_text("def crash(ctx):\n    raise KeyError('secret-cause')\n")
    return folder


@pytest.fixture(scope="session")
def desk(desk_folder):
    return mcp_evalenv.load(desk_folder)


@pytest.fixture(scope="session")
def documented():
    """The one example in docs/reference/training.md that has this text."""
    examples = re.findall(r"(?s)```\w+\n(.*?)```", (REPO / "docs/reference/training.md").read_text("utf-8"))

    def find(text):
        (example,) = [example for example in examples if text in example]
        return example

    return find
