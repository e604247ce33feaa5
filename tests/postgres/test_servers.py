"""Each server here is a private cluster that the test started, also where it stands for a user's own."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.postgres.loaded import loaded_dump
from mcp_evalenv.postgres.server import URL_VARIABLE, PostgresServer
from support.paths import outside_program
from support.postgres import KINDS
from support.sandboxes import LOCAL, opened, use_provider

pytestmark = pytest.mark.xdist_group("postgres")

HOLD_A_DATABASE = """
import json, sys
from mcp_evalenv.postgres.server import PostgresServer
server = PostgresServer()
name = server.create_database(server.create_role())
print(json.dumps([server.address["host"], name, server._supervisor.pid]), flush=True)
sys.stdin.read()
"""


def start_holder():
    process = subprocess.Popen([sys.executable, "-c", HOLD_A_DATABASE], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return process, *json.loads(process.stdout.readline())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def admin(monkeypatch):
    """A superuser's connection to the server that the variable then names."""
    with loaded_dump(KINDS).server.connect("postgres") as admin:
        monkeypatch.setenv(URL_VARIABLE, url_of(admin, "postgres", admin.info.password))
        yield admin


def url_of(admin, user, password):
    return f"postgresql://{user}:{password}@{quote(admin.info.host, safe='')}/postgres"


def names(admin):
    return set(admin.execute("select datname from pg_database union select rolname from pg_roles"))


def test_a_private_cluster_ends_with_a_process_that_is_killed():
    process, folder, _, _ = start_holder()
    with process:
        postmaster = int(Path(folder, "data/postmaster.pid").read_text().split()[0])
        assert Path(folder).stat().st_mode & 0o777 == 0o700
        process.kill()

    wait_until(lambda: not Path(folder).exists())
    with pytest.raises(ProcessLookupError):
        os.kill(postmaster, 0)


def test_reaching_the_socket_is_not_enough_to_connect(copy, server):
    """Landlock cannot keep an agent from a socket, and shows it the server's command line."""
    url = copy.placeholders["database_url"]

    assert server.execute("show listen_addresses").fetchone() == ("",)
    assert copy.variables["PGPASSWORD"] not in url
    for user in ("postgres", copy.variables["PGUSER"]):
        with pytest.raises(psycopg.OperationalError, match="no password supplied"):
            psycopg.connect(url, user=user, passfile=os.devnull + "-none")


def test_a_named_server_is_left_as_it_was_found_also_after_a_kill(admin):
    before = names(admin)
    process, _, database, supervisor = start_holder()
    with process:
        assert (database,) in names(admin)
        assert admin.info.password not in subprocess.check_output(["ps", "-ww", "-p", str(supervisor)], text=True)
        process.kill()

    wait_until(lambda: names(admin) == before)


def test_what_a_power_cut_left_is_dropped_at_the_next_start_and_nothing_else(admin):
    admin.execute("create database mcp_evalenv_0123456789abcdef_1")
    living = PostgresServer()
    living.create_database()
    before = names(admin)
    process, _, database, supervisor = start_holder()
    with process:
        os.kill(supervisor, signal.SIGKILL)
        process.kill()
    owner = database.rpartition("_")[0]
    wait_until(lambda: not admin.execute("select from pg_stat_activity where application_name = %s", [owner]).rowcount)
    assert (database,) in names(admin)

    PostgresServer().close()

    assert names(admin) == before
    living.close()


@pytest.mark.parametrize(
    ("user", "password", "said"),
    [
        ("postgres", "wrong-hunter2", "password authentication failed"),
        ("postgres", "bad%zz-hunter2", "is not a PostgreSQL URL"),
        ("plain", "right-hunter2", "not a superuser"),
    ],
)
def test_a_url_that_does_not_do_is_explained_without_its_password(admin, monkeypatch, user, password, said):
    admin.execute("drop role if exists plain; create role plain login createdb password 'right-hunter2'")
    monkeypatch.setenv(URL_VARIABLE, url_of(admin, user, password))

    with pytest.raises(EvalEnvError, match=said) as raised:
        PostgresServer()

    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("provider", LOCAL)
def test_an_agent_in_its_sandbox_cannot_connect(provider, copy, monkeypatch):
    url, setting = copy.placeholders["database_url"], use_provider(provider, monkeypatch)
    psql = outside_program("initdb").resolve().with_name("psql")

    async def try_psql():
        async with opened(setting, read=(psql.parents[1],)) as sandbox:
            return await sandbox.run([str(psql), "--no-password", "-c", "select 1", url], env={})

    assert re.search("no password supplied|No such file", asyncio.run(try_psql()).stderr)
    assert subprocess.run([psql, "-c", "select 1", url], env=copy.variables, capture_output=True).returncode == 0
