import json
import tomllib

import pytest

from support.agent_runs import stored_bytes


def test_the_configuration_is_alone_on_stdout_and_the_guide_is_on_stderr(cli, own_bank):
    ran = cli("connect", own_bank.folder, "--case", "pay-thirty", "--client", "claude")
    attempt = own_bank.manager.open("latest")
    assert ran.json["mcpServers"]["env"]["args"][2:] == ["serve", "--attempt", attempt.id, "--home", str(own_bank.home)]
    for told in [attempt.task, "claude -p", f"attempt finish {attempt.id}", f"audit {attempt.id}"]:
        assert told in ran.stderr
    assert "evt_" not in ran.stdout + ran.stderr


def test_over_http_the_token_is_in_the_configuration_and_nowhere_else(cli, own_bank):
    ran = cli("connect", own_bank.folder, "--case", "pay-thirty", "--url", "https://harness.test/evals/mcp/")
    server = ran.json["mcpServers"]["env"]
    token = server["headers"]["Authorization"].removeprefix("Bearer ")
    assert server["url"] == "https://harness.test/evals/mcp"
    assert token not in ran.stderr
    assert token.encode() not in stored_bytes(own_bank.home)
    assert own_bank.manager.opened_by(token).case == "pay-thirty"


def test_an_odd_home_survives_toml(cli, own_bank, tmp_path):
    home = tmp_path / 'a "b" \\ é😀\x7f'
    made = cli("connect", own_bank.folder, "--case", "look-only", "--client", "codex", "--home", home, "--json").json
    assert tomllib.loads(made["config"])["mcp_servers"]["env"]["args"][-1] == str(home)
    assert "goal" not in json.dumps(made)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--client", "claud"], "Did you mean claude?"),
        (["--url", "localhost:8700"], "not a server's URL"),
        (["--url", "http://localhost:port"], "not a server's URL"),
        (["--ttl", "5"], "--ttl needs --url"),
        (["--case", "../pay-thirty"], "has no case"),
    ],
)
def test_bad_input_starts_no_attempt(cli, own_bank, args, message):
    assert message in cli("connect", own_bank.folder, "--case", "pay-thirty", *args, code=2).stderr
    assert not own_bank.manager.home.attempts.newest()
