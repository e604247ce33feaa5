"""Real servers for tests, and the official client for each transport."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

ADMIN_TOKEN = "the-operator-token-of-these-tests"
ADMIN_ENV = {"EVALENV_ADMIN_TOKEN": ADMIN_TOKEN}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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
async def http_client(url, token, transport="http", mode="auto", verify=True):
    """`transport` is `http`, `sse`, or `path` for the token in the URL. `mode` is `auto` or `legacy`."""
    import httpx2
    from mcp import Client
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    async with httpx2.AsyncClient(headers=bearer(token), timeout=60, trust_env=False, verify=verify) as http:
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


class Relay:
    """Passes TCP on to a server on loopback, and loses the replies to those requests that `loses(bytes)` picks."""

    def __init__(self, to, loses=lambda _: False):
        self.loses, self._port = loses, int(to.rpartition(":")[2])

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()

    async def _relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        losing = False

        async def up():
            nonlocal losing
            while data := await from_client.read(65536):
                losing = losing or self.loses(data)
                to_server.write(data)
            to_server.close()

        sending = asyncio.create_task(up())
        try:
            while (data := await from_server.read(65536)) and not losing:
                to_client.write(data)
        except (ConnectionError, asyncio.CancelledError):
            pass
        finally:
            sending.cancel()
            to_client.close()
            to_server.close()
