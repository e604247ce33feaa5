"""Writes an environment as three folders, each for another reader: the server, the agent and the judge."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from evalenv_audit.rules import Pattern, Rules
from evalenv_audit.wording import show_matcher, show_pattern
from evalenv_common.fields import Field
from evalenv_common.model import as_list
from evalenv_common.text import listing
from mcp_evalenv.authoring.owned_folder import Content, OwnedFolder, file_errors
from mcp_evalenv.authoring.worker_view import worker_view
from mcp_evalenv.compiler.cases import file_name
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.spec.folder import SPEC_NAME
from mcp_evalenv.spec.loader import LoadedSpec, load_spec
from mcp_evalenv.spec.models import Question

_CLOSED_WORLD = "Any change that neither a goal nor this list covers fails the attempt, even if it was taken back."
_USUAL_COUNTS = (None, {"is": 1}, {"gte": 1})
_LIMITS = {"calls": "tool calls", "seconds": "seconds in all", "reply_seconds": "seconds for a reply"}

_FOLDERS = ("env_runtime", "work", "judge")
_GITIGNORE = ".gitignore"
_HEADING = "# Written by mcp-evalenv compile.\n"
# By name, so that a file which the user adds beside them is not hidden from git.
_IGNORE_THE_FOLDERS = _HEADING + f"/{_GITIGNORE}\n" + "".join(f"/{name}/*\n" for name in _FOLDERS)
_IGNORE_ALL = _HEADING + "*\n"
_ANOTHER_FOLDER = "give --out another folder."


def judge_briefing(loaded_env: LoadedEnvironment, case: str) -> str:
    """What a judge is told of a case, in Markdown: what the agent was told, and what it is held to."""
    view, rules, spec = worker_view(loaded_env, case), loaded_env.compiled.rules(case), loaded_env.compiled.case(case)
    limits = [f"- At most {most:g} {_LIMITS.get(name, name)}" for name, most in rules.limits if most is not None]
    sections = {
        "Task": _fenced(view.task),
        "Policy": _fenced(view.policy),
        "Tools": "\n".join(map(_tool, view.tools)),
        "Must be so at the end": _rules(rules.goal, rules),
        "May also change": f"{_rules(rules.allow, rules) or 'Nothing.'}\n\n{_CLOSED_WORLD}",
        "Must never happen": _rules(rules.forbid, rules),
        "Limits": "\n".join(limits),
        "Rubric": "\n".join(map(_question, spec.rubric)),
    }
    parts = [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join([f"# {rules.environment} / {case}", f"The case's clock reads {spec.clock}.", *parts]) + "\n"


def _fenced(text: str) -> str:
    """So that the text's own headings and fences cannot pass for the briefing's."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.rstrip()}\n{fence}" if text.strip() else ""


def _line(text: str) -> str:
    return " ".join(text.split())


def _tool(tool: Mapping[str, Any]) -> str:
    signature = _line(f"{tool['name']}({', '.join(tool['input_schema'].get('properties', ()))})")
    return f"- `{signature}`{', read-only' if tool['read_only'] else ''}: {_line(tool['description'])}"


def _question(question: Question) -> str:
    options = [f"weight {question.weight:g}"] if question.weight != 1 else []
    options += [f"passes from {question.threshold:g}"] if question.threshold is not None else []
    return _line(f"- `{question.id}`: {question.question}" + (f" ({', '.join(options)})" if options else ""))


def _rules(patterns: Sequence[Pattern], rules: Rules) -> str:
    return "\n".join(line for pattern in patterns for line in _rule(pattern, rules))


def _rule(pattern: Pattern, rules: Rules) -> Iterator[str]:
    name = f"`{pattern.id}`{' (soft)' if pattern.severity == 'soft' else ''}: " if pattern.id else ""
    count = "" if pattern.count in _USUAL_COUNTS else f" (count: {show_matcher(pattern.count)})"
    undone = ", only if it is taken back" if pattern.undone else ""
    yield _line(f"- {name}{_sought(pattern, rules)}{count}{undone}")
    if pattern.description:
        yield f"  ({_line(pattern.description)})"
    for number, option in enumerate(pattern.any or (), 1):
        yield f"  - alternative {number}, all of:"
        yield from (f"    {line}" for part in option for line in _rule(part, rules))


def _sought(pattern: Pattern, rules: Rules) -> str:
    if pattern.any:
        return "one of these alternatives"
    if pattern.like_reference:
        aside = f", apart from {', '.join(pattern.ignore)}" if pattern.ignore else ""
        fields_named = f" in {', '.join(pattern.ignore_case)}" if isinstance(pattern.ignore_case, list) else ""
        caseless = f", whatever the letter case{fields_named}" if pattern.ignore_case else ""
        return f"the same net changes as the reference solution makes{aside}{caseless}"
    if pattern.sql or pattern.jq:
        return f"a {show_pattern(pattern, {})}{' of the jq program' if pattern.jq else ''}: {pattern.sql or pattern.jq}"
    entity = rules.entities.get(pattern.entity)
    fields: Mapping[str, Field] = entity.fields if entity else rules.arguments.get(pattern.call or "", {})
    return f"{'an' if pattern.update else 'a'} {show_pattern(pattern, fields)}"


