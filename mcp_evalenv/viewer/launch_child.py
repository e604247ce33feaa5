"""A command of our own, in a child process. An environment's code never runs in the viewer for it."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO

from mcp_evalenv.agents.secrets import without_keys
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.store.home import Home

_LONGEST_MESSAGE = 20_000


class Child:
    """A running `mcp-evalenv` command that the viewer started."""

    def __init__(
        self, home: Home, arguments: Sequence[str], keep: Callable[[bytes], None] | None = None, *, apart: bool = False
    ) -> None:
        """`keep` is given what it printed on stdout, before it counts as ended. Ctrl-C does not reach one `apart`."""
        self.started = time.time()
        self.code: int | None = None
        self.message = ""
        """The end of its stderr, once it has ended."""
        # -P, so that no file in the working folder stands in for a module.
        command = [sys.executable, "-P", "-m", "mcp_evalenv", *arguments, f"--home={home.path}"]
        try:
            # Files, as it would die of a broken pipe if the viewer ended first.
            output, errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=os.environ | {"PYTHONUTF8": "1"},
                start_new_session=apart,
            )
        except OSError as error:
            raise EvalEnvError(f"cannot start mcp-evalenv {arguments[0]}: {error.strerror}") from None
        self.pid = self._process.pid
        threading.Thread(target=self._wait, args=(output, errors, keep), daemon=True).start()

    def stop(self) -> None:
        self._process.terminate()

    def _wait(self, output: IO[bytes], errors: IO[bytes], keep: Callable[[bytes], None] | None) -> None:
        code = self._process.wait()
        with output, errors:
            try:
                errors.seek(0)
                self.message = without_keys(errors.read().decode(errors="replace")).strip()[-_LONGEST_MESSAGE:]
                if keep:
                    output.seek(0)
                    keep(output.read())
            except (OSError, EvalEnvError) as error:
                self.message = f"its result could not be kept: {error}"
            finally:
                self.code = code
