"""A compiled environment as plain data, for a process that may share no file with this one."""

import shutil
import tempfile
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from pathlib import Path

from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.errors import StoreError


@dataclass(frozen=True)
class PackedEnvironment:
    """A compiled environment's id and files, ready to be sent to another machine."""

    id: str
    files: dict[str, bytes] = field(compare=False, repr=False)
    """By their path in a compile cache. The id is a hash that covers them all."""

    @classmethod
    def of(cls, compiled: Compiled) -> "PackedEnvironment":
        compiled.check_template(whole=False)
        compile_cache = compiled.folder.parents[1]
        paths = [path for path in compiled.paths() if "__pycache__" not in path.parts]
        return cls(compiled.id, {p.relative_to(compile_cache).as_posix(): p.read_bytes() for p in paths})

    def unpack(self) -> Compiled:
        folder = _Folder()
        try:
            for name, content in self.files.items():
                (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
                (folder.path / name).write_bytes(content)
        except OSError as error:
            raise StoreError(f"cannot write to {folder.path}: {error.strerror}\n  Check its free space.") from None
        return CompileCache(folder.path, folder).open(self.id)


class _Folder:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="mcp-evalenv-"))
        # A worker of multiprocessing ends without running `atexit`, but it does run these.
        Finalize(self, shutil.rmtree, (self.path, True), exitpriority=0)
