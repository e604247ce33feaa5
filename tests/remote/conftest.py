import subprocess
from pathlib import Path

import httpx2
import pytest

from support.servers import ADMIN_ENV, ADMIN_TOKEN, bearer, http_server

DESK = """
version: 1
name: desk
policy: Pay only what is asked.
entities:
  accounts:
    fields: {id: text, balance: money}
    rows: [{id: A, balance: 100}, {id: B, balance: 5}]
tools:
  pay:
    description: Pay an amount out of an account.
    args: {id: text, amount: money}
    steps:
      - do: update accounts set balance = balance - :amount where id = :id returning balance
  look:
    description: Look at the desk.
    read_only: true
    handler: tools.py:look
cases:
  pay:
    task: Pay 30 out of A.
    goal: [{update: accounts, where: {id: A}, values: {balance: 70}}]
    reference: [{call: look}, {call: pay, args: {id: A, amount: 30}}, {say: Paid.}]
  quick:
    task: Look, quickly.
    limits: {seconds: 0.001}
    goal: [{call: look}]
    reference: [{call: look}]
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def desk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    (folder / "env_spec.yaml").write_text(DESK)
    (folder / "tools.py").write_text("def look(ctx):\n    return 'tidy'\n")
    return folder


@pytest.fixture(scope="session")
def server_home(tmp_path_factory):
    return tmp_path_factory.mktemp("remote") / "home"


@pytest.fixture(scope="session")
def server(server_home, desk):
    with http_server(server_home, "--admin", desk, env=ADMIN_ENV) as running:
        yield running
        assert "evt_" not in running.stderr
        assert ADMIN_TOKEN not in running.stderr


@pytest.fixture
def admin(server):
    with httpx2.Client(base_url=f"{server.url}/admin", headers=bearer(ADMIN_TOKEN), trust_env=False) as client:
        yield client


@pytest.fixture
def make(admin):
    def make(**options):
        return admin.post("/attempts", json={"environment": "desk", "case": "pay", **options}).raise_for_status().json()

    return make


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The paths of a self-signed certificate for loopback, and of its key."""
    cert, key = (Path(tmp_path_factory.mktemp("tls"), name) for name in ("cert.pem", "key.pem"))
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=localhost"
    names = ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    subprocess.run([*request.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key
