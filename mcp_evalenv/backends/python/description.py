"""Starts a Python backend for the compiler, to learn its tools, its entities and each case's first rows."""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import NoneType
from typing import Any, NoReturn

from evalenv_audit.rules import CHANGE_KINDS
from evalenv_common.fields import Entity, Row
from evalenv_common.json import dump_json
from evalenv_common.text import listing, printable, show, suggestion
from evalenv_common.values import parse_moment
from mcp_evalenv.backends.python.data_files import computed_files
from mcp_evalenv.backends.python.entities import EntitySample, row_changes, write_template
from mcp_evalenv.backends.python.processes import AttemptProcess, ImportProcess, PythonFailure
from mcp_evalenv.backends.python.state import NumberedChange, rows_hash
from mcp_evalenv.compiler.compiled import pages_as_text
from mcp_evalenv.compiler.entities import compile_entities
from mcp_evalenv.compiler.manifest import Case
from mcp_evalenv.compiler.outside import BackendDescription
from mcp_evalenv.engine.database import Catalog, InitialState
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.transaction import copy_changes
from mcp_evalenv.errors import Problem
from mcp_evalenv.spec.handler_files import named_files
from mcp_evalenv.spec.loader import LoadedSpec
from mcp_evalenv.spec.models import DEFAULT_CLOCK, CaseSpec, ToolSpec
from mcp_evalenv.spec.values import plain

Rows = Mapping[str, list[Row]]


@dataclass(eq=False)
class _Start:
    """How the backend starts one case, and every other that is alike in what it read of that one."""

    case: str
    metadata: dict[str, Any]
    read: list[str]
    tools: list[str]
    rows: Rows

    def serves(self, case: str, metadata: dict[str, Any]) -> bool:
        return case == self.case if "id" in self.read else not self.read or metadata == self.metadata


def describe(loaded: LoadedSpec, template: Path) -> BackendDescription:
    """Raises `SpecError`."""
    _check_spec(loaded)
    with _reporting(loaded):
        return _Describer(loaded).describe(template)


def _check_spec(loaded: LoadedSpec) -> None:
    spec, node = loaded.spec, loaded.node
    assert spec.backend and spec.backend.python
    place, _, name = spec.backend.python.rpartition(":")
    new_errors, mend = node.problems.watch(), "Its class makes the rows, and gets each case's `metadata`."
    if not (place and name.isidentifier()):
        (node / "backend" / "python").error("expected FILE.py:CLASS or MODULE:CLASS", "For example: shop.py:Shop")
    elif place.endswith(".py") and not (loaded.folder.path / place).is_file():
        (node / "backend" / "python").error(f"there is no file {place}", "Its path starts at the spec's folder.")
    if spec.database is not None:
        (node / "database").error("a Python backend takes no database", mend)
    for name in [name for name, entity in spec.entities.items() if entity.rows is not None]:
        (node / "entities" / name / "rows").error("a Python backend takes no rows", mend)
    for name, case in spec.cases.items():
        if case.rows:
            (node / "cases" / name / "rows").error("a Python backend takes no rows", mend)
        if any(event.do for event in case.events):
            cause = "a Python backend cannot have events with `do`, as SQL does not reach its rows"
            (node / "cases" / name / "events").error(cause, "Let its class make the change.")
    if new_errors():
        node.problems.raise_any()


@contextmanager
def _reporting(loaded: LoadedSpec) -> Iterator[None]:
    """A failure is reported at the author's line, or else at the spec's `backend`."""
    node = loaded.node / "backend" / "python"
    try:
        yield
    except PythonFailure as failure:
        mend = failure.output and f"Its output ends: {printable(failure.output[-600:])}"
        if not failure.place:
            node.fail(failure.cause, mend)
        node.problems.add(Problem(*failure.place, "", printable(failure.cause), mend))
        node.problems.raise_any()
    except Fault as fault:
        node.fail(str(fault))


