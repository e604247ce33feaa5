"""What `connect` prints, run as printed in the real Claude Code and Codex. Only the model is scripted."""

import json
import subprocess

import pytest

from support.paths import outside_program, path_with_tools
from support.scripted_model import ScriptedModel, Turn, call

# No setting takes these from its default model.
CODEX_KEEPS = {"exec", "wait", "send_message_to_user_async"}


@pytest.fixture
def model():
    with ScriptedModel([Turn("One moment.", call("pay", id="A", amount=30).calls), "Paid."]) as scripted:
        yield scripted


def launch(cli, bank, model, tmp_path, client, server_url):
    outside_program(client)
    options = ["--client", client, "--home", bank.home, *(["--url", server_url] if server_url else [])]
    made = cli("connect", bank.folder, "--case", "pay-thirty", "--json", *options).json
    (tmp_path / made["config_file"]).write_text(made["config"])
    url = model.url
    provider = f'model_providers.lab={{name="lab",base_url="{url}/v1",env_key="MODEL_KEY",wire_api="responses"}}'
    scripted_codex = 'codex() { command codex "$@" --strict-config -c model_provider=lab -c "$PROVIDER"; }'
    quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_TELEMETRY DISABLE_ERROR_REPORTING DISABLE_AUTOUPDATER"
    environment = dict.fromkeys(quiet.split(), "1") | {
        "PATH": path_with_tools(),
        "HOME": str(tmp_path),
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "dummy",
        "MODEL_KEY": "dummy",
        "PROVIDER": provider,
    }
    script = f"{scripted_codex}\n{made['launch']}"
    return made, subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, timeout=120)


def test_a_server_that_claude_code_cannot_reach_is_an_error(cli, bank, server, model, tmp_path):
    made, ran = launch(cli, bank, model, tmp_path, "claude", f"{server.url}/nowhere")
    assert (ran.returncode, b"did not connect" in ran.stderr) == (1, True)
    assert bank.manager.open(made["id"]).audit().verdict == "errored"


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("client", ["claude", "codex"])
def test_the_printed_configuration_and_command_solve_a_case(cli, bank, server, model, tmp_path, client, transport):
    made, ran = launch(cli, bank, model, tmp_path, client, transport == "http" and server.url)
    assert ran.returncode == 0, ran.stderr

    attempt = bank.manager.open(made["id"])
    assert (tmp_path / "reply.txt").read_text().strip() == "Paid."
    assert attempt.audit().verdict == "passed"
    assert made["token"] not in made["launch"]
    first = model.requests[0]
    assert made["policy"] in first.system
    assert json.dumps(first.body).count(json.dumps(made["policy"].strip())[1:-1]) == 1
    assert [message.text for message in attempt.audit().messages] == ["One moment."]
    assert made["task"] in "".join(first.user_texts)
    ours = {tool["name"] for tool in attempt.tools}
    offered = set(first.tool_names)
    assert ours <= offered
    assert offered - ours == (CODEX_KEEPS if client == "codex" else set())
