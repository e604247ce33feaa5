"""A compiled environment, open for use."""

import hashlib
from base64 import b64decode, b64encode
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from evalenv_audit.rules import Rules
from evalenv_common.fields import Row
from evalenv_common.text import show, suggestion
from evalenv_common.values import parse_moment, to_stored
from mcp_evalenv.compiler.handler_modules import HandlerModules
from mcp_evalenv.compiler.manifest import Case, Manifest
from mcp_evalenv.engine.database import Catalog, InitialState
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.overlay import Pages
from mcp_evalenv.engine.page_codec import pack_pages, unpack_pages
from mcp_evalenv.engine.sql_text import quote
from mcp_evalenv.errors import NotFound, StoreError

RESTORE = "Restore it from a backup, or compile the same spec into this home again."


def pages_as_text(pages: Pages) -> str:
    """For a case's `start`."""
    return b64encode(pack_pages(pages)).decode() if pages else ""


def pages_of(case: Case) -> Pages:
    return unpack_pages(b64decode(case.start)) if case.start else {}


def select_rows(state: InitialState, entity: str, where: Row | None = None, limit: int = -1) -> list[Row]:
    """An entity's rows at a case's start, or those of them that have these values."""
    declared, where = state.catalog.entities[entity], where or {}
    tests = " and ".join(["true", *(f"{quote(name)} = ?" for name in where)])
    values = [to_stored(declared.fields[name], value) for name, value in where.items()]
    with History(state).reading(0) as database:
        rows = database.fetch(f"{state.catalog.row_select[entity]} where {tests} limit {limit}", values)
    return list(map(state.catalog.row_readers[entity], rows))


def quarantine_of(folder: Path) -> Path:
    # Outside the folder, so that it can be there first, and no copy of an environment brings its own.
    return folder.parent / "untrusted" / folder.name


def references_of(folder: Path) -> Path:
    """Where a home keeps the references that a backend played, for audits without it."""
    return folder.parent / "references" / folder.name


def _names_python(patterns: object) -> bool:
    """Of patterns as they are stored, so that no case has to be validated."""
    if isinstance(patterns, dict):
        return "python" in patterns or _names_python(patterns.get("any") or patterns.get("obeyed"))
    return isinstance(patterns, list) and any(map(_names_python, patterns))


class Compiled:
    """A compiled environment, opened from its folder: the manifest, the template and the pinned sources."""

    def __init__(
        self, compiled_id: str, manifest: Manifest, folder: Path, template: Path, owner: object = None
    ) -> None:
        self.id = compiled_id
        self.manifest = manifest
        self.folder = folder
        self.template = template
        self.handlers = HandlerModules(self.sources, self.quarantine)
        # A temporary folder lives as long as what was compiled into it.
        self._owner = owner
        self._cases: dict[str, Case] = {}
        self._rules: dict[str, Rules] = {}
        self._initial_states: dict[tuple[str | None, str], InitialState] = {}

    @property
    def sources(self) -> Path:
        return self.folder / "sources"

    @property
    def quarantine(self) -> Path:
        """A folder that exists for as long as the handlers are untrusted."""
        return quarantine_of(self.folder)

    @cached_property
    def has_python_checks(self) -> bool:
        cases = self.manifest.cases.values()
        return any(_names_python(case.get(role)) for case in cases for role in ("goal", "forbid", "injections"))

    @property
    def has_handlers(self) -> bool:
        """Whether its tools or rules run code of the author's, which an archive may not bring along unasked."""
        tools = self.manifest.tools.values()
        return self.manifest.backend is not None or any(tool.handler for tool in tools) or self.has_python_checks

    def paths(self) -> list[Path]:
        """All the files that it consists of."""
        return [path for path in (*sorted(self.folder.rglob("*")), self.template) if path.is_file()]

    def recorded_reference(self, case: str, attempt: str = "") -> Path:
        """Where an import leaves the calls of a reference that cannot be played without untrusted handlers.

        An attempt has its own if its archive differed from the first.
        """
        return self.quarantine / f"{hashlib.sha256((case + attempt).encode()).hexdigest()}.json"

    @cached_property
    def catalog(self) -> Catalog:
        self.check_template(whole=True)
        return Catalog(self.template, self.manifest.entities)

    def check_template(self, *, whole: bool) -> None:
        try:
            with self.template.open("rb") as file:
                intact = self.template.stat().st_size == self.manifest.template_bytes and (
                    not whole or hashlib.file_digest(file, "sha256").hexdigest() == self.manifest.template
                )
        except OSError as error:
            cause = f"cannot be read ({error.strerror})"
        else:
            if intact:
                return
            cause = "is damaged"
        raise StoreError(f"the template of {self.manifest.name}, {self.template}, {cause}\n  {RESTORE}")

    def case(self, name: str) -> Case:
        if name not in self._cases:
            if name not in self.manifest.cases:
                mend = suggestion(str(name), self.manifest.cases, "Cases")
                raise NotFound(f"{self.manifest.name} has no case {show(name)}\n  {mend}")
            self._cases[name] = Case.model_validate(self.manifest.cases[name])
        return self._cases[name]

    def clean_name(self, name: str) -> str:
        return self.case(name).clean or name

    def initial_state(self, name: str) -> InitialState:
        return self.start_of(self.case(name))

    def start_of(self, case: Case) -> InitialState:
        """Cases that start alike share one, and with it a warm connection."""
        if (key := (case.clock, case.start)) not in self._initial_states:
            self._initial_states[key] = InitialState(self.catalog, parse_moment(case.clock or ""), pages_of(case))
        return self._initial_states[key]

    def offered(self, name: str) -> list[str]:
        subset = self.case(name).tools
        return [tool for tool in self.manifest.tools if subset is None or tool in subset]

    def files(self, name: str) -> dict[str, bytes]:
        """What the case hands to its agent, by relative path."""
        return {file: self.pinned_file(digest) for file, digest in self.case(name).file_hashes.items()}

    def pinned_file(self, digest: str) -> bytes:
        path = self.folder / "files" / digest
        with suppress(OSError):
            if hashlib.sha256(content := path.read_bytes()).hexdigest() == digest:
                return content
        raise StoreError(f"{path}, a file of a case of {self.manifest.name}, is missing or damaged\n  {RESTORE}")

    def rules(self, name: str) -> Rules:
        """The same object each time, as the audit keeps what it derives on it."""
        return self._rules.get(name) or self._rules.setdefault(name, self._new_rules(name))

    def _new_rules(self, name: str) -> Rules:
        case, manifest = self.case(name), self.manifest
        return Rules(
            environment=manifest.name,
            case=name,
            spec_hash=manifest.spec_hash,
            entities=manifest.entities,
            arguments={tool: spec.args for tool, spec in manifest.tools.items()},
            goal=case.goal,
            allow=case.allow,
            forbid=case.forbid,
            limits=case.limits,
            injections=case.injections,
        )
