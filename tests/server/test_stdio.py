import json
import re

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def request(number, method, params):
    return json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params})


def pay(number, note="null"):
    return request(number, "tools/call", {"name": "pay", "arguments": {"id": "A", "amount": 1, "note": "?"}}).replace(
        '"?"', note
    )


def replies_to(cli, attempt, lines, code=0, hello=HELLO):
    opening = [request(0, "initialize", hello), '{"jsonrpc": "2.0", "method": "notifications/initialized"}']
    ran = cli("serve", "--attempt", attempt.id, stdin="\r\n".join(opening + lines), code=code)
    return [reply for reply in map(json.loads, ran.stdout.splitlines()) if reply["id"] != 0], ran.stderr


def test_each_malformed_line_is_answered_and_the_rest_are_served_in_order(cli, own_bank):
    attempt, huge = own_bank.start(), json.dumps("x" * 9 * 2**20)
    id_last = json.dumps({"method": "tools/call", "params": {"id": 99, "note": "?"}, "jsonrpc": "2.0", "id": "last"})
    malformed = [
        ("{nope", None, -32700),
        ("[]", None, -32600),
        ('{"jsonrpc": "2.0", "id": 1, "method": 5}', 1, -32600),
        (pay(2, "[" * 100_000 + "]" * 100_000), 2, -32700),
        (pay(3, '"\\ud800"'), 3, -32700),
        (pay(4, huge), 4, -32600),
        (id_last.replace('"?"', huge), "last", -32600),
    ]
    noisy = request(5, "tools/call", {"name": "process_id"})
    lines = [line for line, _, _ in malformed] + ["", noisy] + [pay(number) for number in range(10, 60)]
    replies, stderr = replies_to(cli, attempt, lines)
    errors = [(reply["id"], reply["error"]["code"]) for reply in replies if "error" in reply]
    assert errors == [(number, code) for _, number, code in malformed]
    results = {reply["id"]: json.loads(reply["result"]["content"][0]["text"]) for reply in replies if "result" in reply}
    assert [results[number]["balance"] for number in range(10, 60)] == list(range(99, 49, -1))
    assert len(attempt.audit().calls) == 51
    assert "noise on standard output" in stderr


def test_a_batch_is_served_in_the_revision_that_has_them(cli, own_bank):
    attempt, hello = own_bank.start(), HELLO | {"protocolVersion": "2025-03-26"}
    replies, _ = replies_to(cli, attempt, [f"[{pay(1)}, {pay(2)}]", pay(3)], hello=hello)
    assert (sorted(reply["id"] for reply in replies if "result" in reply), len(attempt.audit().calls)) == ([1, 2, 3], 3)


def test_an_attempt_that_is_already_finished_tells_both_agent_and_operator(cli, own_bank):
    attempt = own_bank.start()
    attempt.finish()
    (reply,), stderr = replies_to(cli, attempt, [pay(1)], code=2)
    assert reply["result"]["isError"]
    assert json.loads(reply["result"]["content"][0]["text"])["error"]["code"] == "attempt_finished"
    assert f"attempt fork {attempt.id}" in stderr
    assert not attempt.audit().calls


def test_serving_an_attempt_imports_no_compiler_runner_or_library_of_theirs(cli, own_bank, monkeypatch):
    attempt = own_bank.start()
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    replies, stderr = replies_to(cli, attempt, [request(1, "tools/list", {}), pay(2)])
    assert ["result" in reply for reply in replies] == [True, True]
    imported = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", stderr))
    assert "mcp_evalenv.server.toolbox" in imported
    ours = [
        "spec.loader",
        "spec.rows",
        "compiler.build",
        "agents",
        "runner",
        "results",
        "sandbox",
        "check",
        "viewer",
        "server.http",
    ]
    others = "evalenv_judge yaml jinja2 jq jsonschema regex rich openpyxl pydantic_ai sqlite_utils google.protobuf"
    assert not imported & {*(f"mcp_evalenv.{name}" for name in ours), *others.split()}
