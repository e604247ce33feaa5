import json
import os
import signal

import anyio
import pytest
from mcp import MCPError

from support.servers import http_client, stdio_client

pytestmark = pytest.mark.anyio
REVISIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}


async def call(client, tool, **args):
    reply = await client.call_tool(tool, args)
    (block,) = reply.content
    data = json.loads(block.text)
    assert reply.structured_content is None
    assert reply.is_error == (isinstance(data, dict) and "error" in data)
    return data


@pytest.mark.parametrize("mode", REVISIONS)
async def test_one_attempt_is_carried_across_all_transports(bank, server, attempt, mode):
    async with (
        stdio_client("--attempt", attempt.id, "--home", bank.home, mode=mode) as stdio,
        http_client(server.url, attempt.token, "sse", mode) as sse,
        http_client(server.url, attempt.token, "http", mode) as http,
        http_client(server.url, attempt.token, "path", mode) as path,
    ):
        for client, balance in zip([stdio, sse, http, path, stdio], [94, 88, 82, 76, 70], strict=True):
            assert client.protocol_version == REVISIONS[mode]
            assert client.instructions == "Pay only what is asked. Never overdraw an account."
            assert client.server_capabilities.resources is None
            assert await call(client, "pay", id="A", amount=6) == {"balance": balance}
            assert await call(client, "statement") == {"lines": "é" * 100_000}
    attempt.finish("Paid.")
    report = attempt.audit()
    assert (report.verdict, len(report.calls)) == ("passed", 10)


@pytest.mark.parametrize("mode", REVISIONS)
async def test_tools_say_if_they_only_read_and_if_their_results_are_long(server, attempt, mode):
    async with http_client(server.url, attempt.token, mode=mode) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert [name for name, tool in tools.items() if tool.annotations.read_only_hint] == ["get_account", "statement"]
    assert {name: tool.meta for name, tool in tools.items() if tool.meta} == {
        "statement": {"anthropic/maxResultSizeChars": 200_000}
    }
    assert tools["pay"].input_schema["required"] == ["id", "amount"]
    assert tools["pay"].output_schema is None


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_every_outcome_but_ok_is_an_error_that_changes_nothing(server, attempt, transport):
    deep = json.loads("[" * 60 + "]" * 60)
    failures = [
        ("pay", {"id": "A", "amount": 101}, "refused", "overdrawn"),
        ("pay", {"id": "A", "amount": "plenty"}, "invalid", "invalid_arguments"),
        ("pay", {"id": "A", "amount": 1, "extra": 1}, "invalid", "invalid_arguments"),
        ("pay", {"id": "A", "amount": 1, "note": deep}, "invalid", "invalid_arguments"),
        ("pay", {"id": "A", "amount": 1, "note": "x" * 2**21}, "invalid", "invalid_arguments"),
        ("../pay", {}, "invalid", "unknown_tool"),
        ("broken", {}, "fault", "internal_error"),
        ("stuck", {}, "fault", "internal_error"),
    ]
    async with http_client(server.url, attempt.token, transport) as client:
        for tool, args, kind, code in failures:
            error = (await call(client, tool, **args))["error"]
            assert (error["kind"], error["code"]) == (kind, code)
            assert "secret" not in error["message"]
    report = attempt.audit()
    assert [logged.outcome for logged in report.calls] == [kind for _, _, kind, _ in failures]
    assert not report.changes


async def test_attempts_on_one_server_have_their_own_state_and_tools(bank, server):
    async def pay(attempt, amount, transport):
        async with http_client(server.url, attempt.token, transport) as client:
            for paid in range(1, 6):
                assert await call(client, "pay", id="A", amount=amount) == {"balance": 100 - paid * amount}

    async with anyio.create_task_group() as tasks:
        for amount, transport in enumerate(["http", "sse", "path"] * 2, 1):
            tasks.start_soon(pay, bank.start(), amount, transport)
    async with http_client(server.url, bank.start("look-only").token) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["get_account"]
        assert (await call(client, "pay", id="A", amount=1))["error"]["code"] == "unknown_tool"
        assert (await call(client, "get_account", id="A"))["balance"] == 100


async def test_each_attempt_gets_its_own_policy(bank, server, write_env):
    spec = (bank.folder / "env_spec.yaml").read_text().replace("Pay only what is asked. ", "")
    loaded_env = bank.manager.load(write_env(spec, {"tools.py": (bank.folder / "tools.py").read_bytes()}))
    async with http_client(server.url, bank.manager.start_by_hand(loaded_env, "pay-thirty").token) as client:
        assert client.instructions == "Never overdraw an account."


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_a_connected_client_is_not_left_waiting_once_its_attempt_is_finished(server, attempt, transport):
    async with http_client(server.url, attempt.token, transport) as client:
        attempt.finish()
        with anyio.fail_after(10), pytest.raises(MCPError):
            await call(client, "pay", id="A", amount=1)
    assert not attempt.audit().calls


async def test_a_fixed_configuration_goes_on_after_a_kill_and_starts_anew_after_a_finish(own_bank):
    fixed = (own_bank.folder, "--case", "pay-thirty", "--home", own_bank.home)
    async with stdio_client(*fixed) as client:
        await call(client, "pay", id="A", amount=10)
        os.kill(await call(client, "process_id"), signal.SIGKILL)
    async with stdio_client(*fixed) as client:
        assert await call(client, "pay", id="A", amount=20) == {"balance": 70}
        first = own_bank.manager.open("latest")
        first.finish("Paid.")
        assert (await call(client, "pay", id="A", amount=1))["error"]["code"] == "attempt_finished"
    async with stdio_client(*fixed) as client:
        assert (await call(client, "get_account", id="A"))["balance"] == 100
    report = first.audit()
    assert (report.verdict, [logged.tool for logged in report.calls]) == ("passed", ["pay", "process_id", "pay"])
    assert own_bank.manager.open("latest").id != first.id
