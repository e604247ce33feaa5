import json

import pytest

from support.servers import Relay, stdio_client

PAY = {"id": "A", "amount": 30}


@pytest.mark.anyio
async def test_the_proxy_makes_each_call_once_and_explains_what_it_cannot_do(server, admin, make, tmp_path):
    made = make()
    env = {"EVALENV_TOKEN": made["token"], "MCP_EVALENV_HOME": str(tmp_path / "home")}
    env["EVALENV_REPORT_FILE"] = str(report := tmp_path / "report.jsonl")
    async with Relay(server.url) as relay, stdio_client("--url", f"{relay.url}/mcp", env=env) as client:

        async def pay():
            return json.loads((await client.call_tool("pay", PAY)).content[0].text)

        assert client.instructions == made["policy"]
        tools = (await client.list_tools()).tools
        assert [(tool.name, tool.annotations.read_only_hint) for tool in tools] == [("pay", False), ("look", True)]
        lost = iter([True, True])
        relay.loses = lambda data: b"tools/call" in data and next(lost, False)
        assert (await pay(), list(lost)) == ({"balance": 70}, [])
        relay.loses = lambda _: True
        error = (await pay())["error"]
        assert (error["code"], "may or may not" in error["message"]) == ("server_unreachable", True)
        relay.loses = lambda _: False
        admin.post(f"/attempts/{made['id']}/finish")
        error = (await pay())["error"]
        assert (error["code"], "was not made" in error["message"]) == ("unauthorized", True)
    assert admin.get(f"/attempts/{made['id']}").json()["calls"] == 2
    assert list(tmp_path.iterdir()) == [report]
    assert json.loads(report.read_text()) == {"lost_call": True}


def test_a_missing_or_refused_token_is_bad_input(cli, server, tmp_path):
    assert "EVALENV_TOKEN is not set" in cli("serve", "--url", server.url, code=2, env={"EVALENV_TOKEN": ""}).stderr
    params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    greeting = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params})
    ran = cli("serve", "--url", server.url, code=2, env={"EVALENV_TOKEN": "evt_wrong"}, stdin=f"{greeting}\n")
    assert "refused EVALENV_TOKEN" in ran.json["error"]["message"]
    assert "evt_wrong" not in ran.stdout + ran.stderr
    assert not list(tmp_path.iterdir())
