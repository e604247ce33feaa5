"""Drafts an environment from an existing database."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import apsw

from evalenv_common.fields import Entity, Field, Row
from evalenv_common.values import MAX_EXACT_INTEGER, parse_moment
from mcp_evalenv.authoring.starter import check_free, name_of, write_environment
from mcp_evalenv.check.command import check
from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.compiler.compiled import Compiled, select_rows
from mcp_evalenv.compiler.imported.source import BadDatabase, is_script, open_copy
from mcp_evalenv.engine.database import InitialState
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.errors import EvalEnvError, SpecError
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.spec.folder import SPEC_NAME, journals_of
from mcp_evalenv.spec.models import DEFAULT_CLOCK
from mcp_evalenv.spec.yaml_reader import as_yaml

_ROWS_SAMPLED = 50
_MOST_EDITS_TRIED = 5
_LONGEST_VALUE = 60
_EDITED_TYPES = ("text", "boolean", "integer", "money", "number", "date", "datetime")
_CLOCK = parse_moment(DEFAULT_CLOCK)


class Draft(NamedTuple):
    """The files of a drafted environment, and the warnings about them."""

    files: list[Path]
    warnings: list[str]


class _Edit(NamedTuple):
    """A field of a real row, and another value for it."""

    entity: str
    key: Row
    field: str
    value: Any


class StagedDatabase(NamedTuple):
    """A copy of a user's database in a scratch folder, which compiles."""

    copy: Path
    head: str
    """The spec's first lines."""
    compiled: Compiled
    copies: dict[str, Path]
    """What the environment's folder lacks."""


def write_draft(folder: Path, source: Path) -> Draft:
    """Nothing is written unless the draft compiles."""
    with tempfile.TemporaryDirectory(prefix="mcp-evalenv-") as scratch:
        copy, head, bare, copies = stage_database(folder, source, Path(scratch))
        head += f"policy: Look a record up first, and change only what is asked.\n\n{draft_entities(bare)}"
        spec, is_proven = _with_a_case(head, bare, copy)
        files = write_environment(folder, spec, copies)
    warnings = [cause for _, _, _, cause, _ in bare.manifest.warnings]
    return Draft(files, warnings if is_proven else [*warnings, "no case on this data passed `check`; write your own"])


def stage_database(folder: Path, source: Path, scratch: Path) -> StagedDatabase:
    name = source.name if source.name.isprintable() else f"database{source.suffix}"
    is_there = os.path.realpath(source) == os.path.join(os.path.realpath(folder), name)  # noqa: PTH118
    check_free(folder, *([] if is_there else [name]))
    copy, is_postgres = scratch / name, _is_pg_dump(source)
    database = as_yaml({"postgres": name} if is_postgres else name)
    head = f"version: 1\nname: {as_yaml(name_of(folder))}\ndatabase: {database}\n"
    try:
        (shutil.copyfile if is_postgres else _copy)(source, copy)
        bare = _compile(copy, f"{head}cases: {{none: {{task: None., goal: [{{reply: none}}]}}}}\n")
    except BadDatabase as error:
        raise EvalEnvError(f"{source} {error}") from None
    except SpecError as error:
        raise EvalEnvError(_about(source, copy, error)) from None
    return StagedDatabase(copy, head, bare, {} if is_there else {name: copy})


def _is_pg_dump(source: Path) -> bool:
    try:
        with source.open("rb") as file:
            start = file.read(200)
    except OSError:
        return False
    return start.startswith(b"PGDMP") or b"-- PostgreSQL database" in start.replace(b"\0", b"")


def _copy(source: Path, copy: Path) -> None:
    if is_script(source):
        shutil.copyfile(source, copy)
        return
    with open_copy([source, *journals_of(source)], _CLOCK) as connection:
        # This folds the write-ahead log in, so that the file stands alone.
        connection.execute("pragma journal_mode = delete").fetchall()
        shutil.copyfile(connection.filename, copy)


def _compile(database: Path, spec: str) -> Compiled:
    (database.parent / SPEC_NAME).write_text(spec, "utf-8")
    return CompileCache.temporary().compile(database.parent / SPEC_NAME)


def _about(source: Path, copy: Path, error: SpecError) -> str:
    """The problems, by the user's own file."""
    return "\n".join(
        str(problem._replace(file=str(source)))
        if problem.file == str(copy)
        else f"{source} {problem.cause.removeprefix(f'{copy.name} ')}\n  {problem.mend}".rstrip()
        for problem in error.problems
    )


def _with_a_case(head: str, bare: Compiled, copy: Path) -> tuple[str, bool]:
    """The first that `check` proves: the database's own triggers and constraints may stand against any one edit."""
    entities = bare.manifest.entities
    edits = list(islice(_edits(bare), _MOST_EDITS_TRIED))
    specs = (_edit_case(edit, entities[edit.entity], more) for edit in edits for more in (False, True))
    for spec in chain(specs, [_reading_case(next(iter(entities)))] if entities else []):
        try:
            if check(LoadedEnvironment(_compile(copy, head + spec)), strict=True).ok:
                return head + spec, True
        except SpecError:
            continue
    return head, False


def draft_entities(compiled: Compiled) -> str:
    entities = compiled.manifest.entities
    lines = ["entities:  # As read from the database. Refine them: a stricter type, enum, min, max, key, ignore, rows."]
    for name, entity in entities.items():
        lines += [f"  {as_yaml(name)}:", f"    key: {as_yaml(entity.key if entity.key[1:] else entity.key[0])}"]
        lines += ["    fields:", *(f"      {as_yaml(n)}: {_field(field)}" for n, field in entity.fields.items())]
    return "\n".join(lines) + "\n" if entities else ""


