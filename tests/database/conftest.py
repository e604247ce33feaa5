from textwrap import dedent

import pytest

import mcp_evalenv

SPEC = """\
version: 1
name: imported
database: {database}
tools:
  run: {{description: Run SQL., args: {{sql: {{type: list, items: text}}}}, handler: 'tools.py:run'}}
cases:
  c:
    task: Do it.
    goal: [{{reply: done}}]
"""
HANDLER = """
def run(ctx, sql):
    return [ctx.db.execute(statement) for statement in sql][-1]
"""


@pytest.fixture
def folder_with(write_env):
    """An environment on a script or a file's bytes, whose one tool runs any SQL. `more` ends its spec."""

    def write(content, more="", name="db.sql"):
        return write_env(SPEC.format(database=name) + dedent(more), {name: content, "tools.py": HANDLER})

    return write


class Session:
    def __init__(self, folder):
        self.env = mcp_evalenv.load(folder)
        self.attempt = self.env.start("c")

    def call(self, *sql):
        return self.attempt.call("run", {"sql": list(sql)})

    def rows(self, *sql):
        call = self.call(*sql)
        assert call.outcome == "ok", self.attempt.audit().calls[-1]
        return [tuple(row.values()) for row in call.result]

    def changes(self):
        return [(c.entity, c.op, *c.key.values()) for c in self.attempt.audit().changes]


@pytest.fixture
def session(folder_with):
    return lambda *args, **kwargs: Session(folder_with(*args, **kwargs))


@pytest.fixture
def compiled(tmp_path_factory):
    from mcp_evalenv.compiler.cache import CompileCache

    return lambda folder: CompileCache(tmp_path_factory.mktemp("shelf")).compile(folder / "env_spec.yaml")


@pytest.fixture
def problem(folder_with):
    def only(*args, **kwargs):
        with pytest.raises(mcp_evalenv.SpecError) as raised:
            mcp_evalenv.load(folder_with(*args, **kwargs))
        (found,) = raised.value.problems
        return found

    return only