class _Describer:
    def __init__(self, loaded: LoadedSpec) -> None:
        assert loaded.spec.backend
        self._loaded, self._timeout = loaded, loaded.spec.backend.timeout
        self._imports = ImportProcess(loaded.spec.backend, loaded.folder.path.resolve(), note_files=True)
        self._starts: list[_Start] = []
        self._samples: dict[str, EntitySample] = {}
        self._tools: dict[str, dict[str, Any]] = {}
        self._user_tools: dict[str, None] = {}
        self._files: set[Path] = set()
        self._globs: set[str] = set()

    def describe(self, template: Path) -> BackendDescription:
        spec, node = self._loaded.spec, self._loaded.node
        written = {name: case for name, case in spec.cases.items() if case.for_each is None} or spec.cases
        for name, case in written.items():
            self._start_of(name, plain(case.metadata))
        first = self._starts[0] if written else self._start_of("", {})
        for name, case in written.items():
            if case.reference and self._lacks_fields(case):
                self._sample_reference(name, case)
        for name in [name for name in spec.entities if name not in self._samples]:
            (node / "entities" / name).error(f"state() has no {show(name)}", suggestion(name, self._samples, "It has"))
        inferred = {name: sample.inferred(name, spec.entities.get(name)) for name, sample in self._samples.items()}
        entities = compile_entities(inferred, node / "entities")
        write_template(template, entities, row_changes(entities, _difference({}, first.rows)))
        tools = {name: ToolSpec.model_validate(tool) for name, tool in self._tools.items()}
        return BackendDescription(
            entities, set(entities), tools, self._files, self._settle, self._user_tools, self._globs
        )

    @contextmanager
    def _started(self, case: str, metadata: dict[str, Any]) -> Iterator[AttemptProcess]:
        process = AttemptProcess(self._imports)
        try:
            process.ask("start", case, metadata)
            yield process
        except PythonFailure as failure:
            raise PythonFailure(f"{failure.cause} (for the case {case})", failure.place, failure.output) from None
        finally:
            process.end()

    def _start_of(self, case: str, metadata: dict[str, Any]) -> _Start:
        if known := next((start for start in self._starts if start.serves(case, metadata)), None):
            return known
        with self._started(case, metadata) as process:
            told = process.ask("describe")
            self._files.update(map(Path, process.ask("files")))
        for name, tool in told["tools"].items():
            if self._tools.setdefault(name, tool) != tool:
                raise Fault(f"the tool {name} has another schema or description for the case {case}; rename one")
        self._user_tools |= dict.fromkeys(told["user_tools"])
        rows = {}
        for name, entity in told["entities"].items():
            sample = self._samples.setdefault(name, EntitySample())
            # Most cases leave most entities as they are, and share one list of their rows.
            if (same := next((seen for seen in sample.starts if seen == entity["rows"]), None)) is None:
                sample.starts.append(same := entity["rows"])
                sample.add(same)
                sample.has_fixed_fields &= entity["fixed"]
            rows[name] = same
        self._starts.append(_Start(case, metadata, told["read"], list(told["tools"]), rows))
        return self._starts[-1]

    def _lacks_fields(self, case: CaseSpec) -> bool:
        """Whether an entity has shown no row yet, or a pattern names a field that has shown no value."""
        spec = self._loaded.spec
        known = {name: {c for c, kinds in s.types.items() if kinds != {NoneType}} for name, s in self._samples.items()}
        for name in known.keys() & spec.entities.keys():
            known[name].update(spec.entities[name].fields)
        patterns = (*case.goal, *case.allow, *case.forbid, *spec.allow, *spec.forbid)
        return not all(known.values()) or any(
            not {*part.values, *part.where, *part.fields} <= known[entity]
            for part in (part for pattern in patterns for part in pattern.walk())
            for kind in CHANGE_KINDS
            if (entity := getattr(part, kind)) in known
        )

    def _sample_reference(self, name: str, case: CaseSpec) -> None:
        """Learn fields from the rows that it writes. Whether it runs as written is for `check` to say."""
        with self._started(name, plain(case.metadata)) as process:
            for step in case.reference or ():
                if step.call in self._tools and isinstance(args := plain(step.args or {}), dict):
                    try:
                        process.ask("call", step.call, args, seconds=self._timeout)
                        found, _ = process.ask("changes")
                    except PythonFailure:
                        return
                    for entity in found.keys() & self._samples.keys():
                        self._samples[entity].add(after for *_, after in found[entity] if after)

    def _settle(self, cases: dict[str, Case], catalog: Catalog) -> None:
        settled: dict[_Start, tuple[str, str]] = {}
        try:
            with _reporting(self._loaded):
                for name, case in cases.items():
                    if (start := self._start_of(name, case.metadata)) not in settled:
                        settled[start] = self._pages(start, catalog), self._hash(start, catalog.entities)
                    case.start, case.start_hash = settled[start]
                    if len(start.tools) < len(self._tools):
                        absent = self._tools.keys() - start.tools
                        offered = start.tools if case.tools is None else case.tools
                        case.tools = [tool for tool in offered if tool not in absent]
                        case.user_tools = [tool for tool in case.user_tools if tool not in absent]
        finally:
            self._imports.end()
        folder = self._loaded.folder.path.resolve()
        values = [[case.metadata, *(step.args for step in case.reference or ())] for case in cases.values()]
        words = set(re.findall(r'"([\w][\w ./-]{0,200}\.(?!py")\w+)"', dump_json(values)))
        computed, globs = computed_files(_add_named_files(self._files, folder), folder, words)
        given = {folder / file for case in cases.values() for file in case.files}
        self._files.update(path for path in computed - given if os.path.isfile(path))  # noqa: PTH113
        self._globs.update(globs)
        own = {path.resolve() for path in self._files}
        for name, case in cases.items():
            for file in [file for file in case.files if (folder / file).resolve() in own]:
                cause = f"{file} is one of the backend's files, which may hold answers"
                (self._loaded.node / "cases" / name / "files").error(cause, "To share data, give the agent a copy.")

    def _pages(self, start: _Start, catalog: Catalog) -> str:
        history = History(InitialState(catalog, parse_moment(DEFAULT_CLOCK)))
        copy_changes(history, row_changes(catalog.entities, _difference(self._starts[0].rows, start.rows)))
        return pages_as_text(history.writes[0]) if history.writes else ""

    def _hash(self, start: _Start, entities: Mapping[str, Entity]) -> str:
        """From a second start, which shows whether the rows come out the same each time."""
        ignored = {name: entity.ignore for name, entity in entities.items()}
        with self._started(start.case, start.metadata) as process:
            digest: str = process.ask("start_hash", ignored)
            if digest != rows_hash(start.rows, ignored):
                _refuse_unsteady(start, process.ask("describe")["entities"], ignored)
        return digest


