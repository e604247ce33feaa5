"""Follows the tutorial as a reader would: YAML is added to the spec, a diff edits it, and each command is run."""

import re
import shlex
import subprocess

from support.paths import REPO

BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (REPO / "docs/guide/tutorial.md").read_text("utf-8"))
SHOWN_ID = "pfedbh8hz6zy"


def as_regex(shown):
    """`…` stands for the rest of a line, or on a line of its own for any lines."""
    lines = shown.splitlines(keepends=True)
    pattern = "".join(r"(?:.*\n)+" if line == "…\n" else re.escape(line).replace("…", ".+") for line in lines)
    return pattern.replace(SHOWN_ID, r"\w{12}")


def test_the_tutorial_runs_and_prints_what_it_shows(cli, tmp_path):
    spec, failures = tmp_path / "library/env_spec.yaml", 0
    for kind, block in BLOCKS:
        text = spec.read_text("utf-8") if spec.exists() else ""
        if kind == "yaml":
            spec.write_text(f"{text}\n{block}".lstrip("\n"), "utf-8")
        elif kind == "diff":
            old, new = (line[1:] for line in block.splitlines())
            assert text.count(old) == 1
            spec.write_text(text.replace(old, new), "utf-8")
        else:
            assert kind == "console"
            for line, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
                program, *words = shlex.split(line)
                if program != "mcp-evalenv":
                    subprocess.run([program, *words], cwd=tmp_path, check=True)
                    continue
                done = cli(*words, code=1 if "FAILED" in shown else 0, env={"MCP_EVALENV_HOME": ""})
                assert re.fullmatch(as_regex(shown), done.stdout), f"{line}\n{done.stdout}"
                assert done.stderr == ""
                failures += done.returncode
    assert failures == 2
    assert (tmp_path / ".evalenv").is_dir()
