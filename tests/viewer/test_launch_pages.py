import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

KEY = "sk-written-out-123456"
PATIENCE = 90_000


@pytest.fixture
def project(tmp_path, monkeypatch, own_viewer):
    agents = {
        "基线": "reference",
        "slow": {"use": f"command:{sys.executable} slow.py --key {KEY}"},
        "keyless": {"use": "null", "env": ["NOT_SET_ANYWHERE"]},
    }
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(90)\n")
    (tmp_path / "evalenv.yaml").write_text(json.dumps({"agents": agents}))
    monkeypatch.chdir(tmp_path)
    return own_viewer


def start(page, agent):
    page.goto("/launch")
    page.get_by_label("Environment").select_option("refunds")
    page.get_by_role("checkbox", name=agent).check()
    page.locator("[name=cases]").fill("cancel-in-time")
    page.get_by_role("button", name="Start the run").click()


def test_a_run_starts_from_the_form_and_is_cancelled_on_its_page(project, open_page):
    page = open_page(project)
    start(page, "slow")
    page.wait_for_url(re.compile("/runs/"), timeout=PATIENCE)
    (run,) = project.home.runs.newest()
    assert page.url.endswith(run.id)
    assert run.is_running
    page.get_by_role("button", name="Cancel run").click()
    page.locator(".badge.unfinished").first.wait_for(timeout=PATIENCE)
    assert not project.home.runs.find(run.id).is_running


def test_a_mistake_and_a_refusal_keep_what_was_typed(project, open_page):
    page = open_page(project)
    page.goto("/launch?environment=refunds&agent=keyless")
    typed = {"cases": "cancel-in-tim3", "runs": "3", "budget-usd": "2.5"}
    for name, value in typed.items():
        page.locator(f"[name={name}]").fill(value)
    page.get_by_role("button", name="Start the run").click()
    assert "Did you mean cancel-in-time?" in page.locator("[name=cases][aria-invalid]:focus + .bad").inner_text()
    page.locator("[name=cases]").fill("cancel")
    page.get_by_role("button", name="Start the run").click()
    assert "NOT_SET_ANYWHERE" in page.get_by_role("alert").inner_text(timeout=PATIENCE)
    assert project.home.runs.newest() == []
    page.get_by_role("link", name="Back to the form").click()
    assert {name: page.locator(f"[name={name}]").input_value() for name in typed} == typed | {"cases": "cancel"}
    assert page.get_by_role("checkbox", name="keyless").is_checked()


def test_a_broken_spec_is_blamed_and_not_the_case(project, tmp_path):
    (tmp_path / "env_spec.yaml").write_text("version: 1\nname: broken\ncases: {one: [}\n")
    (broken,) = [each["id"] for each in project.json("/launch")["environments"] if each["place"] != "bundled"]
    answer = project.http.post("/api/launch", data={"environment": broken, "agent": "null", "cases": "one"})
    while (state := project.json(answer.json()["location"]))["status"] == "starting":
        time.sleep(0.2)
    assert "env_spec.yaml:3" in str(state)


def test_a_form_sent_twice_starts_one_run_and_ctrl_c_says_that_it_stops(project):
    command = [sys.executable, "-m", "mcp_evalenv", "view", "--port", "0", "--json"]
    fields = {"environment": "refunds", "agent": "slow", "cases": "cancel-in-time", "once": "a"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = json.loads(process.stdout.readline())
            headers = {"Authorization": f"Bearer {address['token']}"}
            with httpx2.Client(base_url=address["url"], headers=headers, trust_env=False, timeout=60) as http:
                with ThreadPoolExecutor() as pool:
                    (launch,) = set(pool.map(lambda _: http.post("/launch", data=fields).headers["location"], "ab"))
                while (state := http.get(f"/api{launch}").json())["status"] == "starting":
                    time.sleep(0.2)
        finally:
            process.send_signal(signal.SIGINT)
        assert f"Run {state['run']} stops with the viewer" in process.communicate(timeout=60)[1]
    deadline = time.monotonic() + 60
    while project.home.runs.find(state["run"]).is_running:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_health_is_checked_on_request_and_shows_no_key(project, open_page):
    page = open_page(project)
    page.goto("/agents")
    assert page.get_by_text("not checked").count() == 3
    page.get_by_role("button", name="Check their health").click()
    page.get_by_text("unfit").wait_for(timeout=PATIENCE)
    health = {agent["name"]: agent["health"]["ok"] for agent in project.json("/agents")["agents"]}
    assert health == {"基线": True, "slow": True, "keyless": False}
    for path in ("/agents", "/api/agents", "/launch", "/api/launch"):
        assert KEY not in project.html(path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"agent": "command:true"}, "there is no agent"),
        ({"agent": []}, "no agent is chosen"),
        ({"environment": "."}, "there is no environment"),
        ({"runs": "0"}, "whole number above 0"),
        ({"budget-usd": "nan"}, "number above 0"),
        ({"cases": "--resume"}, "there is no case"),
    ],
)
def test_only_what_is_listed_can_be_started(project, home, fields, cause):
    answer = project.http.post("/api/launch", data={"environment": "refunds", "agent": "null"} | fields)
    assert cause in answer.json()["error"]["cause"]
    assert not home.exists()
