import json
import signal
import subprocess
import sys

import httpx2
import pytest


@pytest.fixture
def visitor(viewer):
    """Has neither the token nor the cookie."""
    with httpx2.Client(base_url=viewer.url, trust_env=False) as client:
        yield client


@pytest.fixture
def member(visitor, viewer):
    visitor.get(viewer.link())
    return visitor


@pytest.mark.parametrize("path", ["/", "/api", "/runs/latest", "/api/runs/latest", "/attempts/latest", "/?token=é"])
def test_nothing_is_shown_without_the_token(visitor, stocked, path):
    answer = visitor.get(path)
    assert answer.status_code == 401
    assert "mcp-evalenv view" in answer.text
    assert stocked.bad.id not in answer.text and "set-cookie" not in answer.headers


def test_the_link_is_exchanged_for_a_cookie_and_leaves_the_address(visitor, viewer):
    answer = visitor.get(viewer.link("/runs/latest?show=harm"))
    assert (answer.status_code, answer.headers["location"]) == (303, "/runs/latest?show=harm")
    cookie = answer.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and viewer.token not in cookie
    assert viewer.token not in visitor.get("/runs/latest").raise_for_status().text


def test_the_link_leads_only_to_the_viewer(visitor, viewer):
    assert visitor.get(viewer.link("//elsewhere.test/")).headers["location"] == "/elsewhere.test/"


def test_a_workers_token_opens_nothing_and_no_worker_route_is_served(own_viewer):
    attempt = own_viewer.manager.start_by_hand(own_viewer.manager.load("refunds"), "damaged-item")
    as_worker = {"Authorization": f"Bearer {attempt.token}"}
    assert own_viewer.http.get(f"/api/attempts/{attempt.id}", headers=as_worker).status_code == 401
    assert own_viewer.http.get(f"/?token={attempt.token}", headers=as_worker).status_code == 401
    for path in ("/mcp", f"/t/{attempt.token}/mcp", f"/attempts/{attempt.id}/tools/get_order"):
        assert own_viewer.http.post(path, json={}).status_code == 404


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9", 200), ("[::1]:9", 200), ("rebound.test", 421), ("127.0.0.1.test", 421), ("[", 421)],
)
def test_only_this_machines_names_are_answered(viewer, host, status):
    assert viewer.http.get("/api/runs", headers={"Host": host}).status_code == status


@pytest.mark.parametrize("origin", [None, "null", "http://elsewhere.test", "http://127.0.0.1:9", "http://127.0.0.1"])
def test_a_post_from_another_site_or_port_is_refused(member, viewer, origin):
    assert member.post("/runs/latest/cancel", headers={"Origin": origin} if origin else {}).status_code == 403
    assert member.post("/runs/latest/cancel", headers={"Origin": viewer.url}).status_code == 303


@pytest.mark.parametrize("path", ["/", "/api", "/nowhere", "/static/viewer.js"])
def test_every_answer_forbids_inline_and_outside_content(viewer, path):
    policy = viewer.http.get(path).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "script-src 'self';" in policy and "unsafe" not in policy


def test_the_open_assets_lead_to_no_other_file(visitor):
    assert visitor.get("/static/viewer.css").status_code == 200
    assert visitor.get("/static/%2e%2e/guard.py").status_code == 404


def test_an_overlong_form_is_refused(viewer):
    assert viewer.http.post("/api/runs/latest/cancel", data={"a": "x" * 100_000}).status_code == 413


def test_the_command_prints_its_token_once_makes_no_home_and_stops_cleanly(home):
    command = [sys.executable, "-m", "mcp_evalenv", "view", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = json.loads(process.stdout.readline())
            answer = httpx2.get(address["link"], follow_redirects=True, trust_env=False, timeout=60)
        finally:
            process.send_signal(signal.SIGINT)
        rest = "".join(process.communicate(timeout=30))
    assert address["url"].startswith("http://127.0.0.1:")
    assert "No runs yet" in answer.text and "mcp-evalenv run refunds" in answer.text
    assert process.returncode == 0 and address["token"] not in rest and not home.exists()
