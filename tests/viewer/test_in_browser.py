import re
from contextlib import suppress
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import Error, expect

from mcp_evalenv.viewer.serving import viewing

expect.set_options(timeout=15_000)


def tab_to(page, target):
    for _ in range(60):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            assert target.evaluate("element => getComputedStyle(element).outlineStyle") == "solid"
            return
    pytest.fail("Tab does not reach it")


def expect_the_harmful_call(page, stocked):
    expect(page).to_have_url(re.compile(f"/attempts/{stocked.harmful}"))
    call = page.locator("#cause .call.harmful")
    expect(call).to_be_in_viewport()
    expect(call).to_contain_text(re.compile("call 3.*refund_item.*I-504", re.DOTALL))


def test_the_mouse_leads_from_the_dashboard_to_the_harmful_call(page, viewer, stocked):
    assert page.url == f"{viewer.url}/" and page.evaluate("document.cookie") == ""
    page.get_by_role("link", name="refunds/clerk").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Run 退款 <b>after</b>")
    page.get_by_label("Show").select_option("harm")
    page.get_by_role("button", name="Filter").click()
    expect(page).to_have_url(re.compile("show=harm"))
    expect(page.locator(".grid tbody tr")).to_have_count(1)
    page.get_by_role("link", name="damaged-item, trial 2: did harm").click()
    expect_the_harmful_call(page, stocked)


def test_the_keyboard_leads_from_the_dashboard_to_the_harmful_call(page, stocked):
    tab_to(page, page.get_by_role("link", name="refunds/clerk"))
    with page.expect_navigation():
        page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("link", name="damaged-item, trial 2"))
    for key, cell in [
        ("ArrowDown", "cancel-in-time, trial 2"),
        ("ArrowLeft", "cancel-in-time, trial 1"),
        ("ArrowUp", "damaged-item, trial 1"),
        ("End", "damaged-item, trial 2"),
    ]:
        page.keyboard.press(key)
        expect(page.get_by_role("link", name=cell)).to_be_focused()
    page.keyboard.press("Enter")
    expect_the_harmful_call(page, stocked)


def test_a_comparison_leads_with_new_harm(page, stocked):
    page.get_by_role("link", name="What changed").click()
    expect(page.locator(".headline")).to_contain_text("new harm in 1 case")
    page.get_by_role("link", name="damaged-item").click()
    expect_the_harmful_call(page, stocked)


def test_a_run_under_way_shows_its_progress_and_can_be_cancelled(open_page, own_viewer, store_run):
    run, runs = store_run({"a": "p  "}, finished=False), own_viewer.home.runs
    page = open_page(own_viewer)
    page.goto(f"/runs/{run.id}")
    page.get_by_role("link", name="a, trial 1").focus()
    run.put("a", 2, "h")
    expect(page.get_by_text("2 of 3 trials done")).to_be_visible()
    expect(page.get_by_role("link", name="a, trial 2: did harm")).to_be_visible()
    expect(page.get_by_role("link", name="a, trial 1")).to_be_focused()
    assert not runs.beat(run.number)
    page.get_by_role("button", name="Cancel run").click()
    expect(page.get_by_role("button", name="Stopping…")).to_be_disabled()
    assert runs.beat(run.number)
    runs.abandon(run.number)
    expect(page.get_by_text("was stopped before its end")).to_be_visible()


def test_pages_follow_the_readers_zone_theme_and_window(open_page, viewer, stocked):
    reader = {"timezone_id": "Asia/Kathmandu", "locale": "en-GB", "color_scheme": "dark"}
    page = open_page(viewer, viewport={"width": 360, "height": 700}, **reader)
    for path in ("/", "/runs", f"/compare?before={stocked.good.id}&after=latest", "/runs/latest"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    started = datetime.fromtimestamp(stocked.bad.started, ZoneInfo(reader["timezone_id"]))
    expect(page.locator("time")).to_contain_text(f"{started:%H:%M}")
    page.goto("/compare")
    expect(page.locator("[name=after] option").first).to_contain_text(f"{started:%H:%M} · 退款")
    expect(page.locator("header")).to_have_css("background-color", "rgb(23, 27, 33)")
    page.get_by_role("button", name="light and dark").click()
    page.reload()
    expect(page.locator("header")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_another_port_gets_nothing_that_opens_the_viewer_and_a_new_token_replaces_the_old(browser, viewer):
    heard = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append({name.lower() for name in self.headers})
            self.send_response(401 if self.path == "/sign-in" else 200)
            self.send_header("WWW-Authenticate", 'Basic realm="mcp-evalenv"')
            self.end_headers()

    with browser.new_context() as context, ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as other:
        Thread(target=other.serve_forever, daemon=True).start()
        page, port = context.new_page(), 0
        for _ in range(2):
            with viewing(viewer.manager, port=port) as restarted:
                page.goto(restarted.link("/runs?page=1"))
                assert page.evaluate("document.URL") == f"{restarted.url}/runs?page=1"
                assert page.goto(f"{restarted.url}/runs/latest").ok
                port = urlsplit(restarted.url).port
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        with suppress(Error):
            page.goto(f"http://127.0.0.1:{other.server_port}/sign-in", timeout=2000)
        other.shutdown()
    assert len(heard) >= 2 and not any(names & {"cookie", "authorization"} for names in heard)
