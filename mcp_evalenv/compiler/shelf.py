"""Keeps compiled environments by their content: the cache, and what attempts pin.

compiled/ID/manifest.json, sources/    ID is the manifest's hash
compiled/ID/files/SHA256               what the cases hand to their agents
templates/SHA256.db
compiled/by-source/HASH                the ID that these sources gave with this version
"""

import filecmp
import hashlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import apsw

from evalenv_audit.values import dump_json
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.manifest import MANIFEST_FORMAT, MANIFEST_VERSION, Manifest, stored_form
from mcp_evalenv.engine.guard import ENGINE_LOCK
from mcp_evalenv.errors import EvalEnvError, StoreError
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.version import PRODUCER


class Shelf:
    def __init__(self, root: Path, owner: object = None) -> None:
        self._root = root
        self._owner = owner
        self._open: dict[str, Compiled] = {}

    @classmethod
    def temporary(cls) -> "Shelf":
        folder = _TemporaryFolder()
        return cls(folder.path, folder)

    def compile(self, spec: Path) -> Compiled:
        """Raises `SpecError` if the spec is wrong."""
        from mcp_evalenv.compiler.build import build
        from mcp_evalenv.spec.loader import load_spec

        loaded = load_spec(spec)
        spec_hash = loaded.folder.digest()
        pointer = self._root / "compiled" / "by-source" / _hash(f"{spec_hash} {PRODUCER}".encode())
        if not loaded.site.problems.errors and (cached := self._cached(pointer, loaded.folder, spec_hash)):
            return cached
        with ENGINE_LOCK, self._staging() as staging:
            new = staging / "compiled"
            manifest = build(loaded, spec_hash, staging / "template.db", new / "sources", new / "files")
            if loaded.folder.digest() != spec_hash:
                raise EvalEnvError(f"a file of {spec} changed while it was being compiled\n  Run the command again.")
            stored = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION} | stored_form(manifest)
            data = dump_json(stored).encode()
            (new / "manifest.json").write_bytes(data)
            self._shelve(staging, _hash(data), manifest.template)
            (staging / "pointer").write_text(_hash(data))
            pointer.parent.mkdir(exist_ok=True)
            (staging / "pointer").replace(pointer)
        return self.open(_hash(data))

    def open(self, compiled_id: str) -> Compiled:
        if compiled_id not in self._open:
            folder = self._root / "compiled" / compiled_id
            manifest = _read_manifest(folder / "manifest.json", compiled_id)
            self._open[compiled_id] = Compiled(
                compiled_id, manifest, folder, self._template(manifest.template), self._owner
            )
        return self._open[compiled_id]

    def pin(self, compiled: Compiled) -> None:
        """Make sure that this shelf has its own copy."""
        if (self._root / "compiled" / compiled.id).is_dir() and self._template(compiled.manifest.template).is_file():
            return
        with self._staging() as staging:
            shutil.copytree(compiled.folder, staging / "compiled")
            if not self._template(compiled.manifest.template).is_file():
                shutil.copyfile(compiled.template, staging / "template.db")
            self._shelve(staging, compiled.id, compiled.manifest.template)

    def _template(self, template_hash: str) -> Path:
        return self._root / "templates" / f"{template_hash}.db"

    def _cached(self, pointer: Path, folder: Folder, spec_hash: str) -> Compiled | None:
        try:
            compiled = self.open(pointer.read_text())
            compiled.catalog  # noqa: B018 - opening it checks the template
            for digest in {
                d for case in compiled.manifest.cases.values() for d in case.get("file_hashes", {}).values()
            }:
                compiled.pinned_file(digest)
            pinned = [name for name, is_pinned in folder.used.items() if is_pinned]
            intact = all(filecmp.cmp(folder.path / name, compiled.sources / name, shallow=False) for name in pinned)
        except (OSError, ValueError, StoreError):
            return None
        return compiled if intact and compiled.manifest.spec_hash == spec_hash else None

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

    def _shelve(self, staging: Path, compiled_id: str, template_hash: str) -> None:
        """File by file and each at once, so that a rival with the same content, or a damaged copy, does no harm."""
        if (staging / "template.db").exists():
            (staging / "template.db").replace(self._template(template_hash))
        new, folder = staging / "compiled", self._root / "compiled" / compiled_id
        try:
            new.rename(folder)
        except OSError:
            for file in [path for path in new.rglob("*") if path.is_file()]:
                (folder / file.relative_to(new)).parent.mkdir(parents=True, exist_ok=True)
                file.replace(folder / file.relative_to(new))


class _TemporaryFolder:
    """Removed with its last user, by the process that made it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="mcp-evalenv-"))
        weakref.finalize(self, self._remove, self.path, os.getpid())

    @staticmethod
    def _remove(path: Path, maker: int) -> None:
        if os.getpid() == maker:
            shutil.rmtree(path, ignore_errors=True)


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
