import json
from xml.etree import ElementTree


def test_stdout_is_utf_8_whatever_the_terminal_and_the_minimum_sets_the_exit_code(cli, recorded):
    args = ("report", "--format", "junit", "--min-pass-rate", "0.9", "--home", recorded)
    ran = cli(*args, code=1, env={"PYTHONIOENCODING": "ascii"})
    assert ElementTree.fromstring(ran.stdout).get("failures") == "2"
    assert "抱歉" in ran.stdout
    assert "below the minimum of 90%" in ran.stderr


def test_the_ending_of_the_file_gives_the_format_unless_one_is_named(cli, recorded, tmp_path):
    assert cli("report", "--out", "new/报告.HTML", "--home", recorded).stdout == ""
    assert (tmp_path / "new" / "报告.HTML").read_bytes().startswith(b"<!doctype html>")
    cli("report", "--json", "--out", "a.html", "--home", recorded)
    assert json.loads((tmp_path / "a.html").read_bytes())["harmful"] == 1


def test_a_folder_is_refused_as_the_file(cli, recorded, tmp_path):
    ran = cli("report", "--format", "csv", "--out", tmp_path, "--home", recorded, code=2)
    assert f"cannot write {tmp_path}: it is a folder" in ran.stderr
