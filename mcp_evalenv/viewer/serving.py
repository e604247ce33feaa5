"""Runs the viewer on a port of its own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import uvicorn

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.manager import Harness
from mcp_evalenv.server.listening import listen, local_url
from mcp_evalenv.viewer.app import viewer_app
from mcp_evalenv.viewer.guard import Guard, new_token

_STOP_SECONDS = 3


class Viewer(NamedTuple):
    url: str
    token: str

    def link(self, path: str = "/") -> str:
        """Lets a browser in."""
        return f"{self.url}{path}{'&' if '?' in path else '?'}token={self.token}"


@contextmanager
def viewing(harness: Harness, host: str = "127.0.0.1", port: int = 0) -> Iterator[Viewer]:
    """Serves from a thread, and leaves signals to the caller. Port 0 takes a free one."""
    with listen(host, port) as listener:
        port, token = listener.getsockname()[1], new_token()
        config = uvicorn.Config(
            Guard(viewer_app(harness), token, host, port),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            access_log=False,  # The first link holds the token.
            proxy_headers=False,
            server_header=False,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), name="viewer", daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.005)
                if not thread.is_alive():
                    raise EvalEnvError(f"the viewer could not start on {host}:{port}")
            yield Viewer(local_url(listener, host), token)
        finally:
            server.should_exit = True
            thread.join(_STOP_SECONDS)
