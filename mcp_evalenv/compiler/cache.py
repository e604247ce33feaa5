"""Keeps compiled environments by their content: the cache, and what attempts pin.

compiled/ID/manifest.json, sources/    ID is the manifest's hash
compiled/ID/files/SHA256               what the cases hand to their agents
templates/SHA256.db
compiled/by-source/HASH                the ID that these sources gave with this version
compiled/by-path/HASH                  the paths of the files that the spec at one path uses, to hide from agents
compiled/untrusted/ID/                 is there while the handlers are an archive's, and may not run
"""

import filecmp
import hashlib
import json
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import apsw

from evalenv_common.json import dump_json
from mcp_evalenv.compiler.compiled import Compiled, quarantine_of
from mcp_evalenv.compiler.folder_locks import HOME_LOCK, lock_folder
from mcp_evalenv.compiler.handler_checks import handlers_import
from mcp_evalenv.compiler.manifest import MANIFEST_FORMAT, MANIFEST_VERSION, Manifest, stored_form
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.version import PRODUCER

# Importing handlers redirects the process's stdout.
_COMPILING = threading.RLock()


class CompileCache:
    """A folder of compiled environments, each stored under the hash of its content."""

    def __init__(self, root: Path, owner: object = None) -> None:
        self._root = root
        self._owner = owner
        self._open: dict[str, Compiled] = {}
        self._held: set[str] = set()
        self._places: dict[str, tuple[Path, Path, Path]] = {}
        """Each pinned folder, template and quarantine, as every attempt asks and a path is slow to make."""
        self._locked = False
        self._undo: ExitStack | None = None
        """Set while what is pinned comes from outside."""

    @classmethod
    def temporary(cls) -> "CompileCache":
        folder = _TemporaryFolder()
        return cls(folder.path, folder)

    def compile(self, spec: Path) -> Compiled:
        """Raises `SpecError` if the spec is wrong."""
        from mcp_evalenv.compiler.build import build
        from mcp_evalenv.spec.loader import load_spec

        loaded = load_spec(spec)
        spec_hash = loaded.folder.digest()
        pointer = self._root / "compiled" / "by-source" / _hash(f"{spec_hash} {PRODUCER}".encode())
        if not loaded.node.problems.errors and (cached := self._cached(pointer, loaded.folder, spec_hash)):
            self._note_origin(spec, loaded.folder, cached.manifest)
            return cached
        with _COMPILING, self._staging() as staging:
            new = staging / "compiled"
            manifest = build(loaded, spec_hash, staging / "template.db", new / "sources", new / "files")
            if loaded.folder.digest() != spec_hash:
                raise EvalEnvError(f"a file of {spec} changed while it was being compiled\n  Run the command again.")
            stored = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION} | stored_form(manifest)
            data = dump_json(stored).encode()
            (new / "manifest.json").write_bytes(data)
            (staging / "pointer").write_text(_hash(data))
            with self.locked():
                self._install(staging, _hash(data), manifest.template)
                pointer.parent.mkdir(exist_ok=True)
                (staging / "pointer").replace(pointer)
        self._note_origin(spec, loaded.folder, manifest)
        return self.open(_hash(data))

    def open(self, compiled_id: str) -> Compiled:
        if compiled_id not in self._open:
            folder = self._root / "compiled" / compiled_id
            manifest = _read_manifest(folder / "manifest.json", compiled_id)
            self._open[compiled_id] = Compiled(
                compiled_id, manifest, folder, self._template(manifest.template), self._owner
            )
        return self._open[compiled_id]

    def origins(self) -> list[Path]:
        """The files that each spec used when it was last compiled here."""
        notes = self._root.glob("compiled/by-path/*")
        return [Path(os.fsdecode(path)) for note in notes for path in note.read_bytes().split(b"\0") if path]

    def pin(self, compiled: Compiled) -> None:
        """Make sure that this compile cache has its own copy, on which a new attempt can run."""
        compiled.handlers.require_trust()
        if compiled.id not in self._places:
            folder = self._root / "compiled" / compiled.id
            self._places[compiled.id] = folder, self._template(compiled.manifest.template), quarantine_of(folder)
        folder, template, quarantine = self._places[compiled.id]
        is_held = compiled.id in self._held and folder.is_dir()
        if (is_held or self._hold(compiled.id)) and template.is_file() and not quarantine.exists():
            return
        with self._staging() as staging, self.locked():
            shutil.copytree(compiled.folder, staging / "compiled")
            if not template.is_file():
                shutil.copyfile(compiled.template, staging / "template.db")
            if self._undo is not None:
                self._admit(compiled, self._undo)
            self._install(staging, compiled.id, compiled.manifest.template)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Handlers that are pinned meanwhile are untrusted. If the block fails, what it pinned is taken away again."""
        with self._staging(), self.locked(), ExitStack() as undo:
            self._undo = undo
            try:
                yield
            finally:
                self._undo = None
            undo.pop_all()

    def trust(self, compiled: Compiled, sources: Path) -> None:
        """Consent is for the handlers in `sources`. The id does not cover them, so others may have come under it."""
        with self._staging() as staging, self.locked():
            if not compiled.handlers.trusted:
                shutil.copytree(sources, staging / "compiled" / "sources")
                self._install(staging, compiled.id, compiled.manifest.template)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No other process adds to the compile cache or takes from it meanwhile."""
        with HOME_LOCK, ExitStack() as stack:
            if not self._locked:
                if (lock := lock_folder(self._root / "compiled")) is not None:
                    stack.callback(os.close, lock)
                self._locked = True
                stack.callback(setattr, self, "_locked", False)
            yield

    def _hold(self, compiled_id: str) -> bool:
        """Tells `prune` that attempts may yet be started on it. False if it is not there."""
        folder = self._root / "compiled" / compiled_id
        if not folder.is_dir():
            self._held.discard(compiled_id)
            return False
        wanted = self._owner is None and self._undo is None and compiled_id not in self._held
        if wanted and (lock := lock_folder(folder, shared=True)) is not None:
            self._held.add(compiled_id)
            weakref.finalize(self, os.close, lock)
        return folder.is_dir()

    def _admit(self, compiled: Compiled, undo: ExitStack) -> None:
        folder, template = self._root / "compiled" / compiled.id, self._template(compiled.manifest.template)
        quarantine = quarantine_of(folder)
        if compiled.has_handlers and not (folder / "sources").is_dir() and not quarantine.exists():
            quarantine.mkdir(parents=True)
            undo.callback(_lift_if_gone, folder)
        if not folder.exists():
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            undo.callback(self._open.pop, compiled.id, None)
        if not template.exists():
            undo.callback(template.unlink, missing_ok=True)

    def _note_origin(self, spec: Path, folder: Folder, manifest: Manifest) -> None:
        place = folder.path.resolve()
        note = self._root / "compiled" / "by-path" / _hash(bytes(place / spec.name))
        used = {*folder.used, *(manifest.backend.files if manifest.backend else ())}
        paths = b"\0".join(bytes(place / name) for name in sorted(used))
        if self._owner is None and not (note.is_file() and note.read_bytes() == paths):
            with self._staging() as staging:
                note.parent.mkdir(exist_ok=True)
                (staging / "note").write_bytes(paths)
                (staging / "note").replace(note)

    def _template(self, template_hash: str) -> Path:
        return self._root / "templates" / f"{template_hash}.db"

    def _cached(self, pointer: Path, folder: Folder, spec_hash: str) -> Compiled | None:
        try:
            compiled = self.open(pointer.read_text())
            if not (self._hold(compiled.id) and compiled.handlers.trusted):
                return None
            compiled.catalog  # noqa: B018 - opening it checks the template
            for digest in {
                d for case in compiled.manifest.cases.values() for d in case.get("file_hashes", {}).values()
            }:
                compiled.pinned_file(digest)
            pinned = [name for name, is_pinned in folder.used.items() if is_pinned]
            intact = all(filecmp.cmp(folder.path / name, compiled.sources / name, shallow=False) for name in pinned)
        except (OSError, ValueError, StoreError):
            return None
        if not (intact and compiled.manifest.spec_hash == spec_hash):
            return None
        if backend := compiled.manifest.backend:
            if backend.server:
                # Only the server can tell whether it was upgraded.
                return None
            from mcp_evalenv.compiler.outside import is_as_compiled

            return compiled if Path(backend.folder) == folder.path.resolve() and is_as_compiled(backend) else None
        handlers = [tool.handler for tool in compiled.manifest.tools.values() if tool.handler]
        with _COMPILING:
            return compiled if handlers_import(compiled.handlers.fresh(), handlers) else None

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        try:
            for part in ("compiled", "templates"):
                (self._root / part).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".new-", dir=self._root / "compiled") as staging:
                yield Path(staging)
        except (OSError, apsw.FullError, apsw.IOError, apsw.CantOpenError, apsw.ReadOnlyError) as error:
            cause = getattr(error, "strerror", None) or error
            raise StoreError(
                f"cannot write to {self._root}: {cause}\n  Check its free space and permissions."
            ) from None

    def _install(self, staging: Path, compiled_id: str, template_hash: str) -> None:
        """File by file and each at once, so that a rival with the same content, or a damaged copy, does no harm."""
        # Whatever MCP_EVALENV_DURABLE says: these may replace files on which synced attempts depend already.
        self._sync(staging.rglob("*"))
        if (staging / "template.db").exists():
            (staging / "template.db").replace(self._template(template_hash))
        new, folder = staging / "compiled", self._root / "compiled" / compiled_id
        vouched_for = self._undo is None and quarantine_of(folder).exists()
        if vouched_for and (folder / "sources").exists():
            # All of them, as a file that the archive added would be imported in place of a library.
            (folder / "sources").rename(staging / "untrusted")
        try:
            new.rename(folder)
        except OSError:
            for file in [path for path in new.rglob("*") if path.is_file()]:
                (folder / file.relative_to(new)).parent.mkdir(parents=True, exist_ok=True)
                file.replace(folder / file.relative_to(new))
        if vouched_for:
            shutil.rmtree(quarantine_of(folder))
        self._sync([*folder.rglob("*"), folder, folder.parent, self._root / "templates", self._root, self._root.parent])
        self._hold(compiled_id)

    def _sync(self, paths: Iterable[Path]) -> None:
        """Files, and the folders that name them. A temporary compile cache need not outlive a power cut."""
        for path in paths if self._owner is None else ():
            try:
                descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            except OSError:
                # Windows and some file systems cannot sync a folder.
                if not path.is_dir():
                    raise


class _TemporaryFolder:
    """Removed with its last user, by the process that made it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="mcp-evalenv-"))
        weakref.finalize(self, self._remove, self.path, os.getpid())

    @staticmethod
    def _remove(path: Path, maker: int) -> None:
        if os.getpid() == maker:
            shutil.rmtree(path, ignore_errors=True)


def _lift_if_gone(folder: Path) -> None:
    """Handlers that could not be taken away stay untrusted."""
    if not (folder / "sources").exists():
        shutil.rmtree(quarantine_of(folder), ignore_errors=True)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _read_manifest(path: Path, compiled_id: str) -> Manifest:
    mend = "Restore it from a backup, or compile the same spec into this home again."
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StoreError(f"the compiled environment {path} cannot be read ({error.strerror})\n  {mend}") from None
    if _hash(data) != compiled_id:
        raise StoreError(f"the compiled environment {path} is damaged\n  {mend}")
    stored = json.loads(data)
    if stored["version"] > MANIFEST_VERSION:
        raise StoreError(
            f"{path} was compiled by a newer mcp-evalenv (format {stored['version']})\n  Upgrade mcp-evalenv."
        )
    return Manifest.model_validate(stored)