def _add_named_files(files: set[Path], folder: Path) -> dict[Path, ast.Module]:
    """A tool may import a module or open a file only when it is called. Gives all the modules."""
    waiting, modules = sorted(path for path in files if path.suffix == ".py"), {}
    while waiting:
        module = waiting.pop()
        with suppress(SyntaxError, ValueError, OSError):
            modules[module] = ast.parse(module.read_bytes())
            for name in named_files(modules[module], PurePosixPath(module.parent)):
                path = Path(os.path.normpath(folder / name))
                is_near = path.is_relative_to(folder) or path.is_relative_to(module.parent)
                if is_near and path not in files and path.is_file():
                    files.add(path)
                    waiting += [path] if path.suffix == ".py" else []
    return modules


def _refuse_unsteady(start: _Start, again: Mapping[str, Any], ignored: Mapping[str, list[str]]) -> NoReturn:
    differing = {
        f"{name}.{column}"
        for name, rows in start.rows.items()
        for one, other in zip(rows, again.get(name, {}).get("rows", ()), strict=False)
        for column in one
        if one[column] != other.get(column) and column not in ignored[name] and column.isprintable()
    }
    raise Fault(
        f"the case {start.case} starts with other rows each time, in {listing(sorted(differing)) or 'their keys'}; "
        "make them the same, or `ignore` the field under `entities`"
    )


def _difference(old: Rows, new: Rows) -> dict[str, list[NumberedChange]]:
    """Every row of an entity that differs at all. Pairing by key then leaves those that do."""
    return {
        name: [
            *((number, row, None) for number, row in enumerate(old.get(name, ()), 1)),
            *((number, None, row) for number, row in enumerate(new.get(name, ()), 1)),
        ]
        for name in {**old, **new}
        if old.get(name) is not new.get(name)
    }
