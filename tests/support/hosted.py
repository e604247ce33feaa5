"""A stand-in on loopback for the wire protocols of E2B and Vercel Sandbox, as their SDKs speak them.

Each of its machines is a set of namespaces with an empty root folder, in which commands really run.
"""

import base64
import codecs
import email
import json
import os
import select
import struct
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from support.paths import TOOLS, skip_for_want_of

KEY = "e2b_" + "0" * 40
BWRAP = TOOLS / "bubblewrap/bin/bwrap"
SYSTEM = "--unshare-pid --as-pid-1 --proc /proc --dev /dev --perms 1777 --dir /tmp"
MISSING = "no-such-image"


class StandInMachine:
    def __init__(self, lease, request):
        self.ends, self.request = time.monotonic() + lease, request
        shown = [word for name in ("/usr", "/bin", "/lib", "/lib64") for word in ("--ro-bind-try", name, name)]
        command = [BWRAP, *SYSTEM.split(), *shown, "sh", "-c", "echo; cat; true"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"PATH": "/bin"})
        assert self._holder.stdout.readline() == b"\n"
        pid = self._holder.pid
        self._first = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        # A sandbox ends every process that it sees, so it must not see this machine's.
        assert Path(f"/proc/{self._first}/ns/pid").readlink() != Path("/proc/self/ns/pid").readlink()

    @property
    def is_running(self):
        return self._holder.poll() is None

    def end(self):
        self._holder.stdin.close()
        self._holder.wait()
        self._holder.stdout.close()

    def _inside(self, command, as_root=False):
        assert self.is_running
        user = [] if as_root else ["--setuid", "4321", "--setgid", "4321"]
        return ["nsenter", "--target", str(self._first), "--mount", "--pid", *user, *command]

    def call(self, *command, content=b""):
        return subprocess.run(self._inside(command), input=content, capture_output=True, check=True).stdout

    def events(self, command, as_root):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(self._inside(command, as_root), env={"PATH": os.defpath}, **pipes) as process:
            streams = {process.stdout: "stdout", process.stderr: "stderr"}
            while streams:
                for stream in select.select(list(streams), [], [])[0]:
                    if chunk := os.read(stream.fileno(), 1 << 16):
                        yield streams[stream], chunk
                    else:
                        del streams[stream]
        yield "exit", process.returncode


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        url, self.machines = urlsplit(self.path), self.server.machines
        self.query, self.body, words = dict(parse_qsl(url.query)), self.read_body(), url.path.split("/")[1:]
        with suppress(ConnectionError):
            (self.vercel if words[0] == "vercel" else self.e2b)(self.command, *words[1:])

    do_GET = do_POST = do_DELETE = serve

    def read_body(self):
        if not self.headers["Transfer-Encoding"]:
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self, content, status=200, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def create(self, lease, request):
        self.machines[name := uuid.uuid4().hex] = StandInMachine(lease, request)
        return name

    def e2b(self, *route):
        machine = self.machines.get(self.headers["E2b-Sandbox-Id"])
        if not (self.headers["X-Access-Token"] == "envd" if machine else self.headers["X-API-Key"] == KEY):
            return self.reply({"code": 401, "message": "Invalid API key"}, 401)
        if machine and not machine.is_running:
            return self.reply({"code": 502, "message": "The sandbox was not found"}, 502)
        match route:
            case "POST", "v2", "sandboxes":
                if (asked := json.loads(self.body))["templateID"] == MISSING:
                    return self.reply({"code": 404, "message": f"template '{MISSING}' not found"}, 404)
                made = {"sandboxID": self.create(asked["timeout"], asked), "clientID": "c", "envdVersion": "0.6.4"}
                self.reply(made | {"templateID": asked["templateID"], "envdAccessToken": "envd"}, 201)
            case "POST", "sandboxes", name, "timeout":
                self.machines[name].ends = time.monotonic() + json.loads(self.body)["timeout"]
                self.reply(b"", 204)
            case "DELETE", "sandboxes", name:
                self.machines[name].end()
                self.reply(b"", 204)
            case "GET", "files":
                self.reply(machine.call("cat", self.query["path"]), kind="application/octet-stream")
            case "POST", "files":
                form = email.message_from_bytes(
                    f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + self.body
                )
                machine.call("tee", self.query["path"], content=form.get_payload(0).get_payload(decode=True))
                self.reply([{"name": "file", "type": "file", "path": self.query["path"]}])
            case "POST", "process.Process", "Start":
                self.e2b_process(machine, json.loads(self.body[5:])["process"])
        return None

    def e2b_process(self, machine, process):
        def send(message, flags=0):
            self.wfile.write(struct.pack(">BI", flags, len(data := json.dumps(message).encode())) + data)

        self.reply(b"", kind="application/connect+json")
        send({"event": {"start": {"pid": 1}}})
        as_root = self.headers["Authorization"] == f"Basic {base64.b64encode(b'root:').decode()}"
        for kind, value in machine.events([process["cmd"], *process["args"]], as_root):
            if kind == "exit":
                send({"event": {"end": {"exitCode": value, "exited": True}}})
            else:
                send({"event": {"data": {kind: base64.b64encode(value).decode()}}})
        send({}, flags=2)

    def vercel(self, *route):
        def state(name):
            status = "running" if self.machines[name].is_running else "stopped"
            session = {"id": name, "status": status, "cwd": "/tmp"}
            return {"sandbox": {"name": name, "currentSessionId": name, "status": status}, "session": session}

        if (self.headers["Authorization"], self.query["teamId"]) != (f"Bearer {KEY}", "team"):
            return self.reply({"error": {"code": "forbidden", "message": "Invalid API key"}}, 403)
        match route:
            case "POST", "v3", "sandboxes":
                if (asked := json.loads(self.body)).get("image") == MISSING:
                    return self.reply({"error": {"code": "not_found", "message": f"{MISSING} not found"}}, 404)
                self.reply(state(self.create(asked["timeout"] / 1000, asked)))
            case ("DELETE", "v2", "sandboxes", name) | ("POST", "v2", "sandboxes", "sessions", name, "stop"):
                self.machines[name].end()
                self.reply(state(name))
            case _, "v2", "sandboxes", "sessions", name, *_ if not self.machines[name].is_running:
                self.reply({"error": {"code": "gone", "message": "The sandbox has ended"}}, 410)
            case "POST", "v2", "sandboxes", "sessions", name, "extend-timeout":
                self.machines[name].ends += json.loads(self.body)["duration"] / 1000
                self.reply(state(name))
            case "POST", "v2", "sandboxes", "sessions", name, "fs", "write":
                self.machines[name].call("tar", "-xzC", self.headers["x-cwd"], content=self.body)
                self.reply({})
            case "POST", "v2", "sandboxes", "sessions", name, "fs", "read":
                content = self.machines[name].call("cat", json.loads(self.body)["path"])
                self.reply(content, kind="application/octet-stream")
            case "POST", "v2", "sandboxes", "sessions", name, "cmd":
                self.vercel_process(name, json.loads(self.body))
        return None

    def vercel_process(self, name, asked):
        command = {"id": "c", "name": asked["command"], "args": asked["args"], "cwd": "/", "sessionId": name}
        command["startedAt"] = 0
        decoders = {kind: codecs.getincrementaldecoder("utf-8")("replace") for kind in ("stdout", "stderr")}
        self.reply(json.dumps({"command": command}).encode() + b"\n", kind="application/x-ndjson")
        for kind, value in self.machines[name].events([asked["command"], *asked["args"]], asked.get("sudo")):
            if kind == "exit":
                record = {"command": command | {"exitCode": value}}
            else:
                record = {"stream": kind, "data": decoders[kind].decode(value)}
            self.wfile.write(json.dumps(record).encode() + b"\n")


