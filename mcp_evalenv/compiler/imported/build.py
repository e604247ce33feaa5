"""Builds the template of a spec that has a `database`."""

from contextlib import AbstractContextManager, closing
from datetime import datetime
from pathlib import Path

import apsw

from evalenv_common.fields import Entity
from evalenv_common.values import parse_moment
from mcp_evalenv.compiler.imported.copying import Copier, TypesTooStrict
from mcp_evalenv.compiler.imported.inference import Inference, RuledOut
from mcp_evalenv.compiler.imported.schema import Schema
from mcp_evalenv.compiler.imported.source import BadDatabase, connect, open_copy
from mcp_evalenv.compiler.template import add_entities, begin_template
from mcp_evalenv.engine.call_scope import seeded_randomness
from mcp_evalenv.engine.conformance import Conformer
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.errors import SpecError
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import DEFAULT_CLOCK


def build_from_database(loaded: LoadedSpec, template: Path) -> tuple[dict[str, Entity], set[str]]:
    """The entities, and those whose rows all went in. Raises `SpecError` if the database cannot be taken whole."""
    problems, clock = loaded.node.problems, _clock(loaded.spec.clock)
    known_warnings = len(problems.warnings)
    ruled_out: RuledOut = {}
    try:
        with seeded_randomness("template"), _open(loaded, clock) as source:
            schema = Schema(source)
            while True:
                try:
                    return _build(loaded, schema, ruled_out, template, clock)
                except TypesTooStrict as found:
                    ruled_out |= found.ruled_out
                    del problems.warnings[known_warnings:]
                    template.unlink()
    except BadDatabase as error:
        (loaded.node / "database").error(f"{loaded.spec.database} {error.cause}", error.mend)
    except Fault as error:
        (loaded.node / "database").error(f"a trigger or a default of {loaded.spec.database} failed: {error}")
    except SpecError as error:
        problems.errors += [problem for problem in error.problems if problem not in problems.errors]
    raise problems.as_error()


def _open(loaded: LoadedSpec, clock: datetime) -> AbstractContextManager[apsw.Connection]:
    if not loaded.is_postgres:
        return open_copy(loaded.database, clock)
    from mcp_evalenv.postgres.loaded import loaded_dump

    try:
        return closing(loaded_dump(loaded.database[0]).as_sqlite())
    except apsw.Error as error:
        mend = "The audit reads it in SQLite, where names that differ only in letter case are the same. Rename one."
        raise BadDatabase(f"cannot be audited: {error}", mend) from None


def _build(
    loaded: LoadedSpec, schema: Schema, ruled_out: RuledOut, template: Path, clock: datetime
) -> tuple[dict[str, Entity], set[str]]:
    problems = loaded.node.problems
    new_errors = problems.watch()
    inference = Inference(schema, loaded.spec.entities, loaded.node, ruled_out)
    entities = inference.entities()
    with closing(connect(template, clock)) as connection:
        Conformer(connection, entities)
        begin_template(connection)
        copier = Copier(schema, inference, entities, connection, loaded.node)
        copier.copy()
        if new_errors():
            problems.raise_any()
        seeded = add_entities(connection, entities, loaded.seed_rows, problems, schema.tables)
        if seeded == set(entities):
            copier.check_references()
        connection.execute("commit")
    return entities, seeded


def _clock(text: str) -> datetime:
    """A wrong one is reported with the cases."""
    try:
        return parse_moment(text)
    except ValueError:
        return parse_moment(DEFAULT_CLOCK)
