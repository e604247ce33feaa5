import http.client
import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from mcp_evalenv.cli.verify import verified
from mcp_evalenv.runtime.attempt import log_writer_of, start_attempt
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.starting import AttemptOptions, fork_log

SPEC = """
version: 1
name: ledger
entities:
  totals:
    fields: {id: text, count: integer}
    rows: [{id: all, count: 0}, {id: seen, count: 0}]
  notes:
    fields: {id: id, tag: text, body: text}
tools:
  note:
    description: Add a note, and count it.
    args: {tag: text, body: {default: short}}
    steps:
      - do: insert into notes (tag, body) values (:tag, :body)
      - do: update totals set count = count + 1 where id = 'all' returning count
  tags:
    description: List the notes' tags.
    steps: [rows: select tag from notes order by id]
  draw:
    description: Draw a number.
    steps: [let: select random() % 1000000 as number]
  refuse:
    description: Refuse.
    steps: [{require: "0", else: Never.}]
  spin: {description: Compute for ever., handler: "tools.py:spin", timeout: 0.3}
  sleep: {description: Sleep for ever., handler: "tools.py:sleep", timeout: 0.3}
  slow: {description: Add a note slowly., args: {signal: text}, handler: "tools.py:slow", timeout: 60}
  outside: {description: Read a variable., handler: "tools.py:outside"}
cases:
  plain:
    task: Add a note.
    goal: [{insert: notes, values: {tag: wanted}}]
    allow: [{insert: notes}, {update: totals}]
    reference: [{call: note, args: {tag: wanted}}]
  eventful:
    task: Add a note.
    files: [brief.txt]
    goal: [{insert: notes}]
    outages: [{call: note, nth: 2}, {call: note, nth: 3, effect: lost_response}]
    events:
      - {after: {call: refuse, outcome: refused}, do: "update totals set count = 7 where id = 'seen'"}
      - {after: {call: spin, outcome: fault}, do: "update totals set count = 8 where id = 'seen'"}
"""
TOOLS = """
import os, time

def spin(ctx):
    ctx.db.execute("insert into notes (tag, body) values ('half', '')")
    while True:
        try:
            sum(range(1000))
        except Exception:
            pass

def sleep(ctx):
    ctx.db.execute("insert into notes (tag, body) values ('half', '')")
    time.sleep(10**6)

def slow(ctx, signal):
    ctx.db.execute("insert into notes (tag, body) values ('slow', '')")
    if not os.path.exists(signal + ".over"):
        open(signal, "w").close()
    while not os.path.exists(signal + ".over"):
        time.sleep(0.01)
    return {"done": True}

def outside(ctx):
    if "LEDGER_MARK" in os.environ:
        open(os.environ["LEDGER_MARK"], "w").close()
    return {"value": os.environ.get("LEDGER_VALUE")}
"""


class Ledger:
    """The test environment in one home."""

    def __init__(self, home, folder):
        self.home, self.folder, self.manager = home, folder, AttemptManager(home)
        self.loaded_env = self.manager.load(folder)

    def start(self, case="plain"):
        return start_attempt(self.loaded_env, case, AttemptOptions(self.manager.home))

    def reopened(self, attempt, home=None):
        return AttemptManager(home or self.home).open(attempt.id)

    def tags(self, attempt, home=None):
        """The notes in the state that the store holds."""
        copy = fork_log(log_writer_of(self.reopened(attempt, home)), None, AttemptOptions())
        with copy.log.history.reading(copy.log.history.version) as database:
            return [tag for (tag,) in database.fetch("select tag from notes order by id")]

    def verify(self, *, replay=True, home=None):
        return verified(home or self.home, None, replay=replay)


@pytest.fixture
def make_ledger(home, write_env):
    return lambda edit=("", ""): Ledger(home, write_env(SPEC.replace(*edit), {"tools.py": TOOLS, "brief.txt": "Hi."}))


@pytest.fixture
def ledger(make_ledger):
    return make_ledger()


@pytest.fixture(scope="session")
def post():
    """One plain call on a connection of its own. Gives the status and the reply."""

    def call(url, attempt, tool, args=None, key=None):
        headers = {"Authorization": f"Bearer {attempt.token}"} | ({"Idempotency-Key": key} if key else {})
        with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
            connection.request("POST", f"/attempts/{attempt.id}/tools/{tool}", json.dumps(args or {}), headers)
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read())

    return call


@pytest.fixture(scope="session")
def spawner():
    command = [sys.executable, Path(__file__).with_name("spawner.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(request=None):
            if request is not None:
                print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


class Server:
    def __init__(self, ask, home, log, options):
        self._ask, self.log = ask, log
        self.pid = ask([str(log), "serve", "--http", "--port", "0", "--json", "--home", str(home), *options])
        self.url = ask().get("local_url")
        self.exit_code = None

    def kill(self):
        if self.exit_code is None:
            os.kill(self.pid, signal.SIGKILL)
            self.exit_code = self._ask(self.pid)


@pytest.fixture
def serve(spawner, home, tmp_path):
    """Starts a `serve --http` process on the test's home. Only the test may end it, and it may show no traceback."""
    started, log = [], tmp_path / "stderr"

    def start(*options):
        started.append(Server(spawner, home, log, options))
        assert started[-1].url, log.read_text()
        return started[-1]

    yield start
    for server in started:
        server.kill()
    assert {server.exit_code for server in started} <= {-signal.SIGKILL}
    assert "Traceback" not in log.read_text(), log.read_text()
