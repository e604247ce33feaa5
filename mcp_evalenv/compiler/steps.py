"""Checks a tool's steps: their SQL, and that each name is bound before it is used."""

import re
from collections.abc import Sequence

from evalenv_audit.wording import show, suggestion
from mcp_evalenv.compiler.sql_checks import SqlChecker
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.spec.models import STEP_KINDS, Step
from mcp_evalenv.spec.sites import Site

PLACEHOLDER = re.compile(r"\{(\w+)\}")


def check_steps(steps: Sequence[Step], arguments: Sequence[str], site: Site, sql: SqlChecker) -> None:
    bound: list[str] | None = list(arguments)
    for index, step in enumerate(steps):
        new = _check_step(step, site / index, bound, sql)
        bound = None if bound is None or new is None else list(dict.fromkeys([*bound, *new]))


def _check_step(step: Step, site: Site, bound: list[str] | None, sql: SqlChecker) -> Sequence[str] | None:
    """The names that the step binds, or None if that cannot be told."""

    def at(key: str) -> Site:
        return (site / key)._replace(path=site.path)

    kinds = [kind for kind in STEP_KINDS if getattr(step, kind) is not None]
    if len(kinds) != 1:
        found = f"has {' and '.join(kinds)}" if kinds else "has none"
        site.error(f"a step has one of let, rows, require and do, and this {found}", "Start each step with `- `.")
        return None
    if step.when is not None:
        sql.expression(step.when, at("when"), bound)
    for name in PLACEHOLDER.findall(step.else_.message) if step.else_ and bound is not None else ():
        if name not in (bound or ()):
            (site / "else").error(
                f"unknown name {{{name}}} in the message", suggestion(name, bound or (), "Bound here")
            )
    if step.as_ is not None and step.rows is None:
        (site / "as").error("as goes only with rows", "Name a column with SQL's own `as`.")
    elif step.as_ in (bound or ()):
        (site / "as").error(f"{step.as_} is already bound", "Choose another name.")
    if step.require is not None:
        sql.expression(step.require, at("require"), bound)
        _check_types(step, None, site)
        return ()
    compile_sql = sql.write if step.do is not None else sql.select
    statement = compile_sql(getattr(step, kinds[0]), at(kinds[0]), bound)
    if statement:
        _check_types(step, statement, site)
    if step.rows is not None:
        return [step.as_] if step.as_ else ()
    return statement.columns if statement else None


def _check_types(step: Step, statement: Statement | None, site: Site) -> None:
    columns = statement.columns if statement else ()
    for name in step.types:
        if name not in columns:
            (site / "types" / name).error(f"the step has no column {show(name)}", suggestion(name, columns, "Columns"))
