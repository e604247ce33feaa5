import os
import pty
import subprocess
import sys
from contextlib import suppress

from support.paths import REPO, outside_data
from support.shop import shop

LOOSE = """
task: Refund order A-1, and note 1e3.
goal: [{insert: refunds, values: {amount: 20, way: card, note: "1e3"}}]
reference: [{call: get_order, args: {order_id: A-1}}, {call: refund, args: {order_id: A-1, amount: 20, note: "1e3"}}]
"""


def test_a_printed_script_replays_as_the_wrong_solution_that_passes(cli, write_env, tmp_path):
    folder = write_env(shop(LOOSE))
    text = cli("check", folder, code=1).stdout
    assert f"{folder / 'env_spec.yaml'}:" in text
    assert "FAILED  shop   0 of 1 case proven" in text
    steps = [line.strip() for line in text.split("Name refunds")[0].splitlines() if line.strip().startswith("- {")]
    (tmp_path / "wrong.yaml").write_text("\n".join(steps))
    (change,) = cli("replay", folder, "wrong.yaml", "--case", "it", "--json").json["changes"]
    assert (change["after"]["order_id"], change["after"]["note"]) == ("A-2", "1e3")


def test_warnings_change_the_exit_code_only_under_strict(cli, write_env):
    folder = write_env(shop(LOOSE.replace("{amount", "{order_id: A-1, amount") + "forbid: [{delete: orders}]"))
    document = cli("check", folder, "--json").json
    assert document["ok"] is True
    assert [(p["kind"], p["severity"]) for p in document["cases"][0]["problems"]] == [("forbid_never_fires", "warning")]
    assert cli("check", folder, "--json", "--strict", code=1).json["cases"][0]["ok"] is False
    assert "has no case nope" in cli("check", folder, "--case", "nope", code=2).stderr


def test_exactly_19_airline_tasks_pass_by_doing_nothing_and_a_terminal_gets_a_bar(tmp_path):
    prepare = [
        sys.executable,
        REPO / "environments/tau_airline/prepare.py",
        outside_data("tau-bench"),
        tmp_path / "tau",
    ]
    subprocess.run(prepare, check=True, capture_output=True)
    screen, terminal = pty.openpty()
    with (tmp_path / "out").open("w") as out:
        command = [sys.executable, "-m", "mcp_evalenv", "check", tmp_path / "tau"]
        checking = subprocess.Popen(command, stdout=out, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 65536):
            shown += chunk
    os.close(screen)
    assert checking.wait() == 1
    assert b"Proving cases" in shown
    text = (tmp_path / "out").read_text()
    assert text.count("error null_passes:") == 19
    assert "mutant_survives" not in text
