"""A stand-in for a Blade server, on loopback. Its agent is scripted, and really runs the uploaded call_tool.sh.

    with StandInBlade() as blade:
        blade.play([call("get_order", order_id="A-1"), "Which one?"], [call("refund", order_id="A-1"), "Done."])
        done = blade.cli("run", folder, "--agent", "blade", "--case", "talk", "--home", home, "--json")
        assert blade.sessions[0]["deleted"]

`play` takes one list of steps for each message that a session gets, and every session starts at the top. Text is a
response of the model's. A list that has no `end` or `ask` ends as completed. `cli` runs the real command in the Python
3.12 that has the real SDK. The test is skipped where that Python is absent.

Each of `sessions` has `fields` (of its creation), `skills` (the paths of each), `messages` (each `chat:send`),
`shell` (each command's `code` and `output`), `stops`, `tasks` (the background tasks' statuses), `deleted`,
`workspace_deleted` and `beside` (how many other sessions were open when it began).
"""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from support.paths import TOOLS, skip_for_want_of

TOKEN = "sk-blade-v3-dummy-of-the-stand-in"


def call(tool, /, **args):
    return {"step": "call", "tool": tool, "args": args}


def shell(command):
    """It runs in the session's workspace."""
    return {"step": "shell", "command": command}


def think(text):
    return {"step": "think", "text": text}


def event(kind, /, **payload):
    return {"step": "event", "kind": kind, "payload": payload}


def ask(question, *options):
    return {"step": "ask", "question": question, "options": options}


def end(status, finish_reason=None, **more):
    return {"step": "end", "fields": {"status": status, "finish_reason": finish_reason, **more}}


def system_error(message):
    return {"step": "error", "message": message}


def background_task():
    return {"step": "background"}


def hang(*, thinking=False):
    """Until `chat:stop`, in silence or with a thought ten times a second."""
    return {"step": "hang", "thinking": thinking}


def drop(*, for_good=False):
    """Cuts the socket. The agent works on, and a client that subscribes again gets what it missed."""
    return {"step": "drop", "for_good": for_good}


def blade_python():
    python = TOOLS / "python312/bin/python"
    return python if python.exists() else skip_for_want_of("Python 3.12 with Blade's SDK: run `make tools`")


class StandInBlade:
    def __enter__(self):
        with ExitStack() as stack:
            self.sandbox = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="blade-sandbox-")))
            command = [blade_python(), "-I", Path(__file__).with_name("blade_server.py"), self.sandbox, TOKEN]
            # It ends when its stdin is closed.
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(process.stdin.close)
            self.url = f"http://127.0.0.1:{int(process.stdout.readline())}"
            self._stack = stack.pop_all()
        self.environment = {"BLADE_API_URL": self.url, "BLADE_AGENT_TOKEN": TOKEN}
        return self

    def __exit__(self, *_):
        self._stack.close()

    def play(self, *turns, faults=None, by_model=None):
        """Sets a new script, and forgets the sessions.

        `faults` maps a route's name in blade_server.py to a status, to `{"wait": seconds}` before its reply, or for
        `upload` to "failed"; `also_listed` adds entries to every listing. `by_model` maps a model to the
        `{turns, faults}` of its sessions, so that one run with several agents can try several things.
        """
        self._control({"": {"turns": turns, "faults": faults or {}}, **(by_model or {})})
        return self

    @property
    def sessions(self):
        return self._control()

    def command(self, *args):
        return [str(blade_python()), "-m", "mcp_evalenv", *map(str, args)]

    def cli(self, *args, env=None):
        variables = os.environ | self.environment | (env or {})
        done = subprocess.run(self.command(*args), capture_output=True, encoding="utf-8", env=variables, timeout=120)
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        return done

    def _control(self, scripts=None):
        request = Request(f"{self.url}/stand-in", scripts and json.dumps(scripts).encode())
        with build_opener(ProxyHandler({})).open(request, timeout=30) as reply:
            return json.load(reply)
