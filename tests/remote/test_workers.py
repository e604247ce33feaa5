"""`serve --http --workers N`."""

import asyncio
import os
import signal
import ssl
import subprocess
import sys
import time

import httpx2
import pytest
from mcp import Client
from mcp.client.sse import sse_client

from support.paths import REPO
from support.servers import ADMIN_ENV, ADMIN_TOKEN, bearer, http_client, http_server

WHO = """
version: 1
name: who
entities: {hits: {fields: {id: id}}}
tools: {hit: {description: Count., handler: "who.py:hit"}}
cases: {it: {task: Hit., goal: [{insert: hits}]}}
"""
HANDLER = """
import os
def hit(ctx):
    # A handler runs in a child process of the worker.
    return {"pid": os.getppid(), **ctx.db.execute("insert into hits default values returning id")[0]}
"""
BACKENDS = {
    "python": "backend: {python: 'desk.py:Desk'}",
    "mcp": f"database: seed.sql\nbackend: {{command: [{sys.executable}, server.py, '{{database_path}}']}}",
}
# No second process could reach its state by running the calls again.
DESK_WITH_RANDOM_IDS = """
import uuid
class Desk:
    def __init__(self, case): self.notes = [{"id": "first", "body": ""}]
    def add(self, body: str): self.notes.append({"id": uuid.uuid4().hex, "body": body})
    def tools(self): return [self.add]
    def state(self): return {"notes": self.notes}
"""


@pytest.fixture
def start(load_env, home):
    environment = load_env(WHO, {"who.py": HANDLER})
    return lambda: environment.start("it", home=home)


def hit(url, attempt):
    """On a connection of its own, so that any worker may get it."""
    return httpx2.post(
        f"{url}/attempts/{attempt.id}/tools/hit", headers=bearer(attempt.token), trust_env=False, verify=False
    )


def workers_of(server):
    listed = subprocess.run(["pgrep", "-P", str(server.process.pid)], capture_output=True, text=True)
    return set(map(int, listed.stdout.split()))


def wait_until(holds):
    give_up = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < give_up
        time.sleep(0.05)


@pytest.mark.anyio
async def test_workers_share_attempts_sessions_and_a_port_and_are_replaced(start, home, cli, desk):
    def make(key):
        headers, body = bearer(ADMIN_TOKEN) | {"Idempotency-Key": key}, {"environment": "desk", "case": "pay"}
        url = f"{server.url}/admin/attempts"
        return httpx2.post(url, json=body, headers=headers, trust_env=False, verify=False).json()

    async def over_sse(attempt):
        async with http_client(server.url, attempt.token, "sse") as client:
            for _ in range(3):
                assert not (await client.call_tool("hit", {})).is_error

    with http_server(home, "--workers", 3, "--admin", desk, env=ADMIN_ENV) as server:
        shared = start()
        results = [hit(server.url, shared).json()["result"] for _ in range(40)]
        assert [result["id"] for result in results] == list(range(1, 41))
        assert {result["pid"] for result in results} == workers_of(server)

        # A stream and its posts are separate connections, so nearly all of these cross between workers.
        attempts = [start() for _ in range(10)]
        await asyncio.gather(*map(over_sse, attempts))
        assert [len(attempt.audit().calls) for attempt in attempts] == [3] * 10

        made = [make("one key") for _ in range(12)]
        assert made == [made[0]] * 12
        assert (made[0]["url"], make("another")["instance"]) == (server.url, made[0]["instance"])

        assert (
            "in use" in cli("serve", "--http", "--workers", 2, "--port", server.url.rpartition(":")[2], code=2).stderr
        )
        os.kill(victim := results[0]["pid"], signal.SIGKILL)
        wait_until(lambda: len(workers_of(server) - {victim}) == 3)
        assert [hit(server.url, shared).json()["result"]["id"] for _ in range(10)] == list(range(41, 51))
        # So a run learns that its agents may have lost calls.
        (instance,) = {make(f"key {n}")["instance"] for n in range(6)}
        assert instance != made[0]["instance"]
    assert server.process.returncode == 0


@pytest.mark.anyio
async def test_under_tls_a_token_has_one_rate_and_no_worker_outlives_the_server(start, home, certificate):
    def trusting(headers=None, timeout=None, auth=None):
        trust = ssl.create_default_context(cafile=certificate[0])
        return httpx2.AsyncClient(headers=headers, timeout=timeout, verify=trust, trust_env=False)

    tls = ["--tls-cert", certificate[0], "--tls-key", certificate[1]]
    with http_server(home, "--workers", 2, "--rate-limit", 0.001, *tls) as server:
        limited = start()
        assert [hit(server.url, limited).status_code for _ in range(16)] == [200] * 10 + [429] * 6
        for _ in range(6):
            stream = sse_client(f"{server.url}/sse", headers=bearer(start().token), httpx_client_factory=trusting)
            async with Client(stream) as client:
                assert not (await client.call_tool("hit", {})).is_error

        assert len(workers_of(server)) == 2
        server.process.kill()

        def is_down():
            try:
                return not httpx2.get(f"{server.url}/healthz", verify=False, trust_env=False, timeout=1)
            except httpx2.TransportError as error:
                return isinstance(error, httpx2.ConnectError)

        wait_until(is_down)


@pytest.mark.anyio
@pytest.mark.parametrize("backend", BACKENDS)
async def test_any_worker_takes_the_calls_of_an_attempt_on_an_outside_backend(write_env, home, backend):
    case = "{task: Go., goal: [{insert: notes, values: {body: last}}], allow: [{insert: notes}]}"
    files = {
        "desk.py": DESK_WITH_RANDOM_IDS,
        "server.py": (REPO / "tests/backends/desk_server.py").read_text(),
        "seed.sql": "create table notes (id integer primary key, body text);",
    }
    folder = write_env(f"version: 1\nname: desk\n{BACKENDS[backend]}\ncases: {{add: {case}}}", files)

    async def ask(path, body=None, token=ADMIN_TOKEN):
        return await http.request("GET" if body is None else "POST", path, json=body, headers=bearer(token))

    with http_server(home, "--workers", 3, "--admin", folder, env=ADMIN_ENV) as server:
        # Each request has a connection of its own, so that any worker may get it.
        limits = httpx2.Limits(max_keepalive_connections=0)
        async with httpx2.AsyncClient(base_url=server.url, limits=limits, timeout=60, trust_env=False) as http:
            made = (await ask("/admin/attempts", {"environment": "desk", "case": "add"})).json()
            token, own = made["token"], f"/admin/attempts/{made['id']}"
            for transport in ("http", "sse", "path") * 4:
                async with http_client(server.url, token, transport) as client:
                    assert not (await client.call_tool("add", {"body": transport})).is_error
            for body in ("plain", "plain", "plain", "last"):
                assert (await ask(f"{made['tools_url']}/add", {"body": body}, token)).json()["outcome"] == "ok"
            for worker in range(3):
                assert (await ask(f"/messages?session_id=0&worker={worker}", {}, token)).status_code in (401, 404)
            assert (await ask(f"{own}/finish", {"reply": "Done."})).is_success
            report = (await ask(f"{own}/audit")).json()
    assert (report["verdict"], [call["outcome"] for call in report["calls"]]) == ("passed", ["ok"] * 16)
