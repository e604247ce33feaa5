"""Reads a spec with the files that it names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalenv_audit.wording import show, suggestion
from mcp_evalenv.errors import SpecError
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.handler_files import use_handler_files
from mcp_evalenv.spec.models import CaseSpec, EntitySpec, Included, Spec, ToolSpec
from mcp_evalenv.spec.rows import RowSource, row_source
from mcp_evalenv.spec.sites import LocatedDict, Problems, Site
from mcp_evalenv.spec.text_files import read_text
from mcp_evalenv.spec.validation import describe, validated
from mcp_evalenv.spec.yaml_reader import read_yaml

_SECTIONS = tuple(Included.model_fields)


@dataclass
class LoadedSpec:
    """A spec without the parts that were malformed. `site.problems` has what was wrong with those."""

    spec: Spec
    site: Site
    folder: Folder
    seed_rows: dict[str, RowSource]
    case_rows: dict[str, dict[str, RowSource]]

    def declared(self, section: str) -> list[str]:
        """The names in a section, those of malformed parts too."""
        return list((self.site / section).value)


def load_spec(path: Path) -> LoadedSpec:
    folder = Folder(path)
    site = _read_mapping(path, Problems())
    _check_version(site)
    _merge_includes(site, folder)
    _inline_file(site, "policy", folder)
    spec = validated(Spec, site, site.value | {section: {} for section in _SECTIONS})
    for name in (site / "cases").value:
        _inline_file(site / "cases" / name, "task", folder)
    entities = {name: validated(EntitySpec, site / "entities" / name) for name in (site / "entities").value}
    tools = {name: validated(ToolSpec, site / "tools" / name) for name in (site / "tools").value}
    cases = {name: validated(CaseSpec, site / "cases" / name) for name in (site / "cases").value}
    if spec is None or None in entities.values():
        site.problems.raise_any()
    assert spec is not None
    spec.entities = {name: entity for name, entity in entities.items() if entity}
    spec.tools = {name: tool for name, tool in tools.items() if tool}
    spec.cases = {name: case for name, case in cases.items() if case}
    for name, tool in spec.tools.items():
        if tool.handler:
            use_handler_files(tool.handler, site / "tools" / name / "handler", folder)
    seed_rows = {name: row_source(site / "entities" / name / "rows", folder) for name in spec.entities}
    case_rows = {
        name: {entity: row_source(site / "cases" / name / "rows" / entity, folder) for entity in case.rows}
        for name, case in spec.cases.items()
    }
    return LoadedSpec(spec, site, folder, seed_rows, case_rows)


def _read_mapping(path: Path, problems: Problems) -> Site:
    site = Site.root(read_yaml(read_text(path), str(path)), path, problems)
    if not isinstance(site.value, LocatedDict):
        cause = f"expected a mapping, found {describe(site.value)}"
        raise SpecError([site.problem(cause, "A spec has the keys version, name, entities, tools and cases.")])
    for section in _SECTIONS:
        if not isinstance(found := site.value.get(section), LocatedDict):
            if found is not None:
                (site / section).error(f"expected a mapping by name, found {describe(found)}")
            site.value[section] = LocatedDict()
    return site


def _check_version(site: Site) -> None:
    version = site.value.get("version")
    if isinstance(version, int) and version > 1:
        cause = f"this spec is of version {version}, and this mcp-evalenv reads version 1"
        raise SpecError([(site / "version").problem(cause, "Upgrade mcp-evalenv.")])


def _merge_includes(site: Site, folder: Folder) -> None:
    globs = site.value.get("include")
    for index, pattern in enumerate(globs if isinstance(globs, list) else [globs]):
        if not isinstance(pattern, str):
            continue
        at = site / "include" / index if isinstance(globs, list) else site / "include"
        for name in _matches(pattern, at, folder):
            if name not in folder.used and (path := folder.file(name, at, pinned=True)):
                _merge(site, _read_mapping(path, site.problems))


def _matches(pattern: str, site: Site, folder: Folder) -> list[str]:
    if Path(pattern).is_absolute() or ".." in Path(pattern).parts:
        site.error(f"{pattern} is outside the environment's folder", "Give a path inside it.")
        return []
    try:
        paths = [path.relative_to(folder.path) for path in sorted(folder.path.glob(pattern)) if path.is_file()]
    except (ValueError, IndexError, OSError):
        paths = []
    # Hidden folders hold homes, whose pinned copies of this very spec must not come back in.
    names = [path.as_posix() for path in paths if not any(p.startswith(".") and p not in pattern for p in path.parts)]
    if not names:
        site.error(f"no file matches {show(pattern)}", "Patterns are relative to the spec's folder: cases/*.yaml")
    return names


def _merge(site: Site, included: Site) -> None:
    for section, parts in included.value.items():
        if section not in _SECTIONS:
            (included / section).error(f"an included file cannot have {show(section)}", suggestion(section, _SECTIONS))
            continue
        merged = site.value[section]
        for name, part in parts.items():
            if name in merged:
                first = merged.places[name]
                (included / section / name).error("duplicate name", f"It first stands at {first.file}:{first.line}.")
            else:
                merged[name], merged.places[name] = part, parts.places[name]


def _inline_file(site: Site, key: str, folder: Folder) -> None:
    """Put a file's text in the place of `{file: PATH}`."""
    value: Any = (site / key).value
    if isinstance(value, dict) and list(value) == ["file"] and isinstance(value["file"], str):
        path = folder.file(value["file"], site / key / "file")
        site.value[key] = read_text(path) if path else "(unread)"
