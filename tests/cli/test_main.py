"""What holds for every command."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
from itertools import takewhile

import pytest

import mcp_evalenv
from support.paths import REPO

COMMAND = [sys.executable, "-m", "mcp_evalenv"]
ASCII_LOCALE = {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture
def failed(shop, home):
    with mcp_evalenv.load(shop).start("note", home) as attempt:
        attempt.call("note", {"text": "破损 \x1b[2J \x9b2J"})
    return attempt.id


@pytest.mark.parametrize(
    "command",
    [
        *("list", "compile", "call", "audit", "replay", "attempt", "schema", "skill"),
        *(f"skill {verb}" for verb in ("list", "show", "install")),
        *(f"attempt {verb}" for verb in ("new", "finish", "list", "fork", "say", "hear", "package", "outputs")),
    ],
)
def test_help_ends_in_an_example_that_runs(run, command):
    lines = run(*command.split(), "--help").stdout.split("Example:\n")[1].splitlines()
    assert any(f"mcp-evalenv {command} " in f"{line} " for line in lines)
    for line in lines:
        program, *words = shlex.split(line)
        if program == "mcp-evalenv":
            run(*takewhile(lambda word: word != ">", words))
        else:
            subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("group", ["", "attempt", "agents", "skill"])
def test_no_summary_of_a_command_is_cut_short(run, group, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    summaries = run(*group.split(), "--help").stdout.split("Commands:\n")[1].splitlines()
    assert [line for line in summaries if line.endswith("...")] == []


def test_help_imports_nothing_heavy(cli):
    imported = {
        line.split("|")[-1].strip() for line in cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.splitlines()
    }
    assert "typer" in imported
    assert not imported & {"mcp", "pydantic", "apsw", "yaml", "starlette", "rich"}


@pytest.mark.parametrize("error", [RuntimeError("boom"), EOFError("boom"), ExceptionGroup("tasks", [OSError("boom")])])
def test_unexpected_exception_is_exit_3_with_a_traceback_only_on_request(run, monkeypatch, error):
    def explode(*_):
        raise error

    monkeypatch.setattr("mcp_evalenv.runtime.manager.AttemptManager.open", explode)
    message = run("audit", "latest", code=3).stderr
    assert "boom" in message
    assert "Traceback" not in message
    monkeypatch.setenv("MCP_EVALENV_DEBUG", "1")
    assert "Traceback" in run("audit", "latest", code=3).stderr


def test_bad_usage_is_exit_2(run, tmp_path):
    (tmp_path / "file").touch()
    assert "--case" in run("attempt", "new", "refunds", code=2).stderr
    assert "there is no attempt" in run("audit", "../x", code=2).stderr
    assert "as the home" in run("compile", "refunds", "--home", tmp_path / "file", code=2).stderr
    assert "\x1b" not in run("compile", "\x1b[2J", code=2).stderr


@pytest.mark.parametrize(("words", "code"), [(["audit", "latest"], 1), (["attempt", "list"], 0), (["--help"], 141)])
def test_closed_pipe_is_quiet_and_never_reads_as_failed(failed, words, code):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *words], stdout=writer, stderr=subprocess.PIPE, timeout=60)
    os.close(writer)
    assert (done.returncode, done.stderr) == (code, b"")


def test_chinese_text_survives_an_ascii_locale(cli, failed):
    assert cli("call", failed, "note", '{"text": "你好😀"}', env=ASCII_LOCALE).json["result"] == {"text": "你好😀"}
    text = cli("audit", failed, code=1, env=ASCII_LOCALE).stdout
    assert text.isascii()
    assert "x no-unexpected-changes" in text
    assert r"\u7834\u635f" in text


def test_json_holds_no_raw_control_character(run, failed):
    text = run("audit", failed, "--json", code=1).stdout
    assert all(line.isprintable() for line in text.split("\n"))
    assert json.loads(text)["calls"][0]["args"] == {"text": "破损 \x1b[2J \x9b2J"}


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_is_for_a_terminal_only(run, failed, monkeypatch, no_color, coloured):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    assert "\x1b" not in run("audit", failed, code=1).stdout
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w", encoding="utf-8") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        run("audit", failed, code=1)
        assert os.read(screen, 100).startswith(b"\x1b[1;31mFAILED") == coloured
    os.close(screen)


def test_examples_in_the_manual_run(tmp_path):
    blocks = re.findall(
        r"```sh\n(.*?)```", (REPO / "docs/reference/commands.md").read_text(encoding="utf-8"), re.DOTALL
    )
    # The demo has a test of its own.
    script = "".join(block for block in blocks if block != "mcp-evalenv demo\n")
    alias = f'mcp-evalenv() {{ {shlex.join(COMMAND)} "$@"; }}\n'
    done = subprocess.run(["bash", "-ec", alias + script], cwd=tmp_path, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(b"PASSED") == 2
