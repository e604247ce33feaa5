"""Reads a spec with the files that it names."""

import os
from dataclasses import dataclass
from pathlib import Path

from evalenv_audit.rules import Pattern
from evalenv_common.fields import Field
from evalenv_common.model import as_list, as_written
from evalenv_common.text import show, suggestion
from evalenv_judge.prompts import TemplateError, template_attachments, template_files
from mcp_evalenv.errors import SpecError
from mcp_evalenv.limits import CASE_FILE_BYTES, CASE_FILES, MEGABYTE
from mcp_evalenv.spec.case_functions import cases_from
from mcp_evalenv.spec.folder import SPEC_NAME, Folder, journals_of
from mcp_evalenv.spec.handler_files import use_handler_files
from mcp_evalenv.spec.models import MALFORMED_FIELD, CaseSpec, EntitySpec, Included, Spec, ToolSpec
from mcp_evalenv.spec.nodes import LocatedDict, Problems, SpecNode
from mcp_evalenv.spec.rows import RowSource, row_source
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.spec.validation import describe, failing_keys, meant, validated
from mcp_evalenv.spec.yaml_reader import read_yaml

PACKAGE_NAMES = (
    "task.md",
    "policy.md",
    "tools.json",
    "attempt.json",
    "mcp.json",
    "SKILL.md",
    "call_tool.sh",
    "outputs",
)
"""What lies beside a case's files in a worker package."""

# What stands in a folder of `compile --out`, and in a home.
_MARKS_OF_ANSWERS = (".mcp-evalenv.json", "compiled/by-source")

_SECTIONS = tuple(Included.model_fields)


