"""Makes a report in a format, and writes it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from evalenv_common.files import replacing
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.gate import DEFAULT_GATE, Gate
from mcp_evalenv.results.records import Run
from mcp_evalenv.results.summary import RunReport


def formatted(form: str, run: Run, report: RunReport, home: Path, gate: Gate = DEFAULT_GATE) -> str:
    """`form` is csv, markdown, junit or html. Each imports only what it needs."""
    if form == "csv":
        from mcp_evalenv.results.formats.spreadsheet import csv_report

        return csv_report(run)
    if form == "markdown":
        from mcp_evalenv.results.formats.markdown import markdown_report

        return markdown_report(report, gate)
    from mcp_evalenv.results.formats.outline import stored_audits
    from mcp_evalenv.runtime.manager import AttemptManager

    audits = stored_audits(AttemptManager(home), run)
    if form == "junit":
        from mcp_evalenv.results.formats.junit import junit_report

        return junit_report(run, report, audits)
    from mcp_evalenv.results.formats.page import html_report

    return html_report(run, report, audits, gate)


def write_whole(path: Path, data: bytes) -> None:
    """If it fails, the file is as it was."""
    try:
        if path.exists() and not path.is_file():
            # A pipe or a device must not be replaced, and a folder refuses this.
            path.write_bytes(data)
            return
        with replacing(Path(os.path.realpath(path))) as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, file.name)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        cause = "a part of its path is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise EvalEnvError(f"cannot write {path}: {cause}\n  Give --out a file that can be written.") from None
