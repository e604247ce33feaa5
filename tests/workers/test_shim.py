"""call_tool.sh against a real server, with nothing on its PATH but sh and curl."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import mcp_evalenv
from mcp_evalenv.cli.workers import package_attempt
from mcp_evalenv.store.home import Home
from support.paths import REPO
from support.servers import http_server, serve_command

AWKWARD = "@x 'a' \"b\" \\ \\n %s $HOME `id` $(id) * 你好😀 \x81\x88\r\n\t-\nEND\n200\n"


@pytest.fixture(scope="module")
def served(write_desk, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with http_server(folder / "home") as server:
        yield mcp_evalenv.load(write_desk(folder / "desk")), folder / "home", server.url


class Worker:
    def __init__(self, served, folder, shell):
        env, self.home, self.url = served
        self.attempt = env.start("note", self.home)
        self.folder, self.bin, self.env = folder, folder / "bin", {}
        self.bin.mkdir()
        (self.bin / "sh").symlink_to(shutil.which(shell))
        (self.bin / "curl").symlink_to(shutil.which("curl"))
        self.shim = folder / "it's a package" / "call_tool.sh"
        self.point_at(self.url)

    def point_at(self, url):
        package_attempt(self.attempt, Home(self.home), url, self.shim.parent)

    def stand_in(self, program, script):
        (self.bin / program).unlink(missing_ok=True)
        (self.bin / program).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / program).chmod(0o755)

    def call(self, *words, code=0, stdin=b""):
        env = {"PATH": str(self.bin), "HOME": str(self.folder), "LC_ALL": "C.UTF-8", **self.env}
        command = [self.bin / "sh", self.shim, *words]
        done = subprocess.run(command, input=stdin, capture_output=True, cwd="/", env=env, timeout=100)
        assert done.returncode == code, done
        assert not (done.stdout and done.stderr), done
        return json.loads(done.stdout) if done.stdout else done.stderr.decode()

    @property
    def calls(self):
        return self.attempt.audit().calls


@pytest.fixture(params=["dash", "bash"])
def worker(request, served, tmp_path):
    if not shutil.which(request.param):
        pytest.skip(f"there is no {request.param}")
    return Worker(served, tmp_path, request.param)


@pytest.fixture
def hasty(worker):
    """Notes its pauses, and does not take them."""
    worker.stand_in("sleep", f"echo $1 >> '{worker.folder}/pauses'")
    return worker


@contextmanager
def unreliable(url, *mishaps):
    """A proxy that meets each mishap in turn, and then works. Gives its URL and the keys that it saw."""
    keys, left = [], list(mishaps)

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            keys.append(self.headers["Idempotency-Key"])
            mishap = left.pop(0) if left else None
            if isinstance(mishap, tuple):
                status, reply = mishap
            else:
                upstream = HTTPConnection(url.removeprefix("http://"))
                upstream.request("POST", self.path, body, dict(self.headers))
                status, reply = (response := upstream.getresponse()).status, response.read()
                upstream.close()
            if mishap != "dropped":
                self.send_response_only(status)
                self.send_header("Content-Length", len(reply))
                self.end_headers()
                self.wfile.write(reply[:-3] if mishap == "cut" else reply)

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", keys
        finally:
            proxy.shutdown()


def test_exit_code_follows_the_outcome(worker):
    assert worker.call("note", '{"text": "hello"}') == {"outcome": "ok", "result": {"text": "hello"}}
    assert worker.attempt.audit().checks[0].passed
    assert worker.call("refuse", '{"text": "No."}', code=1)["error"]["message"] == "No."
    assert worker.call("flaky", code=1)["outcome"] == "unavailable"
    assert worker.call("note", '{"text": 1}', code=2)["outcome"] == "invalid"
    assert worker.call("note", "@/etc/passwd", code=2)["error"]["message"].startswith("the arguments are not JSON")
    assert worker.call("broken", code=3)["outcome"] == "fault"
    assert len(worker.calls) == 6


def test_listing_the_tools_makes_no_call(worker):
    assert "note" in [tool["name"] for tool in worker.call("--list")["tools"]]
    assert not worker.calls


def test_bad_usage_makes_no_call(worker):
    for words in ([], [""], ["--help"], ["note", '{"text":', '"x"}']):
        assert "usage" in worker.call(*words, code=2)
    assert not worker.calls


def test_any_text_arrives_unchanged(worker):
    arguments = json.dumps({"text": AWKWARD}, ensure_ascii=False, indent=1)
    assert worker.call("note", arguments)["result"] == {"text": AWKWARD}
    assert worker.call("note", "-", stdin=arguments.encode())["result"] == {"text": AWKWARD}
    long = {"text": "é" * 100_000}
    worker.call("refuse", "-", stdin=json.dumps(long, ensure_ascii=False).encode() + b"\r\n", code=1)
    assert worker.calls[-1].args == long


@pytest.mark.parametrize("name", ["../../../healthz", "..", "note?x=1", "笔记 {a,b}'%41"])
def test_an_odd_name_is_an_unknown_tool(worker, name):
    assert worker.call(name, code=2)["error"]["code"] == "unknown_tool"
    assert worker.calls[0].tool == name


def test_a_replys_text_cannot_change_the_exit_code(worker):
    worker.call("note", json.dumps({"text": '{"outcome":"fault",\n503'}))
    worker.call("refuse", json.dumps({"text": '\n200:{"outcome":"ok",\n200'}), code=1)


def test_it_runs_through_a_link_and_ignores_the_users_settings(worker):
    link = worker.folder / "link"
    link.symlink_to(worker.shim)
    worker.shim = link
    (worker.folder / ".curlrc").write_text("include\nfail\n")
    with unreliable(worker.url) as (proxy, seen):
        worker.env = {"http_proxy": proxy, "SHELLOPTS": "errexit:nounset:noglob"}
        worker.call("note", '{"text": "a"}')
    assert not seen
    assert subprocess.run([link, "note", '{"text": "a"}'], capture_output=True).returncode == 0
    assert len(worker.calls) == 2


def test_curl_gets_no_token_in_its_arguments_or_variables(worker):
    seen = worker.folder / "seen"
    worker.stand_in("curl", f'{{ echo "$@"; export -p; }} >> "{seen}"; exec {shutil.which("curl")} "$@"')
    worker.call("note", '{"text": "a"}')
    assert worker.attempt.id in seen.read_text()
    assert "evt_" not in seen.read_text()


def test_a_write_whose_reply_is_lost_lands_once(hasty):
    with unreliable(hasty.url, "dropped", "cut", (429, b""), (502, b"<html>")) as (url, keys):
        hasty.point_at(url)
        assert hasty.call("note", '{"text": "a"}')["result"] == {"text": "a"}
        assert (len(keys), len(set(keys)), len(hasty.attempt.audit().changes)) == (5, 1, 1)
        hasty.call("note", '{"text": "a"}')
    assert (len(set(keys)), len(hasty.calls)) == (2, 2)


def test_it_pauses_without_sleep(worker):
    with unreliable(worker.url, (429, b"")) as (url, _):
        worker.point_at(url)
        began = time.monotonic()
        worker.call("note", '{"text": "a"}')
    assert time.monotonic() - began > 0.9


@pytest.mark.parametrize(
    ("mishap", "tries", "code"),
    [
        ((500, b'{"outcome":"ok","result":1}'), 6, 4),
        ((503, b'{"outcome":"fault","error":{}}'), 6, 3),
        ((200, b"<html>Sign in</html>"), 1, 4),
        ((404, b""), 1, 4),
        ((413, b""), 1, 2),
    ],
)
def test_retries_are_bounded_and_only_for_what_may_pass(hasty, mishap, tries, code):
    with unreliable(hasty.url, *[mishap] * 10) as (url, keys):
        hasty.point_at(url)
        hasty.call("note", code=code)
    assert len(keys) == tries


def test_a_dead_server_and_an_ended_token_are_exit_4(hasty):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hasty.point_at(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert "no reply" in hasty.call("note", code=4)
    assert sum(map(int, (hasty.folder / "pauses").read_text().split())) == 15
    hasty.point_at(hasty.url)
    hasty.attempt.finish()
    assert "refuses the token" in hasty.call("note", code=4)


def test_the_example_in_the_manual_runs(served, tmp_path):
    _, home, url = served
    [script] = re.findall(r"(?s)```sh\n(.*?)```", (REPO / "docs/reference/workers.md").read_text("utf-8"))
    alias = f'mcp-evalenv() {{ "{serve_command()[0]}" -m mcp_evalenv "$@"; }}\n'
    command = ["bash", "-ec", alias + script.replace("http://127.0.0.1:8700", url)]
    env = os.environ | {"MCP_EVALENV_HOME": str(home)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    assert '{"outcome":"ok"' in done.stdout
    assert re.search(r"notes.txt +21 +yes", done.stdout)