class CaseFiles:
    """Finds the files that cases hand to their agents.

    Make it once `folder` has handed out all of the environment's own files.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        # By identity, so that a link or another spelling does not get past.
        self._sources = {_identity(folder.path / name): name for name in folder.used if folder.holds(name)}

    def resolve(self, patterns: list[str], node: SpecNode) -> list[str]:
        """Their relative paths."""
        names: set[str] = set()
        for index, pattern in enumerate(patterns):
            at = node / index if isinstance(node.value, list) else node
            found = self._found(pattern, at)
            if len(names := names | set(found)) > CASE_FILES:
                at.error(f"the case has more than the limit of {CASE_FILES} files", "Name fewer, or one archive.")
                return []
            if not all(self._may_be_given(name, at) for name in found):
                return []
        if sum((self._folder.path / name).stat().st_size for name in names) > CASE_FILE_BYTES:
            cause = f"the case's files are larger than the limit of {CASE_FILE_BYTES // MEGABYTE} MB"
            node.error(cause, "Leave some out, or serve their content through a tool.")
            return []
        for name in names:
            self._folder.use(name, pinned=False)
        return sorted(names)

    def _found(self, pattern: str, node: SpecNode) -> list[str]:
        folder = self._folder
        if "\0" not in pattern and not folder.holds(pattern):
            if names := folder.files_under(pattern):
                return names
            if set(pattern) & set("*?["):
                return folder.matches(pattern, node, example="inbox/*.pdf")
        return [Path(os.path.normpath(pattern)).as_posix()]

    def _may_be_given(self, name: str, node: SpecNode) -> bool:
        if not self._folder.check(name, node):
            return False
        real = (self._folder.path / name).resolve()
        top = name.partition("/")[0]
        if (source := self._sources.get(_identity(real))) or real.name == SPEC_NAME:
            what = f"is {source}, " if source not in (None, name) else "is "
            cause = f"{name} {what}one of the environment's own files, which may hold answers"
            node.error(cause, "Name only what the agent may read. To share data, give it a copy.")
        elif self._is_generated(real):
            cause = f"{name} was written by mcp-evalenv, and may hold answers"
            node.error(cause, "Name only what the agent may read.")
        elif top.casefold() in map(str.casefold, PACKAGE_NAMES):
            node.error(f"the worker package has a {top} of its own", "Rename it, or move it into a subfolder.")
        elif "\\" in name or not name.isprintable():
            node.error(f"the name {show(name)} would not survive on another system", "Rename the file.")
        else:
            return True
        return False

    def _is_generated(self, real: Path) -> bool:
        top = self._folder.path.resolve()
        inside = [parent for parent in real.parents if top in parent.parents]
        return any(os.path.lexists(parent / mark) for parent in inside for mark in _MARKS_OF_ANSWERS)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


@dataclass
class LoadedSpec:
    """A spec without the parts that were malformed. `node.problems` has what was wrong with those."""

    spec: Spec
    node: SpecNode
    folder: Folder
    files: list[str]
    """The spec, and then the files that it includes."""
    seed_rows: dict[str, RowSource | None]
    """None where the rows cannot be had."""
    case_rows: dict[str, dict[str, RowSource | None]]
    database: list[Path]
    """The file under `database` with its journals, if there is one."""
    is_postgres: bool
    """Whether that file is a `pg_dump`."""

    def declared(self, section: str) -> list[str]:
        """The names in a section, those of malformed parts too."""
        return list((self.node / section).value)


def load_spec(path: Path, *, run_functions: bool = True) -> LoadedSpec:
    """Raises `SpecError` only for problems past which every use of a tool or an entity would look wrong too."""
    folder = Folder(path)
    node = _read_mapping(path, Problems())
    _check_version(node)
    _merge_includes(node, folder, run_functions)
    files = [name for name, pinned in folder.used.items() if pinned]
    _inline_file(node, "policy", folder)
    is_postgres = _unwrap_postgres(node)
    spec = _top_level(node.without(*_SECTIONS))
    for name in (node / "cases").value:
        _inline_file(node / "cases" / name, "task", folder)
        _inline_file(node / "cases" / name / "judge", "prompt", folder)
    entities = {name: _entity(node / "entities" / name) for name in (node / "entities").value}
    tools = {name: _tool(node / "tools" / name, refines="backend" in node.value) for name in (node / "tools").value}
    cases = {name: validated(CaseSpec, node / "cases" / name) for name in (node / "cases").value}
    if spec is None or None in entities.values():
        raise node.problems.as_error()
    spec.entities = {name: entity for name, entity in entities.items() if entity}
    spec.tools = {name: tool for name, tool in tools.items() if tool}
    spec.cases = {name: case for name, case in cases.items() if case}
    for name, tool in spec.tools.items():
        if tool.handler:
            use_handler_files(tool.handler, node / "tools" / name / "handler", folder)
    _use_check_files(spec.forbid, node / "forbid", folder)
    injections = list((node / "injections").along(spec.injections))
    for name, case in spec.cases.items():
        at = node / "cases" / name
        _use_check_files(case.goal, at / "goal", folder)
        _use_check_files(case.forbid, at / "forbid", folder)
        if case.judge and case.judge.prompt:
            _use_prompt_files(case.judge.prompt, at / "judge" / "prompt", folder)
        injections += (at / "injections").along(case.injections)
    for injection, at in injections:
        _use_check_files(injection.obeyed, at / "obeyed", folder)
    seed_rows = {name: row_source(node / "entities" / name / "rows", folder) for name in spec.entities}
    case_rows = {
        name: {entity: row_source(node / "cases" / name / "rows" / entity, folder) for entity in case.rows}
        for name, case in spec.cases.items()
    }
    database = [] if spec.database is None else _database_files(spec.database, node / "database", folder)
    case_files = CaseFiles(folder)
    for name, case in spec.cases.items():
        if case.files:
            found = case_files.resolve(case.files, node / "cases" / name / "files")
            spec.cases[name] = case.model_copy(update={"files": found})
    return LoadedSpec(spec, node, folder, files, seed_rows, case_rows, database, is_postgres)


def _unwrap_postgres(node: SpecNode) -> bool:
    """Put the dump's name in the place of `{postgres: PATH}`."""
    if not isinstance(value := (node / "database").value, dict):
        return False
    if list(value) != ["postgres"] or not isinstance(value["postgres"], str) or "://" in value["postgres"]:
        mend = "Give a SQLite file, a .sql script, or {postgres: dump.sql} with the output of pg_dump."
        (node / "database").fail("expected the name of a file", mend)
    node.value["database"] = value["postgres"]
    return True


def _database_files(name: str, node: SpecNode, folder: Folder) -> list[Path]:
    path = folder.file(name, node)
    names = [os.path.relpath(journal, folder.path.resolve()) for journal in journals_of(path)] if path else []
    files = [path, *(folder.file(name, node) for name in names)]
    if None in files:
        node.problems.raise_any()
    return list(filter(None, files))


def _use_check_files(patterns: list[Pattern], node: SpecNode, folder: Folder) -> None:
    for pattern, at in node.along(patterns):
        for function in filter(None, (part.python for part in pattern.walk())):
            use_handler_files(function, at / "python", folder)


def _top_level(node: SpecNode) -> Spec | None:
    """Without its malformed keys. None if one of them may hold tools or entities."""
    if spec := validated(Spec, node):
        return spec
    failing = failing_keys(Spec, node.value)
    for key in failing:
        name = meant(key, list(Spec.model_fields))
        is_unknown_section = name is None and isinstance(node.value.get(key), dict)
        if is_unknown_section or name in ("include", "database", "backend", "entities", "tools"):
            return None
    return Spec.model_validate({"version": 1, "name": "unnamed"} | node.without(*failing).value)


