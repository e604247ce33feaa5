import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from mcp_evalenv.runner.named_agents import project_agents

PROJECT = """\
# Our agents.
agents:
  baseline: reference  # the ceiling
  # The one we ship.
  ours:
    use: "command:python agent.py"  # from the root
    # Two at once, for the rate limit.
    concurrency: 2
    options: {a: 1, b: false, c: {}}
  hasty: {use: ours, timeout: 5}
# The end.
"""
KEY = "sk-proj-Abc123def456ghi789"


@pytest.fixture
def project(own_viewer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def form(name):
        return own_viewer.json(f"/agents/edit?name={name}")

    def post(fields, status=200, verb="save"):
        answer = own_viewer.http.post(f"/api/agents/{verb}", data=fields)
        assert answer.status_code == status, answer.text
        return answer.text

    return SimpleNamespace(file=tmp_path / "evalenv.yaml", form=form, post=post)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_only_what_changed_is_written(project, line_end):
    project.file.write_text(PROJECT, newline=line_end)
    for name in ("baseline", "ours", "hasty"):
        project.post(project.form(name))
    assert project.file.read_text() == PROJECT
    changes = {"argument": "python new.py", "variables": "OUR_KEY", "settings": "concurrency: 3\noptions: {b: false}"}
    project.post(project.form("ours") | changes)
    project.post(project.form("hasty"), verb="remove")
    project.post({"name": "客服", "kind": "chat", "argument": "{{env.BOT_URL}}", "key_variable": "BOT_KEY"})
    added = '    env: [OUR_KEY]\n  客服:\n    use: "chat:{{env.BOT_URL}}"\n    options:\n      api_key_env: BOT_KEY\n'
    expected = PROJECT.replace("agent.py", "new.py").replace(": 2", ": 3").replace("a: 1, b: false, c: {}", "b: false")
    expected = expected.replace("  hasty: {use: ours, timeout: 5}\n", added)
    assert project.file.read_bytes().decode() == expected.replace("\n", line_end)


@pytest.mark.parametrize("text", [None, "# Ours.\nversion: 1\n", "agents: {}\n", '{"agents": {}}'])
def test_the_first_agent_is_added_and_the_last_removed(project, text):
    if text:
        project.file.write_text(text)
    for name in ("one", "two"):
        project.post({"name": name, "kind": "null"})
        assert {name: agent.settings.use for name, agent in project_agents().items()} == {name: "null"}
        project.post(project.form(name), verb="remove")
        assert project_agents() == {}


def test_a_mistake_or_an_edit_made_elsewhere_changes_nothing(project):
    project.post({"name": "claude", "kind": "null"}, 400)
    assert not project.file.exists()
    project.file.write_text(PROJECT)
    opened = project.form("ours")
    assert "Did you mean concurrency" in project.post(opened | {"settings": "concurency: 2"}, 400)
    assert "hasty" in project.post(opened, 400, "remove")
    for settings in ("a: [", "- a", "options: 3"):
        project.post(opened | {"settings": settings}, 400)
    project.post({"name": "ours", "kind": "null"}, 409)
    assert project.file.read_text() == PROJECT
    project.file.write_text(theirs := PROJECT.replace(": 2", ": 9"))
    for verb in ("save", "remove"):
        project.post(opened, 409, verb)
    assert project.file.read_text() == theirs


def test_a_key_cannot_be_typed_in(project, monkeypatch):
    monkeypatch.setenv("OUR_TOKEN", "plainwords")
    for fields in [
        {"key_variable": "plainwords"},
        {"variables": f"OUR_KEY={KEY}"},
        {"argument": f"python agent.py {KEY}"},
        {"argument": "python agent.py plainwords"},
        {"argument": "python agent.py --api-key hunter2"},
        {"argument": "env OUR_API_KEY=hunter2 python agent.py"},
        {"kind": "chat", "argument": "http://me:hunter2@localhost/v1"},
        {"kind": "chat", "argument": "http://localhost/v1?token=hunter2"},
        {"settings": "options: {headers: {X-Api-Key: hunter2}}"},
        {"settings": "options: {headers: {X-Auth: Token hunter2}}"},
        {"settings": "options: {headers: {X-Api-Key: 123456789012}}"},
        {"settings": f"options: {{a: {KEY}"},
        {"name": KEY},
    ]:
        refusal = project.post({"name": "ours", "kind": "command", "argument": "python agent.py"} | fields, 400)
        assert not any(key in refusal for key in (KEY, "plainwords", "hunter2"))
        assert not project.file.exists()
    options = {"headers": {"Authorization": "Bearer {{env.BOT_KEY}}"}, "start": {"keep": {"token": ".token"}}}
    project.post({"name": "bot", "kind": "chat", "argument": "http", "settings": json.dumps({"options": options})})
    assert project_agents()["bot"].settings.options == options


def test_a_key_in_the_file_is_kept_and_not_shown(project, own_viewer):
    options = {"headers": {"Authorization": "Basic hunter2"}}
    ours = {"use": f"command:python agent.py plainwords --key {KEY}", "options": options, "env": ["lower-secret"]}
    project.file.write_text(json.dumps({"agents": {"ours": ours}}))
    for path in ("/agents", "/agents/edit?name=ours", "/api/agents/edit?name=ours"):
        assert not any(key in own_viewer.html(path) for key in (KEY, "plainwords", "hunter2", "lower-secret"))
    opened = project.form("ours")
    project.post(opened | {"argument": opened["argument"].replace("agent.py", "new.py")})
    assert json.loads(project.file.read_text())["agents"]["ours"] == ours | {"use": ours["use"].replace("agent", "new")}


def test_a_project_file_that_leads_elsewhere_is_not_written(project, tmp_path_factory):
    (other := tmp_path_factory.mktemp("other") / "agents.yaml").write_text(PROJECT)
    project.file.symlink_to(other)
    project.post({"name": "new", "kind": "null"}, 403)
    assert other.read_text() == PROJECT


class Bot(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {KEY}" else 401)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "bot"}]}')


@pytest.fixture
def bot():
    with HTTPServer(("127.0.0.1", 0), Bot) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_a_chat_target_is_added_tested_and_removed_in_a_browser(project, own_viewer, open_page, bot, monkeypatch):
    monkeypatch.setenv("BOT_KEY", KEY)
    project.file.write_text(PROJECT)
    page = open_page(own_viewer)
    page.goto("/agents")
    page.get_by_role("link", name="Add a chat target").click()
    page.locator("[name=name]").fill("mine")
    page.get_by_label("Address").fill(bot)
    page.get_by_label("The variable that holds its key").fill("BOT_KEY")
    page.get_by_role("button", name="Save and test").click()
    page.locator(".badge.reachable").wait_for(timeout=90_000)
    assert page.get_by_text("No message was sent").count() == 1 and not page.locator(".badge.passed").count()
    assert KEY not in page.content() + project.file.read_text()
    assert [agent["name"] for agent in own_viewer.json("/agents")["agents"] if agent["health"]] == ["mine"]
    page.get_by_role("link", name="Edit mine").click()
    page.wait_for_load_state()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Remove").click()
    page.wait_for_url("**/agents")
    assert project.file.read_text() == PROJECT
