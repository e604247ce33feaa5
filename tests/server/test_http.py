import json
import time
from contextlib import contextmanager

import httpx2
import pytest

from support.servers import bearer

ACCEPT = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
MODERN = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "pay"}
PAY = {"id": "A", "amount": 1}
CALL = {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "pay", "arguments": PAY}}


def call_with_note(note):
    return json.dumps(CALL).replace('"amount": 1', f'"amount": 1, "note": {note}').encode()


MALFORMED = {
    "empty": b"",
    "not-json": b"{nope",
    "not-utf-8": call_with_note('"?"').replace(b"?", b"\xff"),
    "half-a-surrogate": call_with_note('"\\ud800"'),
    "a-number": b"5",
    "a-batch-in-a-batch": json.dumps([CALL, [CALL]]).encode(),
    "a-long-batch": json.dumps([CALL] * 101).encode(),
    "no-method": b'{"jsonrpc": "2.0", "id": 7}',
    "wrong-version": json.dumps(CALL | {"jsonrpc": "1.0"}).encode(),
    "an-object-as-id": json.dumps(CALL | {"id": {}}).encode(),
    "deep": call_with_note("[" * 100_000 + "]" * 100_000),
    "endless-integer": call_with_note("9" * 100_000),
}


@contextmanager
def sse_session(http):
    with http.stream("GET", "/sse") as stream:
        events = (line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: "))
        yield next(events), events


def test_the_plain_routes_list_and_call_tools(http, attempt):
    tools = f"/attempts/{attempt.id}/tools"
    listed = http.get(tools).json()["tools"]
    assert [tool["name"] for tool in listed] == [tool["name"] for tool in attempt.tools]
    assert set(listed[0]) == {"name", "description", "input_schema"}
    assert http.post(f"{tools}/pay", json=PAY).json() == {"outcome": "ok", "result": {"balance": 99}}
    refused = http.post(f"{tools}/get_account", json={"id": "é"})
    assert (refused.status_code, refused.json()) == (
        200,
        {"outcome": "refused", "error": {"code": "not_found", "message": "There is no account é."}},
    )
    assert http.post(f"{tools}/statement").json()["outcome"] == "ok"
    assert http.post(f"{tools}/pay", content=json.dumps(PAY).encode("utf-8-sig")).json()["outcome"] == "ok"


def test_a_repeated_idempotency_key_gets_the_first_reply_again(http, attempt):
    def pay(key):
        return http.post(f"/attempts/{attempt.id}/tools/pay", json=PAY, headers={"Idempotency-Key": key})

    assert [pay(key).json()["result"]["balance"] for key in "aaba"] == [99, 99, 98, 99]
    assert pay("k" * 256).status_code == 400
    assert len(attempt.audit().calls) == 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{nope", "not JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"id": "\xff"}', "not UTF-8"),
        (b'{"id": "A", "amount": NaN}', "NaN is not a JSON number"),
        (b'{"id": "\\ud800", "amount": 1}', "surrogate"),
        pytest.param(b"[" * 100_000, "nested deeper", id="deep"),
        pytest.param(b"9" * 100_000, "digits", id="endless-integer"),
    ],
)
def test_a_plain_body_that_cannot_be_read_is_an_invalid_call(http, attempt, body, cause):
    reply = http.post(f"/attempts/{attempt.id}/tools/pay", content=body)
    assert (reply.status_code, reply.json()["outcome"]) == (200, "invalid")
    assert cause in reply.json()["error"]["message"]
    report = attempt.audit()
    assert ([call.outcome for call in report.calls], list(report.changes)) == (["invalid"], [])


@pytest.mark.parametrize("body", MALFORMED.values(), ids=MALFORMED)
def test_malformed_json_rpc_gets_an_error_and_leaves_the_session_usable(http, attempt, body):
    with sse_session(http) as (messages, events):
        for route, headers in [("/mcp", ACCEPT), ("/mcp", ACCEPT | MODERN), (messages, ACCEPT)]:
            reply = http.post(route, content=body, headers=headers)
            assert reply.status_code == 400
            assert reply.json()["error"]["code"] in (-32700, -32600)
        assert http.post(messages, json={"jsonrpc": "2.0", "id": 1, "method": "ping"}).status_code == 202
        assert json.loads(next(events)) == {"jsonrpc": "2.0", "id": 1, "result": {}}
    assert not attempt.audit().calls


