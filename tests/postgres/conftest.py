from contextlib import closing

import pytest

from mcp_evalenv.backends.mcp.postgres import PostgresSeed
from mcp_evalenv.compiler.cache import CompileCache
from support.postgres import connect_as_server, dump_of_kinds, use_postgres

SPEC = "version: 1\nname: kinds\ndatabase: {postgres: dump.sql}\ncases: {a: {task: Hi., goal: [{reply: hi}]}}\n"


@pytest.fixture(autouse=True)
def postgres(monkeypatch):
    use_postgres(monkeypatch)


@pytest.fixture
def compile_dump(write_env):
    """Gives the dump's path and the compiled environment."""

    def compiled(dump, more=""):
        folder = write_env(SPEC + more, {"dump.sql": dump})
        return folder / "dump.sql", CompileCache.temporary().compile(folder / "env_spec.yaml")

    return compiled


@pytest.fixture
def seed(compile_dump):
    dump, compiled = compile_dump(dump_of_kinds())
    return PostgresSeed(dump, compiled.manifest.entities)


@pytest.fixture
def copy(seed, tmp_path):
    with closing(seed.copy(tmp_path)) as copy:
        yield copy


@pytest.fixture
def server(copy):
    """A connection such as the copy's MCP server has."""
    with connect_as_server(copy) as connection:
        yield connection
