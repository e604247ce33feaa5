"""PostgreSQL: a server to make databases on, the loading of a dump, and its tables as SQLite holds them."""

from mcp_evalenv.errors import EvalEnvError

try:
    import psycopg  # noqa: F401
except ImportError:
    raise EvalEnvError(
        "PostgreSQL needs its driver\n  Install it with `pip install 'mcp-evalenv[postgres]'`."
    ) from None