def test_a_batch_is_served_in_order_and_once_in_the_revision_that_has_them(http, attempt):
    notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    batch = [CALL | {"id": 1}, notice, {"jsonrpc": "2.0", "id": 2, "method": "ping"}, CALL | {"id": 3}]
    replies = [http.post("/mcp", json=batch, headers=ACCEPT | {"Idempotency-Key": "k"}).json() for _ in range(2)]
    assert replies[0] == replies[1]
    assert [(reply["id"], "result" in reply) for reply in replies[0]] == [(1, True), (2, True), (3, True)]
    assert http.post("/mcp", json=[notice], headers=ACCEPT).status_code == 202
    assert http.post("/mcp", json=batch, headers=ACCEPT | {"MCP-Protocol-Version": "2025-06-18"}).status_code == 400
    assert len(attempt.audit().calls) == 2
    hello = {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    with sse_session(http) as (messages, events):
        assert http.post(messages, json=batch).status_code == 400
        http.post(messages, json={"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello})
        next(events)
        assert http.post(messages, json=batch).status_code == 202
        assert sorted(json.loads(next(events))["id"] for _ in range(3)) == [1, 2, 3]
    assert len(attempt.audit().calls) == 4


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"method": "resources/list"}, -32601),
        ({"params": {"name": 5}}, -32602),
        ({"params": {"name": "pay", "arguments": "all"}}, -32602),
    ],
)
def test_a_wrong_method_or_wrong_parameters_get_a_protocol_error(http, attempt, change, code):
    assert http.post("/mcp", json=CALL | change, headers=ACCEPT).json()["error"]["code"] == code
    assert not attempt.audit().calls


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_past_the_limit_gets_413(http, attempt, declared):
    body = call_with_note(json.dumps("x" * 5 * 2**20))
    with sse_session(http) as (messages, _):
        for route in ["/mcp", messages, f"/attempts/{attempt.id}/tools/pay"]:
            reply = http.post(route, content=body if declared else iter([body]), headers=ACCEPT)
            assert reply.status_code == 413
            assert "4 MiB" in reply.json()["error"]["message"]
    assert not attempt.audit().calls


@pytest.mark.parametrize("kind", ["missing", "wrong", "not-bearer", "expired", "finished"])
def test_a_bad_token_gets_401_on_every_route(bank, anonymous, kind):
    attempt = bank.start(ttl=1e-6 if kind == "expired" else None)
    if kind == "finished":
        attempt.finish()
    token = "evt_wrong" if kind in ("missing", "wrong", "not-bearer") else attempt.token
    headers = {"missing": {}, "not-bearer": {"Authorization": f"Basic {attempt.token}"}}.get(kind, bearer(token))
    tools = f"/attempts/{attempt.id}/tools"
    replies = [anonymous.get(route, headers=headers) for route in ["/mcp", "/sse", tools]]
    for route in ["/mcp", f"/t/{token}/mcp", "/messages", f"{tools}/pay"]:
        replies.append(anonymous.post(route, json=CALL, headers=ACCEPT | headers))
    assert {(reply.status_code, reply.headers["WWW-Authenticate"]) for reply in replies} == {(401, "Bearer")}
    assert not attempt.audit().calls


def test_a_token_opens_no_other_attempt_by_any_spelling(bank, http, attempt):
    other = bank.start()
    for spelling in [other.id, "latest", "%2e%2e", "%00", "nothing"]:
        assert http.get(f"/attempts/{spelling}/tools").status_code == 401
        assert http.post(f"/attempts/{spelling}/tools/pay", json=PAY).status_code == 401
    assert http.post(f"/attempts/{attempt.id}%2f..%2f{other.id}/tools/pay", json=PAY).status_code == 404
    climbing = http.post(f"/attempts/{attempt.id}/tools/..%2f..%2f{other.id}%2ftools%2fpay", json=PAY)
    assert climbing.json()["error"]["code"] == "unknown_tool"
    assert not other.audit().calls
    assert not attempt.audit().changes


def test_an_sse_session_takes_only_its_own_token(bank, http, anonymous, attempt):
    other = bank.start()
    with sse_session(http) as (messages, events):
        for headers in [{}, bearer("evt_wrong"), bearer(other.token)]:
            assert anonymous.post(messages, json=CALL, headers=headers).status_code == 401
        assert http.post(messages, json={"jsonrpc": "2.0", "id": 1, "method": "ping"}).status_code == 202
        assert json.loads(next(events))["id"] == 1
    assert http.post("/messages?session_id=../x", json=CALL).status_code == 404
    assert not attempt.audit().calls
    assert not other.audit().calls


@pytest.mark.parametrize("ttl", [None, 1], ids=["finished", "expired"])
def test_an_open_sse_session_ends_with_its_token(bank, server, ttl):
    attempt = bank.start(ttl=ttl)
    with (
        httpx2.Client(base_url=server.url, headers=bearer(attempt.token), trust_env=False) as http,
        sse_session(http) as (messages, events),
    ):
        time.sleep(ttl) if ttl else attempt.finish()
        assert http.post(messages, json=CALL).status_code == 401
        assert list(events) == []


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://localhost:6274"}, 200),
        ({"Host": "rebound.test:8700"}, 421),
        ({"Host": "127.0.0.1.rebound.test"}, 421),
        ({"Host": "[broken"}, 421),
        ({"Origin": "http://page.test"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_on_loopback_only_its_own_names_and_pages_are_served(http, attempt, headers, status):
    assert http.post("/mcp", json=CALL, headers=ACCEPT | headers).status_code == status
    assert http.post(f"/attempts/{attempt.id}/tools/pay", json=PAY, headers=headers).status_code == status
    with http.stream("GET", "/sse", headers=headers) as stream:
        assert stream.status_code == status
    assert len(attempt.audit().calls) == (2 if status == 200 else 0)


def test_health_needs_no_token_and_a_wrong_route_is_explained(anonymous, attempt):
    assert anonymous.get("/healthz").json() == {"status": "ok"}
    assert "/mcp" in anonymous.get("/admin/attempts").json()["error"]["message"]
    assert "POST" in anonymous.get(f"/attempts/{attempt.id}/tools/pay").json()["error"]["message"]
