import json
import os
import signal
import subprocess
import sys

import anyio
import httpx2
import pytest
from mcp import Client, StdioServerParameters

from evalenv_audit.evidence_tools.tools import EvidenceTools
from mcp_evalenv.agents.base import Briefing
from mcp_evalenv.agents.worker_package import SHIM, worker_package
from mcp_evalenv.runtime.judge_evidence import judge_evidence_of
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.evidence import serving_evidence
from mcp_evalenv.server.http import serving
from support.servers import bearer, http_client

pytestmark = pytest.mark.anyio

COMMAND = ["-m", "mcp_evalenv", "evidence", "latest"]


async def investigate(client):
    listed = (await client.list_tools()).tools
    assert [tool.name for tool in listed] == ["overview", "read", "jq", "search", "sql"]
    assert all(tool.annotations.read_only_hint for tool in listed)
    answer = await client.call_tool("sql", {"query": "select held from orders where id = 'A-3'", "at": 2})
    assert (answer.is_error, json.loads(answer.content[0].text)["rows"]) == (False, [{"held": False}])
    wrong = await client.call_tool("refund", {"order_id": "A-1", "amount": 1})
    assert (wrong.is_error, json.loads(wrong.content[0].text)["error"]["code"]) == (True, "unknown_tool")
    return json.loads((await client.call_tool("overview")).content[0].text)


async def test_the_command_serves_on_stdio(play, home):
    play(home=home).finish()
    server = StdioServerParameters(command=sys.executable, args=[*COMMAND, "--hide-verdict", "--home", str(home)])
    async with Client(server) as client:
        assert "verdict" not in await investigate(client)


@pytest.mark.parametrize("chosen", ["", "a-token-of-my-own-choosing"])
async def test_the_command_serves_over_http_and_prints_only_a_token_that_it_made(play, home, chosen):
    play(home=home).finish()
    command = [sys.executable, *COMMAND, "--http", "--port", "0", "--json", "--allow-host", "Proxy.example"]
    variables = os.environ | {"EVALENV_EVIDENCE_TOKEN": chosen}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=variables, text=True) as server:
        try:
            address = json.loads(server.stdout.readline())
            assert ("token" in address) != bool(chosen)
            token = chosen or address["token"]
            async with http_client(address["url"], token) as client:
                assert (await investigate(client))["verdict"] == "failed"
            for name, status in [("proxy.example", 200), ("other.example", 421)]:
                reply = httpx2.get(f"{address['url']}/healthz", headers={"Host": name}, trust_env=False)
                assert reply.status_code == status
            server.send_signal(signal.SIGTERM)
            rest = "".join(server.communicate(timeout=30))
        finally:
            server.kill()
    assert (server.returncode, token in rest, "Traceback" in rest) == (0, False, False)


def test_the_command_refuses_a_workers_token(play, home, cli):
    token = play(home=home).token
    refusal = cli("evidence", "latest", "--http", "--port", 0, env={"EVALENV_EVIDENCE_TOKEN": token}, code=2)
    assert "worker's token" in refusal.stderr
    assert token not in refusal.stderr


async def test_neither_token_opens_the_others_server(play, home):
    attempt = play(home=home)
    tools_route = f"/attempts/{attempt.id}/tools"
    with EvidenceTools(judge_evidence_of(attempt)) as tools:
        async with (
            serving(AttemptManager(home)) as worker_url,
            serving_evidence(tools) as (url, token),
            httpx2.AsyncClient(trust_env=False) as http,
        ):

            async def statuses(base, key):
                headers = bearer(key) if key else {}
                posts = ["/mcp", f"/t/{key or 'x'}/mcp", f"{tools_route}/overview"]
                replies = [await http.post(base + route, headers=headers, json={}) for route in posts]
                return {reply.status_code for reply in [*replies, await http.get(base + tools_route, headers=headers)]}

            assert await statuses(url, attempt.token) == await statuses(url, None) == {401}
            assert await statuses(worker_url, token) == {401}
            assert (await http.get(worker_url + tools_route, headers=bearer(attempt.token))).status_code == 200
            assert (await http.get(url + tools_route, headers=bearer(token))).json() == {"tools": tools.definitions}
            assert (await http.get(f"{url}/attempts/other/tools", headers=bearer(token))).status_code == 401
            assert (await http.get(f"{url}/healthz", headers={"Origin": "http://site.example"})).status_code == 403
            assert "/sse" not in (await http.get(f"{url}/sse")).text


@pytest.mark.parametrize(("transport", "mode"), [("http", "legacy"), ("path", "auto")])
async def test_older_and_headerless_clients_get_in(judge, transport, mode):
    async with serving_evidence(judge.tools) as (url, token), http_client(url, token, transport, mode) as client:
        assert (await investigate(client))["harm"]


async def test_the_worker_packages_shim_calls_the_evidence_tools(attempt, judge, tmp_path):
    async with serving_evidence(judge.tools) as (url, token):
        briefing = Briefing(attempt.id, url, token, "", judge.tools.definitions, tmp_path, None, task="Judge.")
        (tmp_path / SHIM).write_bytes(worker_package(briefing)[SHIM].content)

        async def shim(*args):
            command = ["sh", str(tmp_path / SHIM), *args]
            done = await anyio.run_process(command, check=False, env={"PATH": os.environ["PATH"]})
            return done.returncode, json.loads(done.stdout)

        assert await shim("jq", '{"program": ".calls[1].tool"}') == (
            0,
            {"outcome": "ok", "result": {"results": ["set_hold"], "total": 1}},
        )
        for body, code in [('{"kind": "call", "id": 9}', "not_found"), ("{oops", "bad_arguments")]:
            status, reply = await shim("read", body)
            assert (status, reply["outcome"], reply["error"]["code"]) == (2, "invalid", code)
