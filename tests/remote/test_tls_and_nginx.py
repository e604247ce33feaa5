import asyncio
import json
import os
import re
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager

import httpx2
import pytest
from mcp import MCPError

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runner.run import RunOptions, run_async
from mcp_evalenv.runner.runspec import read_runspec
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.admin.routes import Admin
from mcp_evalenv.server.http import HttpOptions, serving
from mcp_evalenv.server.listening import tls_context
from mcp_evalenv.server.proxy import RemoteToolbox
from support.paths import REPO, outside_program
from support.scripted_model import ScriptedModel, call
from support.servers import ADMIN_ENV, ADMIN_TOKEN, bearer, free_port, http_client, http_server

PAY = {"id": "A", "amount": 10}
NEW = {"environment": "desk", "case": "pay"}


@contextmanager
def nginx(folder, port, upstream, certificate):
    """Runs the configuration that the docs give."""
    [block] = re.findall(r"```nginx\n(.*?)```", (REPO / "docs/reference/remote.md").read_text(), re.DOTALL)
    own = {
        "listen 443": f"listen 127.0.0.1:{port}",
        "http://127.0.0.1:8700/": upstream,
        "/etc/ssl/evals/cert.pem": certificate[0],
        "/etc/ssl/evals/key.pem": certificate[1],
    }
    for documented, value in own.items():
        assert documented in block
        block = block.replace(documented, str(value))
    spools = "".join(f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi"))
    frame = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {spools} {block} }}"
    (folder / "nginx.conf").write_text(("user root; " if os.geteuid() == 0 else "") + frame)
    with subprocess.Popen([outside_program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            while True:
                assert process.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.02)
            yield
        finally:
            process.kill()


@pytest.fixture
def trusting(monkeypatch, certificate):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    monkeypatch.setenv("EVALENV_ADMIN_TOKEN", ADMIN_TOKEN)
    monkeypatch.setenv("no_proxy", "*")
    return ssl.create_default_context(cafile=certificate[0])


@pytest.mark.anyio
@pytest.mark.parametrize("slash", ["/", ""], ids=["stripped", "kept"])
async def test_every_transport_works_behind_nginx_under_a_prefix(tmp_path, desk, certificate, trusting, slash):
    manager, port = AttemptManager(tmp_path / "served"), free_port()
    public = f"https://localhost:{port}/env"
    options = HttpOptions(public_url=public, admin=Admin(ADMIN_TOKEN, {"desk": manager.load(desk)}))
    async with serving(manager, options=options) as url, httpx2.AsyncClient(verify=trusting, trust_env=False) as http:
        with nginx(tmp_path, port, url + slash, certificate):
            made = (await http.post(f"{public}/admin/attempts", json=NEW, headers=bearer(ADMIN_TOKEN))).json()
            assert made["sse_url"] == f"{public}/sse"
            for transport, balance in [("sse", 90), ("http", 80), ("path", 70)]:
                async with http_client(made["url"], made["token"], transport, verify=trusting) as client:
                    assert json.loads((await client.call_tool("pay", PAY)).content[0].text) == {"balance": balance}
            spec = {"environments": [str(desk)], "agents": ["reference"], "cases": ["pay"], "server": {"url": public}}
            run = await run_async(read_runspec(spec), RunOptions())
            assert [result.verdict for result in run.results] == ["passed"]


@pytest.mark.anyio
async def test_the_server_speaks_tls_itself(home, desk, certificate, trusting, monkeypatch):
    flags = ["--tls-cert", certificate[0], "--tls-key", certificate[1], "--admin", desk, "--grace", 0.2]
    limits = ["--max-request-bytes", 2000, "--allow-host", "inner.test"]
    with http_server(home, *flags, *limits, env=ADMIN_ENV) as server:
        async with httpx2.AsyncClient(base_url=server.url, verify=trusting, trust_env=False) as http:
            made = (await http.post("/admin/attempts", json=NEW, headers=bearer(ADMIN_TOKEN))).json()
            assert (await http.get("/healthz", headers={"Host": "inner.test"})).is_success
        assert made["url"] == server.url
        assert server.url.startswith("https://")
        async with http_client(server.url, made["token"], "sse", verify=trusting) as client:
            assert not (await client.call_tool("pay", PAY)).is_error
        reply = await RemoteToolbox(server.url, made["token"]).call_tool("pay", {"id": "A" * 2000})
        assert json.loads(reply.content[0].text)["error"]["code"] == "too_large"
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(MCPError, match="not trusted"):
            await asyncio.to_thread(RemoteToolbox(server.url, made["token"]).greet)


@pytest.mark.anyio
async def test_a_model_agent_trusts_what_the_run_trusts(tmp_path, desk, certificate, trusting, monkeypatch):
    async def result_at(server):
        spec = {"environments": [str(desk)], "agents": ["model:openai:m"], "cases": ["pay"], "retries": 0}
        return (await run_async(read_runspec(spec | {"server": server}), RunOptions())).results[0]

    manager = AttemptManager(tmp_path / "served")
    admin = Admin(ADMIN_TOKEN, {"desk": manager.load(desk)})
    with ScriptedModel([call("pay", id="A", amount=30), "Paid."]) as model:
        model.point_here(monkeypatch)
        async with serving(manager, options=HttpOptions(tls=tls_context(*map(str, certificate)), admin=admin)) as url:
            assert (await result_at({"url": url})).verdict == "passed"
            astray = await result_at({"url": url, "public_url": model.url.replace("http", "https")})
    assert astray.verdict == "errored"
    assert "cannot be reached" in astray.error


def test_unusable_tls_files_are_explained(certificate, tmp_path):
    cert, key = certificate
    other, locked = tmp_path / "other.pem", tmp_path / "locked.pem"
    subprocess.run(["openssl", "ecparam", "-name", "prime256v1", "-genkey", "-out", other], check=True)
    subprocess.run(["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:test", "-out", locked], check=True)
    for files, message in [
        ((cert, tmp_path / "missing"), "cannot read .*missing"),
        ((key, cert), "both as PEM"),
        ((cert, other), "another certificate's"),
        ((cert, locked), "is encrypted"),
    ]:
        with pytest.raises(EvalEnvError, match=message):
            tls_context(*map(str, files))