def _tool(node: SpecNode, *, refines: bool) -> ToolSpec | None:
    """A backend describes its own tools."""
    is_partial = refines and isinstance(node.value, dict)
    return validated(ToolSpec, node, {"description": ""} | node.value if is_partial else None)


def _entity(node: SpecNode) -> EntitySpec | None:
    if not isinstance((node / "fields").value, dict):
        return validated(EntitySpec, node)
    fields = {name: validated(Field, node / "fields" / name) or MALFORMED_FIELD for name in node.value["fields"]}
    entity = validated(EntitySpec, node.without("fields"))
    return entity and entity.model_copy(update={"fields": fields})


def _read_mapping(path: Path, problems: Problems) -> SpecNode:
    node = SpecNode.root(read_yaml(read_text(path), str(path), problems), path, problems)
    if not isinstance(node.value, LocatedDict):
        mend = "A spec has the keys version, name, entities, tools and cases."
        node.fail(f"expected a mapping, found {describe(node.value)}", mend)
    malformed = [key for key in _SECTIONS if not isinstance(node.value.get(key), LocatedDict | None)]
    for section in malformed:
        mend = "Write each as `its_name:` with its keys indented below, and no `- ` before it."
        (node / section).error(f"expected a mapping by name, found {describe(node.value[section])}", mend)
    if malformed:
        problems.raise_any()
    for section in _SECTIONS:
        if (node / section).place.empty:
            (node / section).warn(f"{section} is left empty, so there are none", "Fill it in, or remove the key.")
        node.value[section] = node.value.get(section) or LocatedDict()
    return node


def _check_version(node: SpecNode) -> None:
    version = node.value.get("version")
    if isinstance(version, int) and version > 1:
        cause = f"this spec is of version {version}, and this mcp-evalenv reads version 1"
        raise SpecError([(node / "version").problem(cause, "Upgrade mcp-evalenv.")])


def _merge_includes(node: SpecNode, folder: Folder, run_functions: bool) -> None:
    globs = node.value.get("include")
    for index, pattern in enumerate(map(as_written, as_list(globs))):
        at = node / "include" / index if isinstance(globs, list) else node / "include"
        if not isinstance(pattern, str):
            continue
        if pattern.rpartition(":")[0].endswith(".py"):
            if not run_functions:
                at.error(f"{pattern} is not run until the spec has been compiled here", "Run `mcp-evalenv compile`.")
            elif (included := cases_from(pattern, at, folder)) is None:
                node.problems.raise_any()
            else:
                _merge(node, included)
            continue
        if pattern.endswith(".py"):
            at.fail(f"{pattern} needs the name of a function that returns cases", f"For example: {pattern}:cases")
        names = folder.matches(pattern, at, example="cases/*.yaml")
        paths = [folder.file(name, at, pinned=True) for name in names if not folder.used.get(name)]
        if not names or None in paths:
            node.problems.raise_any()
        for path in filter(None, paths):
            _merge(node, _read_mapping(path, node.problems))


def _merge(node: SpecNode, included: SpecNode) -> None:
    for section, parts in included.value.items():
        if section not in _SECTIONS:
            (included / section).error(f"an included file cannot have {show(section)}", suggestion(section, _SECTIONS))
            if isinstance(parts, dict):
                node.problems.raise_any()
            continue
        merged = node.value[section]
        for name, part in parts.items():
            if name in merged:
                first = merged.places[name]
                (included / section / name).error("duplicate name", f"It first stands at {first.file}:{first.line}.")
            else:
                merged[name], merged.places[name] = part, parts.places[name]


def _use_prompt_files(template: str, node: SpecNode, folder: Folder) -> None:
    if all(folder.file(name, node, pinned=True) for name in template_files(template)):
        try:
            template_attachments(template, folder.path)
        except TemplateError as error:
            node.error(*str(error).split("\n", 1))


def _inline_file(node: SpecNode, key: str, folder: Folder) -> None:
    """Put a file's text in the place of `{file: PATH}`."""
    value = (node / key).value
    if isinstance(value, dict) and list(value) == ["file"] and isinstance(value["file"], str):
        path = folder.file(value["file"], node / key / "file")
        node.value[key] = "(unread)"
        try:
            if path:
                node.value[key] = read_text(path)
        except SpecError as error:
            node.problems.absorb(error)
