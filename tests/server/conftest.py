from pathlib import Path

import httpx2
import pytest

from mcp_evalenv.runtime.manager import AttemptManager
from support.servers import bearer, http_server


class Bank:
    """The test environment in one home."""

    folder = Path(__file__).parent / "bank"

    def __init__(self, home):
        self.home, self.manager = home, AttemptManager(home)

    def start(self, case="pay-thirty", ttl=None):
        return self.manager.start_by_hand(self.manager.load(self.folder), case, ttl)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def bank(tmp_path_factory):
    return Bank(tmp_path_factory.mktemp("served") / "home")


@pytest.fixture
def own_bank(home):
    """In the test's own home, which the `cli` fixture uses too."""
    return Bank(home)


@pytest.fixture(scope="session")
def server(bank):
    """One process for most tests. So each attempt is made after it started, and it has to survive them all."""
    with http_server(bank.home) as running:
        yield running
        assert running.process.poll() is None
        assert "evt_" not in running.stderr


@pytest.fixture
def attempt(bank):
    return bank.start()


@pytest.fixture
def anonymous(server):
    with httpx2.Client(base_url=server.url, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def http(server, attempt):
    """A plain HTTP client that holds the attempt's token."""
    with httpx2.Client(base_url=server.url, headers=bearer(attempt.token), timeout=60, trust_env=False) as client:
        yield client
