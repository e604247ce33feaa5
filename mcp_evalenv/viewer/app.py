"""Joins the pages, and turns whatever goes wrong into a page that says so."""

import logging
import threading
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from mcp_evalenv.errors import EvalEnvError, NotFound, StoreError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.viewer.pages import (
    agent_form,
    agents,
    attempt,
    comparison,
    dashboard,
    environments,
    files,
    launch,
    new_environment,
    play,
    review,
    run,
)
from mcp_evalenv.viewer.rendering import problem

# A fixed path under /runs or /environments must come before the one with an {id}.
_PAGES = (
    dashboard,
    launch,
    run,
    comparison,
    attempt,
    new_environment,
    environments,
    files,
    agents,
    agent_form,
    play,
    review,
)


def viewer_app(manager: AttemptManager) -> Starlette:
    """Open to all. `serving` puts `ViewerAuth` in front."""
    assets = Mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app = Starlette(
        routes=[*(route for pages in _PAGES for route in pages.routes), assets],
        exception_handlers={HTTPException: _refused, EvalEnvError: _explained, Exception: _broke},
    )
    app.state.manager, app.state.shared, app.state.lock = manager, {}, threading.RLock()
    return app


def _refused(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = "There is no such page.\nCheck the address." if error.detail == "Not Found" else error.detail
    response = problem(request, error.status_code, message)
    response.headers.update(error.headers or {})
    return response


def _explained(request: Request, error: Exception) -> Response:
    status = 404 if isinstance(error, NotFound) else 500 if isinstance(error, StoreError) else 400
    return problem(request, status, str(error))


def _broke(request: Request, error: Exception) -> Response:
    logging.getLogger(__name__).debug("a page broke", exc_info=error)
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    return problem(request, 500, f"The viewer broke: {cause:.300}\nThis says nothing of the agent.")
