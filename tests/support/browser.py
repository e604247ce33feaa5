"""A running viewer, and real Chromium to look at it with."""

import shutil
from contextlib import contextmanager

import httpx2

from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.viewer.serving import viewing
from support.paths import skip_for_want_of

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class RunningViewer:
    """`http` is a client that has the token."""

    def __init__(self, viewer, manager, http):
        self.url, self.token, self.link = viewer.url, viewer.token, viewer.link
        self.manager, self.home, self.http = manager, manager.home, http

    def json(self, path, status=200):
        """The twin of the page at this path."""
        answer = self.http.get(f"/api{path}".removesuffix("/"))
        assert answer.status_code == status, answer.text
        return answer.json()

    def html(self, path, status=200):
        answer = self.http.get(path)
        assert answer.status_code == status, answer.text
        return answer.text


@contextmanager
def running_viewer(home):
    manager = AttemptManager(home)
    with viewing(manager) as viewer:
        headers = {"Authorization": f"Bearer {viewer.token}"}
        with httpx2.Client(base_url=viewer.url, headers=headers, trust_env=False, timeout=60) as http:
            yield RunningViewer(viewer, manager, http)


@contextmanager
def chromium():
    """Playwright keeps an event loop running in this thread, so `asyncio.run` fails until this ends."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        skip_for_want_of("chromium on PATH: run tests/tools/chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@contextmanager
def watched_page(browser, viewer, **options):
    """A page that has been let in, on the dashboard. Any console error or outside request fails the test."""
    complaints = []

    def refuse(route):
        complaints.append(f"outside request: {route.request.url}")
        route.abort()

    with browser.new_context(base_url=viewer.url, **options) as context:
        context.route(lambda url: not url.startswith(f"{viewer.url}/"), refuse)
        context.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        context.on("weberror", lambda error: complaints.append(str(error.error)))
        page = context.new_page()
        page.goto(viewer.link())
        yield page
    assert not complaints