def _field(field: Field) -> str:
    more = field.model_dump(include={"scale", "references"}, exclude_defaults=True)
    if not more:
        return field.type + "?" * field.optional
    return as_yaml({"type": field.type, **more, **({"optional": True} if field.optional else {})})


def sample_rows(compiled: Compiled) -> dict[str, list[Row]]:
    seed = InitialState(compiled.catalog, _CLOCK)
    return {name: select_rows(seed, name, limit=_ROWS_SAMPLED) for name in compiled.manifest.entities}


def _edits(compiled: Compiled) -> Iterator[_Edit]:
    """A table's second comes after each other's first. Fields that look like a state lead."""
    found = []
    for name, rows in sample_rows(compiled).items():
        entity = compiled.manifest.entities[name]
        row = next((row for row in rows if all(is_plain(row[part]) for part in entity.key)), None)
        if row is None or any(entity.fields[part].type not in ("id", *_EDITED_TYPES) for part in entity.key):
            continue
        options = []
        for column, field in entity.fields.items():
            if column not in entity.key and field.type in _EDITED_TYPES and not field.references:
                others = [other[column] for other in rows if is_plain(other[column]) and other[column] != row[column]]
                is_shared = len({other[column] for other in rows}) < len(rows)
                rank = (not re.search("status|state|状态", column.lower()), not is_shared, not others)
                value = others[0] if others else _another(field, row[column])
                edit = _Edit(name, {part: row[part] for part in entity.key}, column, value)
                options += [] if value is None else [((*rank, entity.key == ["rowid"]), edit)]
        options.sort(key=lambda option: option[0])
        found += [(place, rank, edit) for place, (rank, edit) in enumerate(options)]
    return (edit for *_, edit in sorted(found, key=lambda option: option[:2]))


def is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return 0 < len(value) <= _LONGEST_VALUE and value.isprintable()
    return isinstance(value, int | float) and abs(value) < MAX_EXACT_INTEGER


def _another(field: Field, value: Any) -> Any:
    if field.type in ("integer", "money", "number"):
        return 2 if value == 1 else 1
    return {"boolean": not value, "text": "changed"}.get(field.type)


def _edit_case(edit: _Edit, entity: Entity, has_side_effects: bool) -> str:
    key_args = {_word(part, f"key{n}"): part for n, part in enumerate(edit.key, 1)}
    new, noun = f"new_{_word(edit.field, 'value')}", _word(edit.entity, "record")
    get, set_ = f"get_{noun}", f"set_{noun}_{_word(edit.field, 'field')}"
    types = {arg: _argument(entity.fields[part]) for arg, part in key_args.items()}
    args = {arg: edit.key[part] for arg, part in key_args.items()}
    table, field, key = _sql(edit.entity), _sql(edit.field), " and ".join(edit.key)
    where = " and ".join(f"{_sql(part)} = :{arg}" for arg, part in key_args.items())
    row = " and ".join(f"{part} {value}" for part, value in edit.key.items())
    said = edit.value if isinstance(edit.value, str) else as_yaml(edit.value)
    missing = "else: {code: not_found, message: There is no such record.}"
    goal = as_yaml({"update": edit.entity, "where": edit.key, "values": {edit.field: edit.value}})
    if has_side_effects:
        goal = "like_reference: true  # The database's triggers change more than this one field."
    return f"""
tools:  # A start: replace these with the business's own. Steps are SQL, and :name is an argument.
  {get}:
    description: {as_text(f"Look a record of {edit.entity} up by its {key}.")}
    args: {as_yaml(types)}
    steps:
      - let: {as_text(f"select * from {table} where {where}")}
        {missing}
  {set_}:
    description: {as_text(f"Change the {edit.field} of a record of {edit.entity}.")}
    args: {as_yaml(types | {new: _argument(entity.fields[edit.field])})}
    steps:
      - do: {as_text(f"update {table} set {field} = :{new} where {where}")}
        {missing}

forbid:  # Must never happen, in any case.
  - {as_yaml({"id": "look-first", "call": set_, "unless_after": {"call": get, "same": list(key_args)}})}

cases:
  first-change:
    task: {as_text(f"In {edit.entity}, set {edit.field} to {said} for the record with {row}.")}
    goal:  # Must be so at the end. Any other change fails the attempt.
      - {goal}
    reference:  # A right solution. `check` runs it, and wrong ones made from it.
      - {as_yaml({"call": get, "args": args})}
      - {as_yaml({"call": set_, "args": args | {new: edit.value}})}
      - say: It is changed.
"""


def _reading_case(entity: str) -> str:
    tool = f"count_{_word(entity, 'records')}"
    return f"""
tools:  # A start: replace this with the business's own. Steps are SQL.
  {tool}:
    description: {as_text(f"Count the records of {entity}.")}
    steps:
      - let: {as_text(f"select count(*) as records from {_sql(entity)}")}

cases:
  first-look:
    task: {as_text(f"Have the records of {entity} counted.")}
    goal:  # Must be so at the end. Any change to the data fails the attempt.
      - call: {tool}
    reference:  # A right solution. `check` runs it, and wrong ones made from it.
      - call: {tool}
      - say: They are counted.
"""


def _argument(field: Field) -> Any:
    if field.type == "money" and field.scale != 2:
        return {"type": "money", "scale": field.scale}
    return "integer" if field.type == "id" else field.type


def _word(name: str, otherwise: str) -> str:
    """For the names of tools and arguments, which clients want short and in ASCII."""
    return "_".join(re.findall("[a-z][a-z0-9]*", name.lower()))[:20] or otherwise


def _sql(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d]\w*", name) and name.upper() not in apsw.keywords else quote(name)


def as_text(text: str) -> str:
    """A value that has its line to itself needs quotes less often."""
    return text if text.isprintable() and not re.search(": | #|:$", text) else as_yaml(text)
