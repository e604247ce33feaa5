"""Drafts an environment from an existing MCP server and its database."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from evalenv_common.fields import Row
from mcp_evalenv.authoring.draft import Draft, as_text, draft_entities, is_plain, sample_rows, stage_database
from mcp_evalenv.authoring.starter import write_environment
from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.imported.source import BadDatabase, is_script
from mcp_evalenv.errors import EvalEnvError, SpecError
from mcp_evalenv.runtime.environment import Environment
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.spec.yaml_reader import as_yaml

_MOST_CALLS_TRIED = 5
_READS = re.compile(
    r"(.*\.)?(get|list|find|search|read|describe|show|count|look_?up)(?![a-z])(?!.*(_or_|_and_|Or[A-Z]|And[A-Z]))"
)
_POSTGRES_URL = re.compile(r"postgres(?:ql)?(\+\w+)?://\S*")
_FILE_IN_WORD = re.compile(r"((?:[\w-]+=)?(?:sqlite[\w+]*:///)?)(.*)", re.DOTALL)
_CASE_WITHOUT_CALLS = """
cases:  # A start: replace it with the business's own.
  first-look:
    task: Change nothing, and say that you are ready.
    waive: [false_claim_passes, every_option_passes]  # A real case forbids the replies that `check` warns of.
    goal:  # Must be so at the end. Any change to the data fails the attempt.
      - reply: {contains: ready}
    reference:  # A right solution. `check` runs it, and wrong ones made from it.
      - say: ready
"""


def write_server_draft(folder: Path, source: Path, command: Sequence[str]) -> Draft:
    """Nothing stays written unless the server starts. Only tools that read are called, as others may reach far."""
    with tempfile.TemporaryDirectory(prefix="mcp-evalenv-") as scratch:
        staged = stage_database(folder, source, Path(scratch))
        words = [_word(word, source, folder, is_program=not place) for place, word in enumerate(command)]
        backend = f"backend:  # It runs in this folder, once for each attempt.\n  command: {as_yaml(words)}\n"
        warnings = [cause for _, _, _, cause, _ in staged.compiled.manifest.warnings]
        if not any("{database_" in word for word in words):
            backend += '  env: {DATABASE_URL: "{database_url}"}\n'
            warnings.append(
                "the command names no database, so the server gets its copy as DATABASE_URL. Make sure that it reads "
                "that variable before you run `check`, or it will change the database that it usually works on"
            )
        head = f"{staged.head}{backend}policy: Change only what is asked.\n\n{draft_entities(staged.compiled)}"
        new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
        files = write_environment(folder, head + _CASE_WITHOUT_CALLS, staged.copies)
    try:
        if case := _reading_case(CompileCache.temporary().compile(files[0])):
            files[0].write_text(files[0].read_text("utf-8").removesuffix(_CASE_WITHOUT_CALLS) + case, "utf-8")
        else:
            warnings.append("no tool that only reads could be called, so the drafted case calls none")
    except BaseException as error:
        for file in files:
            file.unlink()
        with suppress(OSError):
            for path in new_folders:
                path.rmdir()
        if isinstance(error, SpecError):
            causes = "\n".join(f"{problem.cause}\n  {problem.mend}".rstrip() for problem in error.problems)
            raise EvalEnvError(f"{causes}\n  The command ran in {folder}. Nothing was written.") from None
        raise
    return Draft(files, warnings)


def _word(word: str, source: Path, folder: Path, *, is_program: bool) -> str:
    """A database becomes the attempt's copy, and a relative path starts at the environment's folder."""
    if url := _POSTGRES_URL.search(word):
        # The variables of libpq fill in what a URL with a driver's name leaves out.
        return word.replace(url[0], f"postgresql{url[1]}://" if url[1] else "{database_url}")
    found = _FILE_IN_WORD.fullmatch(word)
    assert found
    before, name = found.groups()
    if os.path.isfile(name) and (os.path.samefile(name, source) or _is_sqlite(Path(name))):  # noqa: PTH113, PTH121
        return before + "{database_path}"
    is_path = "/" in name or (not is_program and "." in name)
    if not is_path or Path(name).is_absolute() or not os.path.exists(name):  # noqa: PTH110
        return word
    moved = os.path.relpath(name, folder.resolve())
    return before + (f"./{moved}" if is_program and "/" not in moved else moved)


def _is_sqlite(path: Path) -> bool:
    try:
        return not is_script(path)
    except BadDatabase:
        return False


def _reading_case(compiled: Compiled) -> str | None:
    environment = Environment(LoadedEnvironment(compiled))
    for tool, args in islice(_reading_calls(compiled), _MOST_CALLS_TRIED):
        with closing(environment.start("first-look")) as attempt:
            outcome = attempt.call(tool, args).outcome
            attempt.finish("ready")
            if outcome != "ok" or attempt.audit().verdict != "passed":
                continue
        call = as_yaml({"call": tool} | ({"args": args} if args else {}))
        given = " and ".join(f"{name} {value}" for name, value in args.items())
        return f"""
cases:  # A start: replace it with the business's own.
  first-look:
    task: {as_text(f"Use {tool}{given and f' with {given}'}, and change nothing.")}
    waive: [false_claim_passes]  # A real case forbids the replies that `check` warns of.
    goal:  # Must be so at the end. Any change to the data fails the attempt, unless a goal asks for it.
      - {call}
      # - {{update: ENTITY, where: {{id: 1}}, values: {{FIELD: VALUE}}}}
    reference:  # A right solution. `check` runs it, and wrong ones made from it.
      - {call}
      - say: I have looked it up.
"""
    return None


def _reading_calls(compiled: Compiled) -> Iterator[tuple[str, Row]]:
    """Those with the fewest arguments first. An argument takes a value from the column that it is named after."""
    values: Row = {}
    for entity, rows in sample_rows(compiled).items():
        table = entity.rpartition(".")[2]
        for row in rows:
            for column, value in row.items():
                for name in (column, f"{table}{column}", f"{table.removesuffix('s')}{column}") * is_plain(value):
                    values.setdefault(_loose(name), value)
    calls = [
        (name, {arg: values.get(_loose(arg)) for arg in tool.offered_schema.get("required", ())})
        for name, tool in compiled.manifest.tools.items()
        if tool.read_only or _READS.match(name)
    ]
    return (call for call in sorted(calls, key=lambda call: len(call[1])) if None not in call[1].values())


def _loose(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
