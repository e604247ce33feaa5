"""Real servers for tests, and the official client for each transport."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path


def serve_command(*args):
    return [sys.executable, "-m", "mcp_evalenv", "serve", *map(str, args)]


class HttpServer:
    def __init__(self, process, url, log):
        self.process, self.url, self._log = process, url, log

    @property
    def stderr(self):
        return self._log.read_text()


@contextmanager
def http_server(home, *args, env=None, under=()):
    """A `serve --http` process on a free port. It must stop when asked, and must never have shown a traceback.

    `env` has further variables, and `under` is a command that runs it.
    """
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "stderr")
        command = [*under, *serve_command("--http", "--port", 0, "--json", "--home", home, *args)]
        env = os.environ | (env or {})
        with (
            log.open("w") as stderr,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=env) as process,
        ):
            try:
                line = process.stdout.readline()
                assert line, log.read_text()
                yield HttpServer(process, json.loads(line)["local_url"], log)
                process.send_signal(signal.SIGTERM)
                process.wait(30)
            finally:
                process.kill()
        assert "Traceback" not in log.read_text(), log.read_text()


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@asynccontextmanager
async def http_client(url, token, transport="http", mode="auto"):
    """`transport` is `http`, `sse`, or `path` for the token in the URL. `mode` is `auto` or `legacy`."""
    import httpx2
    from mcp import Client
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    async with httpx2.AsyncClient(headers=bearer(token), timeout=60, trust_env=False) as http:
        if transport == "http":
            target = streamable_http_client(f"{url}/mcp", http_client=http)
        else:
            target = sse_client(f"{url}/sse", headers=bearer(token)) if transport == "sse" else f"{url}/t/{token}/mcp"
        async with Client(target, mode=mode) as client:
            yield client


def stdio_client(*serve_args, mode="auto", env=None):
    """The server gets none of this process's variables but those in `env`, so pass `--home`."""
    from mcp import Client, StdioServerParameters

    command, *args = serve_command(*serve_args)
    return Client(StdioServerParameters(command=command, args=args, env=env), mode=mode)
