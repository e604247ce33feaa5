"""The folder in which everything is stored."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.errors import StoreError
from mcp_evalenv.store.attempts import AttemptsWithFurtherTokens
from mcp_evalenv.store.connection import Store
from mcp_evalenv.store.outputs import OutputTable
from mcp_evalenv.store.runs import RunTable

HOME_VARIABLE = "MCP_EVALENV_HOME"
DEFAULT_HOME = ".evalenv"


def home_path(given: str | os.PathLike[str] | None = None) -> Path:
    # Unlike Path's, this leaves a `~name` that is nobody's as it is.
    return Path(os.path.expanduser(given or os.environ.get(HOME_VARIABLE) or DEFAULT_HOME)).absolute()  # noqa: PTH111


class Home:
    """The folder that holds the store and the compiled environments.

    Nothing is made on disk until `prepare`, so that looking leaves no trace.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = home_path(path)
        self.store = Store(self.path / "store.db")
        self.compile_cache = CompileCache(self.path)
        self.attempts = AttemptsWithFurtherTokens(self.store)
        self.outputs = OutputTable(self.store)
        self.runs = RunTable(self.store)
        self._prepared = False

    def note_export(self, path: Path) -> None:
        """Have sandboxes hide a file or folder that tells how cases are solved. A read-only home runs no agent."""
        with suppress(OSError):
            if (path := path.resolve()).is_file() or path.is_dir():
                (self.path / "exported").mkdir(exist_ok=True)
                (self.path / "exported" / hashlib.sha256(bytes(path)).hexdigest()).write_bytes(bytes(path))

    def exports(self) -> list[Path]:
        return [Path(os.fsdecode(path)) for note in self.path.glob("exported/*") if (path := note.read_bytes())]

    def prepare(self) -> None:
        if self._prepared and self.store.exists():
            return
        self.store.close()
        try:
            # Private, as it holds the answers.
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # In a folder that has other files, this would hide them from git too.
            if not any(self.path.iterdir()):
                (self.path / ".gitignore").write_text("*\n")
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            mend = f"Choose another with --home or {HOME_VARIABLE}."
            raise StoreError(f"cannot use {self.path} as the home: {cause}\n  {mend}") from None
        self.store.open_to_write()
        self._prepared = True