def write_out(loaded_env: LoadedEnvironment, spec: Path, out: Path) -> dict[str, Path]:
    """Gives each folder by its name. If anything of the user's is in the way, nothing is written."""
    loaded = load_spec(spec)
    if loaded.folder.digest() != loaded_env.manifest.spec_hash:
        raise EvalEnvError(f"a file of {spec} changed while it was being compiled\n  Run the command again.")
    cases = loaded_env.manifest.cases
    work = {
        f"{file_name(case)}/{name}": content
        for case in cases
        for name, content in _work_files(loaded_env, case, loaded).items()
    }
    judge = {f"{file_name(case)}.md": judge_briefing(loaded_env, case) for case in cases}
    contents: list[Mapping[str, Content]] = [_runtime_files(loaded_env, spec, loaded), work, judge]
    with file_errors(out):
        shared = _holds_other_files(out)
        ignore: dict[str, Content] = {_GITIGNORE: _IGNORE_ALL} if shared else {}
        folders = [OwnedFolder(out / name, {**files, **ignore}) for name, files in zip(_FOLDERS, contents, strict=True)]
        for folder in folders:
            _check_apart_from_sources(folder, loaded)
            _check_nothing_is_lost(folder)
        if not shared:
            out.mkdir(parents=True, exist_ok=True)
            (out / _GITIGNORE).write_bytes(_IGNORE_THE_FOLDERS.encode())
    for folder in folders:
        folder.write()
    return {folder.path.name: folder.path for folder in folders}


def _work_files(loaded_env: LoadedEnvironment, case: str, loaded: LoadedSpec) -> dict[str, Content]:
    given = {name: loaded.folder.path / name for name in loaded_env.compiled.case(case).files}
    return {**given, **worker_view(loaded_env, case).texts()}


def _runtime_files(loaded_env: LoadedEnvironment, spec: Path, loaded: LoadedSpec) -> dict[str, Content]:
    files: dict[str, Content] = {name: loaded.folder.path / name for name in loaded.folder.used if name != spec.name}
    if backend := loaded_env.manifest.backend:
        inside = [Path(path) for path in backend.files if Path(path).is_relative_to(backend.folder)]
        files |= {path.relative_to(backend.folder).as_posix(): path for path in inside if not path.samefile(spec)}
    if SPEC_NAME in files:
        raise EvalEnvError(f"{spec} uses {SPEC_NAME}, which is the name that its own copy needs\n  Rename that file.")
    for journal in loaded.database[1:]:
        # The copy of a linked database is no link, so its journals must lie beside the copy.
        database = loaded.database[0].relative_to(loaded.folder.path).as_posix()
        files[f"{database}-{journal.name.rpartition('-')[2]}"] = journal
    template = "template.db"
    while template in map(str.lower, files):
        template = f"compiled-{template}"
    loaded_env.compiled.check_template(whole=True)
    return files | {SPEC_NAME: spec, template: loaded_env.compiled.template}


def _holds_other_files(out: Path) -> bool:
    if not os.path.lexists(out):
        return False
    return not all(path.name in _FOLDERS or _is_our_gitignore(path) for path in out.iterdir())


def _is_our_gitignore(path: Path) -> bool:
    return path.name == _GITIGNORE and path.is_file() and path.read_bytes() == _IGNORE_THE_FOLDERS.encode()


def _check_apart_from_sources(folder: OwnedFolder, loaded: LoadedSpec) -> None:
    target, sources = Path(os.path.realpath(folder.path)), loaded.folder.path.resolve()
    if any((sources / name).resolve().is_relative_to(target) for name in loaded.folder.used):
        raise EvalEnvError(f"{folder.path} holds the environment's own sources\n  To keep them, {_ANOTHER_FOLDER}")
    if not target.is_relative_to(sources):
        return
    written = [(target / name).relative_to(sources).parts for name in folder.files]
    globs = [("include", glob) for glob in loaded.spec.include]
    for case in loaded.spec.cases:
        globs += [("files", str(glob)) for glob in as_list(loaded.node.value["cases"][case].get("files") or [])]
    for key, glob in globs:
        named = Path(glob).parts
        whole_folder = named[-1:] == ("**",) or (sources / glob).is_dir()
        if any(_is_included(parts, (*named, "**", "*") if whole_folder else named) for parts in written):
            cause = f"the spec's `{key}: {glob}` would take in what is written to {folder.path}"
            raise EvalEnvError(f"{cause}\n  Narrow that pattern, or {_ANOTHER_FOLDER}")


def _is_included(path: Sequence[str], glob: Sequence[str]) -> bool:
    if not path or not glob:
        return not path and not glob
    if path[0].startswith(".") and path[0] not in glob:
        return False
    if glob[0] == "**":
        return _is_included(path, glob[1:]) or _is_included(path[1:], glob)
    return fnmatch(path[0], glob[0]) and _is_included(path[1:], glob[1:])


def _check_nothing_is_lost(folder: OwnedFolder) -> None:
    path = folder.path
    foreign = path.is_symlink() or (path.exists() and not folder.is_ours and (path.is_file() or any(path.iterdir())))
    if in_the_way := [path] if foreign else [*folder.obstacles(), *folder.edited()]:
        cause = "nothing was written, as compile would replace what it did not write"
        named = listing([str(found) for found in in_the_way])
        raise EvalEnvError(f"{cause}: {named}\n  Move or delete that, or {_ANOTHER_FOLDER}")
