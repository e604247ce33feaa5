"""An attempt's states, in a form that another process can query. It needs no store, spec or handler."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

import apsw

from evalenv_audit.evidence_tools.problems import NoAnswer
from evalenv_common.fields import Entity, Row
from evalenv_common.text import listing
from mcp_evalenv.engine.call_scope import seeded_randomness
from mcp_evalenv.engine.database import Catalog, World
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.overlay import Pages
from mcp_evalenv.engine.sql_text import tokens
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.runtime.dossier_tokens import masked
from mcp_evalenv.runtime.evidence import with_distinct_columns

_FIRST_WORDS = ("select", "with", "values")
_MOST_NAMES = 40
# JSON has no such numbers.
_INFINITIES: dict[object, str] = {math.inf: "Inf", -math.inf: "-Inf"}


@dataclass(frozen=True)
class PagedStates:
    template: Path
    entities: Mapping[str, Entity]
    clock: datetime
    start: Pages
    writes: Sequence[Pages]
    versions: Sequence[int]
    """For the start and each call, how many of the writes had been made."""
    tokens_to_mask: frozenset[str]

    def open(self) -> Callable[[str, int], Iterator[Row]]:
        world = World(Catalog(self.template, self.entities), self.clock, self.start)
        return partial(self._select, History(world, self.writes))

    def _select(self, history: History, sql: str, at: int) -> Iterator[Row]:
        try:
            statement = _vetted(history.world.catalog, sql)
            with history.reading(self.versions[at]) as database, seeded_randomness(sql):
                if statement.uses_seed:
                    database.attach_seed()
                # A large sort would otherwise want a file.
                database.connection.execute("pragma temp_store = memory; pragma query_only = on").fetchall()
                for row in database.connection.execute(statement.sql):
                    yield masked(statement.decode([_INFINITIES.get(v, v) for v in row]), self.tokens_to_mask)
        except (Fault, apsw.Error, ValueError, OverflowError) as error:
            if str(error) == "out of memory":
                raise MemoryError from None
            raise NoAnswer("bad_query", f"SQL: {error}", self._mend(sql, str(error))) from None

    def _mend(self, sql: str, cause: str) -> str:
        words = {word[0].lower().strip('"`[]') for word in tokens(sql)}
        named = {name: entity for name, entity in self.entities.items() if name.lower() in words}
        if "column" in cause and named:
            tables = (f"{name}({listing(list(entity.fields), most=_MOST_NAMES)})" for name, entity in named.items())
            return f"Columns: {'; '.join(tables)}. Text takes single quotes."
        tables_named = listing(list(self.entities), most=_MOST_NAMES)
        return f"Give one select. The tables are {tables_named}. Calls, changes and messages are not tables: use jq."


def _vetted(catalog: Catalog, sql: str) -> Statement:
    first = next(iter(tokens(sql)), None)
    if not (first and first[0].lower() in _FIRST_WORDS and (statement := catalog.statement(sql, seed=True)).read_only):
        raise Fault("only a select is allowed")
    if statement.parameters:
        raise Fault("there are no parameters here; write the value in")
    return with_distinct_columns(statement)