class StandIn(ThreadingHTTPServer):
    def service_actions(self):
        for machine in list(self.machines.values()):
            if machine.ends < time.monotonic():
                machine.end()


@contextmanager
def hosted_stand_in(name, monkeypatch):
    """The `sandbox` setting that leads to it, and its machines."""
    if os.getuid():
        pytest.skip("the stand-in needs root, to have a second user")
    if not BWRAP.exists():
        skip_for_want_of("bubblewrap: run `make tools`")
    with StandIn(("127.0.0.1", 0), Handler) as server:
        server.machines, url = {}, f"http://127.0.0.1:{server.server_port}"
        for variable in list(os.environ):
            if variable.startswith(("E2B_", "VERCEL_")) or variable.upper().endswith("_PROXY"):
                monkeypatch.delenv(variable)
        env = {"E2B_API_KEY": KEY, "E2B_API_URL": f"{url}/e2b", "E2B_SANDBOX_URL": f"{url}/e2b"}
        env |= {"E2B_HTTP_VERSION": "1.1", "E2B_DOMAIN": "localhost", "VERCEL_TELEMETRY_DISABLED": "1"}
        env |= {"VERCEL_TOKEN": KEY, "VERCEL_TEAM_ID": "team", "VERCEL_PROJECT_ID": "project"}
        for variable, value in env.items():
            monkeypatch.setenv(variable, value)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield (
                {"use": name, "lease": 10, **({"api_url": f"{url}/vercel"} if name == "vercel" else {})},
                server.machines,
            )
        finally:
            server.shutdown()
            for machine in server.machines.values():
                machine.end()
