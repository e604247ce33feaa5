import json
import signal
import socket
from urllib.parse import urlsplit

import httpx2
import pytest

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.http import serving
from support.servers import bearer, http_client, http_server

PAY = {"id": "A", "amount": 1}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_server_despite_an_open_stream_and_a_stalled_request(own_bank, stop):
    attempt = own_bank.start()
    with (
        http_server(own_bank.home, "--grace", 0.3) as server,
        socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as stalled,
    ):
        head = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {attempt.token}\r\nContent-Length: 9"
        stalled.sendall(f"{head}\r\n\r\n{{".encode() if stop == signal.SIGTERM else b"")
        with httpx2.stream("GET", f"{server.url}/sse", headers=bearer(attempt.token), trust_env=False) as stream:
            lines = stream.iter_lines()
            assert next(lines) == "event: endpoint"
            server.process.send_signal(stop)
            list(lines)
            assert server.process.wait(30) == 0
        assert server.stderr == f"Serving the open attempts in {own_bank.home} at {server.url}\n"


def test_a_port_in_use_is_bad_input(cli, server):
    port = urlsplit(server.url).port
    assert f"127.0.0.1:{port}: the port is in use" in cli("serve", "--http", "--port", port, code=2).stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "exactly one of"),
        (["--http", "--attempt", "latest"], "exactly one of"),
        (["bank"], "ENV and --case go together"),
        (["--attempt", "latest", "--port", "1"], "need --http"),
        (["--http", "--host", ""], "no such host"),
        (["--attempt", "../../store"], "there is no attempt"),
    ],
)
def test_bad_usage_is_explained(cli, args, message):
    assert message in cli("serve", *args, code=2).stderr


@pytest.mark.anyio
async def test_a_home_that_cannot_be_written_is_refused_at_the_start(tmp_path, own_bank):
    (tmp_path / "file").touch()
    own_bank.start()
    own_bank.manager.home.store.rows("pragma query_only = on")
    for manager, message in [(AttemptManager(tmp_path / "file"), "not a folder"), (own_bank.manager, "cannot write")]:
        with pytest.raises(EvalEnvError, match=message):
            async with serving(manager):
                pass


@pytest.mark.anyio
async def test_a_running_loop_can_serve_again_on_the_same_port(own_bank):
    attempt, port = own_bank.start(), 0
    for balance in (99, 98):
        async with serving(own_bank.manager, port=port) as url, http_client(url, attempt.token, "sse") as client:
            assert json.loads((await client.call_tool("pay", PAY)).content[0].text) == {"balance": balance}
        port = urlsplit(url).port


@pytest.mark.anyio
async def test_a_callers_exception_comes_out_of_serving_as_it_is(own_bank):
    with pytest.raises(KeyError):
        async with serving(own_bank.manager):
            raise KeyError


@pytest.mark.anyio
async def test_a_server_on_every_interface_answers_to_any_name(own_bank):
    attempt = own_bank.start()
    headers = bearer(attempt.token) | {"Host": "harness.test:8700"}
    async with (
        serving(own_bank.manager, "0.0.0.0") as url,
        httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False) as http,
    ):
        assert url.startswith("http://127.0.0.1:")
        listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        assert (await http.post("/mcp", json=listing)).json()["result"]["tools"]
        assert (await http.post("/mcp", json=listing, headers={"Origin": "http://page.test"})).status_code == 403
        async with http.stream("GET", "/sse") as stream:
            assert stream.status_code == 200


@pytest.mark.anyio
async def test_a_broken_store_is_neutral_to_the_agent_and_plain_to_the_operator(own_bank, caplog):
    attempt, store, lost = own_bank.start(), own_bank.manager.home.store, []
    neutral = {"code": "internal_error", "message": "The call failed because of an internal error."}
    async with (
        serving(own_bank.manager, on_failure=lambda failed, _: lost.append(failed.id)) as url,
        http_client(url, attempt.token) as client,
        httpx2.AsyncClient(headers=bearer(attempt.token), trust_env=False) as http,
    ):
        route = f"{url}/attempts/{attempt.id}/tools/pay"
        store.rows("pragma query_only = on")
        reply = await client.call_tool("pay", PAY)
        assert (reply.is_error, json.loads(reply.content[0].text)) == (True, {"error": {"kind": "fault", **neutral}})
        plain = await http.post(route, json=PAY)
        assert (plain.status_code, plain.json()) == (503, {"outcome": "fault", "error": neutral})
        store.rows("pragma query_only = off")
        store.rows("alter table attempts rename to hidden")
        assert (await http.post(route, json=PAY)).json() == plain.json()
        store.rows("alter table hidden rename to attempts")
        assert (await http.post(route, json=PAY)).json()["result"] == {"balance": 99}
    assert lost == [attempt.id] * 2
    assert f"a call to attempt {attempt.id} was lost: cannot write to {store.path}" in caplog.text
    assert "Traceback" not in caplog.text
    assert attempt.token not in caplog.text
