"""Follows each page of docs/guide as a reader would, in an empty folder of its own.

A code block's first line says what is done with it:

    console         Each `$ ` line is run in a shell, and must print the lines below it. `…` is any text within a line,
                    or alone on a line, any lines. It must exit 0, unless `$ echo $?` follows and shows another code.
    sh, python      It is run, and must exit 0.
    LANG file=PATH  It is added to the end of that file, which a later command must use.
    diff file=PATH  It edits that file.
    text            It is an illustration.

A page with `<!-- continues PAGE -->` starts with the files that the blocks of PAGE wrote.
The blocks after `<!-- needs a model -->` are left to tests/agents/test_frameworks.py.
"""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from support.paths import REPO

GUIDE = REPO / "docs/guide"
PAGES = sorted(GUIDE.glob("*.md"))


def blocks(text):
    """Each block's language, its file or "", and its content."""
    found = re.findall(r"(?ms)^```(\w+)(?: file=(\S+))?\n(.*?)^```$", text)
    assert text.count("```") == 2 * len(found), "a code block is indented, or has an unknown first line"
    return found


def as_regex(shown):
    lines = shown.splitlines(keepends=True)
    return "".join(r"(?:.*\n)*" if line == "…\n" else re.escape(line).replace("…", ".*") for line in lines)


def write(file, language, block):
    text = file.read_text("utf-8") if file.exists() else ""
    if language == "diff":
        lines = block.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    else:
        text = f"{text}\n{block}" if text else block
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")


def run(folder, command, code=0):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    del env["MCP_EVALENV_HOME"]
    done = subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, encoding="utf-8", timeout=300)
    printed = f"{command[-1]}\n{done.stdout}\n{done.stderr}"
    assert done.returncode == code, printed
    assert "Traceback (most recent call last)" not in done.stderr, printed
    return done.stdout


def run_console(folder, block):
    assert block.startswith("$ ")
    for line, shown, code in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", block):
        printed = run(folder, ["sh", "-c", line], int(code or 0))
        assert re.fullmatch(as_regex(shown), printed), f"{line}\n{printed}"


def follow(text, folder, *, files_only=False):
    for earlier in re.findall(r"<!-- continues (\S+) -->", text):
        follow((GUIDE / earlier).read_text("utf-8"), folder, files_only=True)
    untried = None
    for language, file, block in blocks(text.partition("<!-- needs a model -->")[0]):
        if file:
            write(folder / file, language, block)
            untried = file
        elif language != "text" and not files_only:
            assert language in ("console", "sh", "python"), f"a {language} block needs file=PATH"
            if language == "console":
                run_console(folder, block)
            else:
                run(folder, ["sh", "-ec", block] if language == "sh" else [sys.executable, "-c", block])
            untried = None
    assert files_only or not untried, f"nothing is run after {untried} is written"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_page_runs_and_prints_what_it_shows(page, tmp_path):
    follow(page.read_text("utf-8"), tmp_path)


READERS_SERVER = """
import sqlite3, sys
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool(description="List the orders.")
def list_orders() -> str:
    return str(sqlite3.connect(sys.argv[2]).execute("select id from orders").fetchall())

server.run()
"""


def test_the_command_for_the_readers_own_server_drafts_the_spec_that_is_shown(tmp_path):
    section = (GUIDE / "own-backend.md").read_text("utf-8").partition("## If you have an MCP server")[2]
    command, shown = (block for _, _, block in blocks(section))
    (tmp_path / "server.py").write_text(READERS_SERVER)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.executescript("create table orders (id integer primary key); insert into orders values (7)")

    run(tmp_path, ["sh", "-ec", command])

    drafted, shown = yaml.safe_load((tmp_path / "evals/env_spec.yaml").read_text("utf-8")), yaml.safe_load(shown)
    assert (drafted["database"], drafted["backend"]["command"]) == (shown["database"], shown["backend"]["command"])


@pytest.mark.parametrize(
    "text",
    [
        "```console\n$ echo one\ntwo\n```",
        "```console\n$ false\n```",
        "```console\n$ true\n$ echo $?\n1\n```",
        "```sh\nfalse\ntrue\n```",
        "```python\nraise SystemExit(1)\n```",
        "```yaml\nkey: value\n```",
        "```yaml file=unused.yaml\nkey: value\n```",
        "```\ntrue\n```",
    ],
)
def test_a_wrong_or_untried_example_is_noticed(text, tmp_path):
    with pytest.raises(AssertionError):
        follow(text, tmp_path)


def test_the_next_links_lead_through_every_page():
    order = ["concepts.md"]
    while link := re.search(r"(?m)^Next: \[.*\]\((.*)\)$", (GUIDE / order[-1]).read_text("utf-8")):
        assert link[1] not in order
        order.append(link[1])
    assert sorted(order) == [page.name for page in PAGES]


def test_the_guide_stays_short():
    assert sum(len(page.read_text("utf-8").split()) for page in PAGES) < 8000
