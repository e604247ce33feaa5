"""An ordinary call skips the SDK's dispatch. Nobody may be able to tell."""

import json
import os
from random import Random

import anyio
import httpx2
import pytest

import mcp_evalenv
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.http import serving
from mcp_evalenv.server.toolbox import AttemptToolbox
from mcp_evalenv.server.transports import stdio
from mcp_evalenv.server.transports.protocol import mcp_server
from mcp_evalenv.server.transports.shortcut import answer_plain_call, plain_call
from support.servers import bearer

META = "io.modelcontextprotocol/"
ABSENT = object()
ODD = [
    ABSENT,
    None,
    True,
    1,
    1.5,
    "",
    "x",
    "2026-07-28",
    "2025-06-18",
    [],
    {},
    {"name": "x"},
    "é\n",
    2**70,
    float("nan"),
]
ODD_HEADERS = [ABSENT, "x", "*/*", "application/json", "2026-07-28", "2025-06-18", "2024-11-05", "tools/list"]


def ordinary(modern):
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    params = {"name": "get_order", "arguments": {"order_id": "TR-2041"}, "_meta": {"callId": "c1"}}
    headers["mcp-protocol-version"] = "2026-07-28" if modern else "2025-11-25"
    if modern:
        headers |= {"mcp-method": "tools/call", "mcp-name": "get_order"}
        envelope = {
            "protocolVersion": "2026-07-28",
            "clientCapabilities": {},
            "clientInfo": {"name": "c", "version": "1"},
        }
        params["_meta"] |= {META + key: value for key, value in envelope.items()}
    return headers, {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}


def requests():
    yield from (ordinary(False), ordinary(True))
    random = Random(7)
    for number in range(300):
        headers, message = ordinary(number % 2)
        params = message["params"]
        part = random.choice([headers, message, params, params["_meta"], params["arguments"]])
        further = ["mcp-session-id", "mcp-name"] if part is headers else ["progressToken", META + "logLevel", "task"]
        key = random.choice([*part, *further])
        part[key] = random.choice(ODD_HEADERS if part is headers else ODD)
        if part[key] is ABSENT:
            del part[key]
        yield headers, message


@pytest.mark.anyio
async def test_the_shortcut_and_the_sdk_give_the_same_answers_and_log_the_same_calls(home, monkeypatch):
    shortcut, taken = answer_plain_call, []

    async def watched(*arguments):
        taken.append(await shortcut(*arguments))
        return taken[-1]

    async def never(*_):
        return None

    async def answers(way):
        monkeypatch.setattr("mcp_evalenv.server.http.answer_plain_call", way)
        attempt = mcp_evalenv.load("refunds").start("damaged-item", home=home)
        async with (
            serving(AttemptManager(home)) as url,
            httpx2.AsyncClient(headers=bearer(attempt.token), trust_env=False) as http,
        ):
            replies = [await http.post(f"{url}/mcp", headers=h, content=json.dumps(body)) for h, body in requests()]
        return [
            (reply.status_code, reply.json() if reply.text[:1] == "{" else reply.text) for reply in replies
        ], attempt.audit().calls

    assert await answers(watched) == await answers(never)
    assert all(taken[:2])
    assert 50 < sum(map(bool, taken)) < 250


@pytest.mark.anyio
@pytest.mark.parametrize("modern", [False, True])
async def test_so_do_they_on_stdio(monkeypatch, modern):
    taken = []

    def watched(*arguments):
        taken.append(plain_call(*arguments))
        return taken[-1]

    def talk(to_server, from_server):
        greeting = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "c", "version": "1"}}
        first = ordinary(modern)[1] | ({} if modern else {"method": "initialize", "params": greeting})
        replies = []
        with os.fdopen(to_server, "w", buffering=1) as sink, os.fdopen(from_server) as source:
            for message in [first, *(body for _, body in requests() if "id" in body and "method" in body)]:
                print(json.dumps(message), file=sink)
                replies.append(json.loads(source.readline()))
        return replies

    async def answers(way):
        monkeypatch.setattr(stdio, "plain_call", way)
        toolbox = AttemptToolbox(mcp_evalenv.load("refunds").start("damaged-item"))
        (server_in, to_server), (from_server, server_out) = os.pipe(), os.pipe()
        with os.fdopen(server_in, "rb") as source, os.fdopen(server_out, "wb") as sink:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(stdio._Wire(source, sink, toolbox).serve, mcp_server(lambda _: toolbox))
                replies = await anyio.to_thread.run_sync(talk, to_server, from_server)
        return replies, toolbox.attempt.audit().calls

    assert await answers(watched) == await answers(lambda *_: None)
    assert sum(map(bool, taken)) > 20
