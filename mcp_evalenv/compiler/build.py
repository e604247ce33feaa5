"""Compiles a loaded spec into a folder."""

import hashlib
import os
import shutil
from functools import partial
from pathlib import Path

from evalenv_common.files import file_hash
from mcp_evalenv.backends.choice import backend_of, describe_backend, reference_results
from mcp_evalenv.compiler.case_templates import TemplateCompiler
from mcp_evalenv.compiler.cases import CaseCompiler
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.entities import compile_entities
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.compiler.imported.build import build_from_database
from mcp_evalenv.compiler.manifest import Case, Manifest, stored_form
from mcp_evalenv.compiler.outside import compile_backend, compile_outside_tools
from mcp_evalenv.compiler.patterns import PatternCompiler
from mcp_evalenv.compiler.python_checks import check_functions
from mcp_evalenv.compiler.sql_checks import SqlChecker
from mcp_evalenv.compiler.template import build_template
from mcp_evalenv.compiler.tools import add_wait_tool, compile_tools
from mcp_evalenv.engine.database import Catalog
from mcp_evalenv.spec.loader import LoadedSpec


def build(loaded: LoadedSpec, spec_hash: str, template: Path, sources: Path, files: Path) -> Manifest:
    """Write the template, pinned sources and cases' files. Raises `SpecError` with all the problems found."""
    spec, node, folder = loaded.spec, loaded.node, loaded.folder
    problems = node.problems
    if not spec.name.strip() or not spec.name.replace("\N{ZERO WIDTH JOINER}", "").isprintable():
        (node / "name").error("the name must be one line of text", "For example: name: refund-desk")
    if not loaded.declared("cases") and not (node / "cases").place.empty:
        node.warn("the spec has no cases, so no attempt can be started", "Add one under `cases`.")
    described = describe_backend(loaded, template) if spec.backend else None
    if described:
        entities, seeded = described.entities, described.seeded
    elif loaded.database:
        entities, seeded = build_from_database(loaded, template)
    else:
        entities = compile_entities(spec.entities, node / "entities")
        seeded = build_template(template, entities, loaded.seed_rows, problems)
    source_hashes = {}
    for name in sorted(name for name, pinned in folder.used.items() if pinned):
        (sources / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder.path / name, sources / name)
        source_hashes[name] = file_hash(sources / name)

    sql = SqlChecker(Catalog(template, entities))
    tools = compile_outside_tools(loaded, described.tools) if described else compile_tools(loaded, sql, sources)
    add_wait_tool(loaded, tools)
    patterns = PatternCompiler(sql, tools, dict.fromkeys([*loaded.declared("tools"), *tools]))
    case_compiler = CaseCompiler(loaded, patterns, seeded, described.user_tools if described else ())
    template_compiler = TemplateCompiler(loaded, case_compiler, sql, seeded)
    cases: dict[str, Case] = {}
    for name, written in spec.cases.items():
        if written.for_each is None:
            cases[name] = case_compiler.compile(name, written, node / "cases" / name, loaded.case_rows[name])
        else:
            cases |= template_compiler.compile(name, written, node / "cases" / name)
    check_functions(HandlerModules(sources), patterns.functions)
    problems.raise_any()
    if described and described.settle_cases:
        described.settle_cases(cases, sql.catalog)
        problems.raise_any()
    given = {name for case in cases.values() for name in case.files}
    hashes = {name: _pin(folder.path / name, files) for name in given}
    for case in cases.values():
        case.file_hashes = {name: hashes[name] for name in case.files}

    warnings = {(os.path.relpath(w.file, folder.path), w.line, w.path, w.cause, w.mend) for w in problems.warnings}
    manifest = Manifest(
        name=spec.name,
        description=spec.description,
        policy=spec.policy,
        spec_hash=spec_hash,
        spec_files=loaded.files,
        source_hashes=source_hashes,
        template=file_hash(template),
        template_bytes=template.stat().st_size,
        entities=entities,
        tools=tools,
        backend=compile_backend(loaded, described) if described else None,
        cases={name: stored_form(case) for name, case in cases.items()},
        warnings=sorted(warnings),
    )
    if spec.injections:
        draft = Compiled("", manifest, sources.parent, template)
        try:
            results = partial(reference_results, draft, backend_of(draft))
            further = case_compiler.injections.further_cases(cases, results)
        finally:
            draft.handlers.forget()
        problems.raise_any()
        manifest.cases |= {name: stored_form(case) for name, case in further.items()}
    return manifest


def _pin(file: Path, folder: Path) -> str:
    content = file.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / digest).write_bytes(content)
    return digest
