"""Runs the function of a `python` pattern, in a child process that ends at the deadline."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalenv_audit.evidence import Undecidable
from evalenv_common.child_processes import ChildEnded, ChildPool
from evalenv_common.deadlines import Deadline, DeadlineExceeded
from evalenv_common.fields import Row
from evalenv_common.text import printable, show
from mcp_evalenv.compiler.handler_modules import HandlerModules, UntrustedHandlers
from mcp_evalenv.limits import AUDIT_QUERY_SECONDS, ERROR_CHARACTERS, IMPORT_SECONDS
from mcp_evalenv.spec.handler_files import is_importable, split_handler
from mcp_evalenv.spec.nodes import SpecNode

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

PARAMETERS = ("before", "after", "calls", "changes", "messages", "case")

Supplier = Callable[[str, str | None], Any]
"""Gives a parameter's value. For a state it gives one entity's rows, or with None the entities' names."""

_CHILDREN = ChildPool(__name__)


def run_check(modules: HandlerModules, function: str, supply: Supplier | None = None) -> tuple[bool, str]:
    """Its answer and its reason. Without `supply` it is only imported and looked at. Raises `Undecidable`."""
    try:
        modules.require_trust()
    except UntrustedHandlers as error:
        raise Undecidable(" ".join(str(error).split())) from None
    child, deadline = _CHILDREN.take(), Deadline(IMPORT_SECONDS)
    try:
        with deadline:
            kind, *rest = child.ask((modules.folder.absolute(), function))
        if kind == "ready":
            deadline = Deadline(AUDIT_QUERY_SECONDS)
            answer = supply is not None
            while kind in ("ready", "wants"):
                with deadline:
                    kind, *rest = child.ask(answer)
                if supply and kind == "wants":
                    answer = supply(*rest)
    except DeadlineExceeded:
        raise Undecidable(f"{function} ran past the deadline of {deadline.seconds:g} s") from None
    except ChildEnded as ending:
        raise Undecidable(f"{function} ended its process with {ending}") from None
    _CHILDREN.give_back(child)
    text = printable(rest[-1][:ERROR_CHARACTERS])
    if kind == "failed":
        raise Undecidable(f"{function} {text}")
    return rest[0], text


def check_functions(modules: HandlerModules, functions: Mapping[str, SpecNode]) -> None:
    for function, node in functions.items():
        file, name = split_handler(function)
        try:
            if is_importable(file) and name.isidentifier() and modules.has(file):
                run_check(modules, function)
            elif not node.problems.errors:
                node.error(f"{show(function)} is not FILE.py:FUNCTION", "For example: checks.py:refunded")
        except Undecidable as error:
            node.error(str(error), "For example: def refunded(before, after): return after['refunds'] != []")


class _State(Mapping[str, list[Row]]):
    """Rows by entity, each fetched when it is first used."""

    def __init__(self, name: str, supply: Supplier) -> None:
        self._name, self._supply = name, supply
        self._rows: dict[str, Any] = dict.fromkeys(supply(name, None))

    def __getitem__(self, entity: str) -> list[Row]:
        if self._rows[entity] is None:
            self._rows[entity] = self._supply(self._name, entity)
        rows: list[Row] = self._rows[entity]
        return rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def serve(connection: "Connection") -> None:
    """The child's side of `run_check`. Each run has an import of its own, so that none affects the next."""

    def ask(*message: Any) -> Any:
        connection.send(message)
        return connection.recv()

    while True:
        folder, function = connection.recv()
        try:
            outcome = _outcome(HandlerModules(folder), function, ask)
        except (Exception, SystemExit) as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(folder)]
            place = "".join(f" at {Path(f.filename).relative_to(folder)}:{f.lineno}" for f in frames[-1:])
            outcome = "failed", f"raised {type(error).__name__}{place}: {error}"
        connection.send(outcome)


def _outcome(modules: HandlerModules, function: str, ask: Callable[..., Any]) -> tuple[Any, ...]:
    file, name = split_handler(function)
    check = getattr(modules.module(file), name, None)
    if not callable(check) or inspect.iscoroutinefunction(check):
        return "failed", f"is no plain function in {file}"
    parameters = inspect.signature(check).parameters
    if unknown := [key for key, p in parameters.items() if key not in PARAMETERS and p.default is p.empty]:
        return "failed", f"has the parameter {unknown[0]}, and may only have {', '.join(PARAMETERS)}"
    if not ask("ready"):
        return "done", False, ""

    def supply(parameter: str, entity: str | None) -> Any:
        return ask("wants", parameter, entity)

    wanted = [key for key in PARAMETERS if key in parameters]
    answer = check(**{key: _State(key, supply) if key in ("before", "after") else supply(key, None) for key in wanted})
    holds, reason = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, "")
    # NumPy has a boolean of its own, which pandas gives too.
    if type(holds).__name__ not in ("bool", "bool_") or not isinstance(reason, str | None):
        return "failed", f"must give a boolean, or a boolean and a reason, and gave {show(repr(answer))}"
    return "done", bool(holds), str(reason or "")
