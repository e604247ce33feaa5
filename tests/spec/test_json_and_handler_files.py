"""Specs in JSON, and what a handler may find beside itself."""

import json
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv import SpecError
from mcp_evalenv.spec.yaml_reader import read_yaml

SPEC = {
    "version": 1,
    "name": "t",
    "tools": {"f": {"description": "F.", "handler": "tools.py:f"}},
    "cases": {"c": {"task": "Go 😀", "goal": [{"call": "f"}]}},
}


@pytest.mark.parametrize("style", [{}, {"indent": "\t"}, {"separators": (",", "\n:")}, {"ensure_ascii": False}])
def test_json_reads_as_json_does(style):
    value = {"a": ["😀", "x\u2028 y\x85\x7f\ufffe", 'a #b "/\\', "null", -1.5e-7, 12, True, None, {}], "<<": {"b": 1}}
    value["k" * 2000] = []
    assert read_yaml(json.dumps(value, **style), "f") == value


def test_a_mistake_in_json_has_its_line():
    with pytest.raises(SpecError, match="f:3: duplicate key a"):
        read_yaml('{\n"a": "\\ud83d\\ude00",\n"a": 2}', "f")
    with pytest.raises(SpecError, match=r"f:2: .*half of a surrogate pair"):
        read_yaml('{\n"a": "\\ud83d"}', "f")


@pytest.mark.parametrize(
    ("handler", "source"),
    [
        ("tools.py", 'runpy.run_path(str(Path(__file__).parent / "rules" / ("v" + "at.py")))["RATE"]'),
        ("tools.py", 'runpy.run_path(str(max(Path(__file__).parent.glob("rules/v*.py"))))["RATE"]'),
        ("tools.py", 'importlib.import_module(".rules." + "tav"[::-1], __package__).RATE'),
        ("rules/tools.py", 'importlib.import_module("." + "tav"[::-1], __package__).RATE'),
    ],
)
def test_a_subfolder_keeps_its_python_files(load_env, handler, source):
    files = {
        handler: f"import importlib, runpy\nfrom pathlib import Path\ndef f(ctx):\n    return {source}\n",
        "rules/vat.py": "RATE = 19",
        "rules/template.py": "def {{ name }}():",
    }
    assert load_env(json.dumps(SPEC).replace("tools.py", handler), files).start("c").call("f").result == 19


def test_a_home_inside_the_folder_is_no_part_of_the_spec(write_env):
    files = {"tools.py": "def f(ctx): pass", "more/x.yml": "tools: {g: {description: G., steps: [], returns: '1'}}"}
    folder = write_env(json.dumps(SPEC | {"include": "**/*.yml"}), files)
    for _ in range(2):
        assert mcp_evalenv.load(folder, home=folder / "results").cases == ["c"]


@pytest.mark.parametrize(("text", "words"), [("a:\xa01\nb: 2", "no-break space"), ('// x\n{"a": 1}', "comment")])
def test_the_line_is_named_that_yaml_takes_for_text(text, words):
    with pytest.raises(SpecError, match=f"f:1: .*\n.*{words}"):
        read_yaml(text, "f")


def test_a_handler_cannot_lean_on_the_working_directory(write_env, monkeypatch):
    folder = write_env(json.dumps(SPEC), {"tools.py": "open('r.txt').close()\ndef f(ctx): pass", "r.txt": ""})
    monkeypatch.chdir(folder)
    with pytest.raises(SpecError, match=r"Path\(__file__\)"):
        mcp_evalenv.load(".")
    assert Path.cwd() == folder


def test_the_cache_does_not_hide_a_handler_that_fails_to_import(write_env, home, monkeypatch):
    folder = write_env(json.dumps(SPEC), {"tools.py": "import os\nos.environ['A_RATE']\ndef f(ctx): pass"})
    monkeypatch.setenv("A_RATE", "1")
    mcp_evalenv.load(folder, home)
    monkeypatch.delenv("A_RATE")
    with pytest.raises(SpecError, match="A_RATE"):
        mcp_evalenv.load(folder, home)
