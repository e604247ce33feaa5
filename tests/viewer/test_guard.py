import json
import signal
import subprocess
import sys

import httpx2
import pytest


@pytest.fixture
def visitor(viewer):
    """Has no token."""
    with httpx2.Client(base_url=viewer.url, trust_env=False) as client:
        yield client


@pytest.fixture
def member(visitor, viewer):
    visitor.auth = ("viewer", viewer.token)
    return visitor


@pytest.mark.parametrize("path", ["/", "/api", "/runs/latest", "/api/runs/latest", "/attempts/latest", "/?token=é"])
def test_nothing_is_shown_without_the_token(visitor, stocked, path):
    answer = visitor.get(path)
    assert answer.status_code == 401
    assert "mcp-evalenv view" in answer.text
    assert stocked.bad.id not in answer.text and "set-cookie" not in answer.headers


def test_the_link_signs_a_browser_in_and_leaves_the_address(visitor, viewer):
    answer = visitor.get(viewer.link("/runs/latest?show=harm"))
    sign_in = httpx2.URL(answer.headers["location"])
    assert visitor.get(sign_in.raw_path.decode()).headers["www-authenticate"].startswith("Basic ")
    assert visitor.get(sign_in).headers["location"] == f"{viewer.url}/runs/latest?show=harm"
    assert not visitor.cookies
    assert visitor.get("/runs", auth=("viewer", "wrong")).status_code == 401


def test_signing_in_leads_only_to_the_viewer(member, viewer):
    for target in ("//elsewhere.test/", "@elsewhere.test/", ".elsewhere.test/"):
        assert member.get("/sign-in", params={"to": target}).headers["location"].startswith(f"{viewer.url}/")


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
            answer = httpx2.get(address["url"], auth=("viewer", address["token"]), trust_env=False, timeout=60)
        finally:
            process.send_signal(signal.SIGINT)
        rest = "".join(process.communicate(timeout=30))
    assert address["url"].startswith("http://127.0.0.1:")
    assert "No runs yet" in answer.text and "mcp-evalenv run refunds" in answer.text
    assert process.returncode == 0 and address["token"] not in rest and not home.exists()
