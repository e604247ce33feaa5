"""Compiles an author's SQL and jq, and words what is wrong with them."""

import re
from collections.abc import Collection

from evalenv_audit.patterns.jq_program import JqError, compile_jq
from evalenv_common.text import suggestion
from mcp_evalenv.engine.database import Catalog
from mcp_evalenv.engine.sql_text import EXPRESSION_PREFIX, as_query, tokens
from mcp_evalenv.engine.statements import BadStatement, Statement
from mcp_evalenv.spec.nodes import SpecNode

_UNKNOWN_COLUMN = re.compile(r"(?:no such column: |has no column named )(?:\w+\.)*\"?([^\"]+)")
_UNKNOWN_TABLE = re.compile(r"no such table: (?:\w+\.)?(.+)")


class SqlChecker:
    """Checks an author's SQL, and reports each problem at its place in the spec."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog

    def select(
        self, sql: str, node: SpecNode, bound: Collection[str] | None, *, seed: bool = False
    ) -> Statement | None:
        statement = self._compile(sql, node, bound, seed)
        if statement and not statement.read_only:
            node.error("expected a select", "A statement that writes goes under `do`.")
            return None
        return statement

    def write(self, sql: str, node: SpecNode, bound: Collection[str] | None) -> Statement | None:
        statement = self._compile(sql, node, bound, False)
        if statement and statement.read_only:
            node.error("expected an insert, an update or a delete", "A select goes under `let` or `rows`.")
            return None
        return statement

    def expression(self, sql: str, node: SpecNode, bound: Collection[str] | None, *, seed: bool = False) -> None:
        depth = 0
        for token in tokens(sql):
            depth += (token[0] == "(") - (token[0] == ")")
            if depth < 0:
                node.at_offset(token.start()).error("a closing parenthesis has no opening one", "Remove it.")
                return
        self._compile(as_query(sql), node, bound, seed, len(EXPRESSION_PREFIX))

    def _compile(
        self, sql: str, node: SpecNode, bound: Collection[str] | None, seed: bool, prefix: int = 0
    ) -> Statement | None:
        """`bound` is None where an earlier problem hides which names there are."""
        try:
            statement = self.catalog.statement(sql, seed=seed)
        except BadStatement as error:
            offset = error.offset if error.offset >= 0 else _offset_of_name(str(error), sql)
            at = node.at_offset(min(offset - prefix, len(str(node.value).rstrip())))
            at.error(str(error).partition(" - should this")[0], self._mend(str(error), sql))
            return None
        for name in statement.parameters:
            if bound is not None and name not in bound:
                offset = next((token.start() for token in tokens(sql) if token[0] == f":{name}"), -1)
                mend = suggestion(f":{name}", [f":{known}" for known in bound], "Bound here")
                node.at_offset(offset - prefix).error(f"unknown parameter :{name}", mend)
        for token in tokens(sql):
            if token[0].startswith("':") and token[0][2:-1] in (bound or ()):
                cause = f"in quotes, {token[0]} is plain text and not the bound value"
                node.at_offset(token.start() - prefix).warn(cause, "Remove the quotes.")
        return statement

    def _mend(self, cause: str, sql: str) -> str:
        entities = self.catalog.entities
        if table := _UNKNOWN_TABLE.search(cause):
            return "seed.E is only for patterns." if ": seed." in cause else suggestion(table[1], entities, "Entities")
        if column := _UNKNOWN_COLUMN.search(cause):
            if "should this be a string literal" in cause:
                return f"Double quotes make a name. For text, write '{column[1]}'."
            named = {token[0].strip('"').lower() for token in tokens(sql)}
            fields = [field for name, entity in entities.items() if name.lower() in named for field in entity.fields]
            bound = f"A bound name is :{column[1]}."
            return suggestion(column[1], dict.fromkeys(fields), "Fields") if fields else bound
        if "incomplete input" in cause or "unrecognized token: \"'" in cause:
            return "Close each quote and parenthesis. If the line has ` #` in it, YAML cut it there: use a `|` block."
        if "only select" in cause:
            return "Write one whole statement. Tables are declared under `entities`."
        if "only one statement" in cause:
            return "Give each statement a step of its own."
        if "syntax error" in cause or "no such function" in cause:
            return "The dialect is SQLite's. A name that is also a keyword, such as order, needs double quotes."
        return ""


def _offset_of_name(cause: str, sql: str) -> int:
    """SQLite gives no position for an unknown table, nor for an unknown column that is written to."""
    named = _UNKNOWN_TABLE.search(cause) or _UNKNOWN_COLUMN.search(cause)
    return next((token.start() for token in tokens(sql) if named and token[0].strip('"') == named[1]), -1)


def check_jq(program: str, node: SpecNode) -> None:
    try:
        compile_jq(program)
    except JqError as error:
        node.error(f"the jq does not compile: {error}", "Write it in quotes or as a `|` block.")
