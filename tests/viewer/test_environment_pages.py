import html
import time
from urllib.parse import quote

import pytest

import mcp_evalenv
from support.browser import running_viewer

SPEC = """
version: 1
name: <i>前台</i>
entities: {notes: {fields: {id: id, text: text}}}
tools: {ping: {description: Pings., handler: "tools.py:ping"}}
cases:
  one: {task: Ping., files: ["<b>发票.html"], goal: [{call: ping}], reference: [{call: ping}]}
"""
HANDLER = "import os, pathlib\npathlib.Path(os.environ['IMPORTED']).touch()\ndef ping(ctx):\n    return 'pong'\n"


@pytest.fixture
def desk(write_env, own_viewer, tmp_path, monkeypatch):
    """The folder, and its page."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMPORTED", str(tmp_path / "imported"))
    folder = write_env(SPEC, {"tools.py": HANDLER, "<b>发票.html": "<script>x</script>", ".env": "private"})
    return folder, f"/environments/{own_viewer.json('/environments')['environments'][0]['id']}"


def test_looking_imports_no_handler_and_stores_nothing(desk, own_viewer, tmp_path, home):
    listed = own_viewer.json("/environments")["environments"]
    assert (listed[0]["name"], listed[0]["origin"]) == ("<i>前台</i>", "working folder")
    assert {"refunds", "payables"} <= {each["id"] for each in listed}
    data = own_viewer.json(desk[1])
    assert [data[part][0].get("name", "") for part in ("entities", "tools")] == ["notes", "ping"]
    for path in ("/environments", desk[1], "/launch"):
        assert "<i>" not in own_viewer.html(path)
    assert not (tmp_path / "imported").exists()
    assert not home.exists()


def test_only_the_specs_own_files_are_served_and_never_as_pages(desk, own_viewer):
    folder, path = desk
    name = quote("<b>发票.html")
    assert "<script>x</script>" in html.unescape(text := own_viewer.html(f"{path}/file?path={name}"))
    assert "<script>x" not in text
    answer = own_viewer.http.get(f"{path}/download?path={name}")
    assert (answer.text, answer.headers["content-type"]) == ("<script>x</script>", "application/octet-stream")
    assert answer.headers["content-disposition"].startswith("attachment")
    for other in (".env", f"../{folder.name}/.env", str(folder / ".env"), ""):
        for how in ("file", "download"):
            own_viewer.html(f"{path}/{how}?path={quote(other)}", 404)


def test_a_broken_spec_is_listed_with_its_mistake(desk, own_viewer):
    (desk[0] / "env_spec.yaml").write_text("version: 1\nname: [")
    assert "env_spec.yaml:" in own_viewer.json(desk[1])["problem"]
    assert "has mistakes" in own_viewer.html("/environments")
    assert "Run the check" in own_viewer.html(desk[1])


def test_the_home_keeps_a_version_whose_folder_has_changed(desk, own_viewer, home):
    mcp_evalenv.load(desk[0], home)
    assert own_viewer.json("/environments")["pinned"] == []
    (desk[0] / "env_spec.yaml").write_text(SPEC.replace("Ping.", "Pong."))
    (kept,) = own_viewer.json("/environments")["pinned"]
    data = own_viewer.json(f"/environments/{kept['id']}")
    assert data["cases"][0]["task"] == "Ping."
    assert {file["path"] for file in data["files"]} == {"env_spec.yaml", "tools.py", "<b>发票.html"}
    assert own_viewer.http.post(f"/environments/{kept['id']}/check").status_code == 404


def test_a_check_runs_aside_and_is_kept_until_a_file_changes(desk, own_viewer, home):
    folder, path = desk
    (folder / "env_spec.yaml").write_text(SPEC.replace("Pings.,", "Pings., input_schema: {type: object, requird: []},"))
    own_viewer.http.post(f"{path}/check")
    assert own_viewer.json(path)["check"]["status"] == "running"
    deadline = time.monotonic() + 90
    while own_viewer.json(path)["check"]["status"] == "running" and time.monotonic() < deadline:
        time.sleep(0.2)
    with running_viewer(home) as later:
        assert later.json(path)["check"]["status"] == "proven"
        assert "1 of 1 case proven" in later.html(path)
        assert "JSON Schema has no keyword requird" in later.html(path)
        (folder / "tools.py").write_text(HANDLER + "# edited\n")
        assert later.json(path)["check"]["status"] == "unchecked"
