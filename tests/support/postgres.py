"""PostgreSQL for tests: private clusters of the pinned version, and real dumps."""

import os
import subprocess
from functools import cache
from pathlib import Path

import psycopg

from support.paths import outside_program

KINDS = Path(__file__).parents[1] / "postgres/kinds.sql"


def use_postgres(monkeypatch):
    """Never a server that the developer's own variables name."""
    for name in [name for name in os.environ if name.startswith("PG") or name == "MCP_EVALENV_POSTGRES_URL"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(_programs()), prepend=os.pathsep)


def _programs():
    return outside_program("initdb").resolve().parent


def connect_as_server(copy, **more):
    """With what a backend's server is given."""
    url, password = copy.placeholders["database_url"], copy.variables["PGPASSWORD"]
    return psycopg.connect(url, **{"password": password, "autocommit": True, **more})


@cache
def dump_of_kinds(*options):
    """Its owners and grants name roles that the cluster does not have."""
    from mcp_evalenv.postgres.loaded import loaded_dump

    server = loaded_dump(KINDS).server
    role = server.create_role(sees_all_rows=True)
    name = server.create_database(role)
    with server.connect(name) as admin:
        admin.execute(KINDS.read_bytes())
        admin.execute(f"""
            create policy own on notes to {role.name} using (true);
            grant select on all tables in schema public, billing to {role.name};
            alter default privileges grant select on tables to {role.name};
            alter table notes owner to {role.name};
            alter database {name} set timezone = 'Asia/Tokyo';
            select lo_from_bytea(7001, 'scan')
        """)
        login = {"PGUSER": admin.info.user, "PGPASSWORD": admin.info.password, "PGHOST": admin.info.host}
    dump = subprocess.run([_programs() / "pg_dump", *options, name], env=login, capture_output=True, check=True).stdout
    server.drop(name, role)
    return dump
