"""Which kind of database a server gets."""

from collections.abc import Mapping
from pathlib import Path

from evalenv_common.fields import Entity
from evalenv_common.values import parse_moment
from mcp_evalenv.backends.mcp.database import Seed
from mcp_evalenv.backends.mcp.sqlite import SqliteSeed
from mcp_evalenv.compiler.imported.source import open_copy
from mcp_evalenv.compiler.manifest import ListedServer
from mcp_evalenv.engine.call_scope import seeded_randomness


def open_seed(server: ListedServer, entities: Mapping[str, Entity]) -> Seed:
    files = [Path(name) for name in server.database]
    if server.is_postgres:
        from mcp_evalenv.backends.mcp.postgres import PostgresSeed

        return PostgresSeed(files[0], entities)
    # As the template was built, so that a script gives the same rows.
    with seeded_randomness("template"), open_copy(files, parse_moment(server.clock)) as connection:
        return SqliteSeed(connection.serialize("main") or b"", entities)
