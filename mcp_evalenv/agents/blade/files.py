"""Carries the worker package into a Blade session, and the outputs out of it."""

import base64
import tempfile
from collections import deque
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from evalenv_common.text import show
from mcp_evalenv.agents.base import AgentError, Briefing
from mcp_evalenv.agents.blade.link import Link
from mcp_evalenv.agents.worker_package.contents import SKILL_NAME, PackageFile, worker_package
from mcp_evalenv.limits import MEGABYTE, OUTPUT_BYTES, OUTPUT_FILE_BYTES, OUTPUT_FILES

SKILL = f"mcp-evalenv/{SKILL_NAME}"

# Each file and each folder costs a request.
_MOST_ENTRIES = 2 * OUTPUT_FILES
_TOO_LARGE = f"past the limit of {OUTPUT_FILE_BYTES // MEGABYTE} MB a file or {OUTPUT_BYTES // MEGABYTE} MB in all"


async def upload_package(link: Link, session: str, briefing: Briefing) -> None:
    files = [_skill_file(path, file) for path, file in worker_package(briefing).items()]
    await link.sdk.upload_session_skill(session, name=SKILL, files=files)
    # A skill's folder is not where Blade's agent works, or looks for what a user has sent.
    with tempfile.TemporaryDirectory(prefix="mcp-evalenv-upload-") as folder:
        for path, content in briefing.files.items():
            source = Path(folder, PurePosixPath(path).name)
            source.write_bytes(content)
            sent = await link.sdk.upload_file(session, source, remote_path=path)
            if sent.failed or not sent.uploaded:
                raise AgentError(f"Blade failed to take the file {show(path)}")


def _skill_file(path: str, file: PackageFile) -> dict[str, Any]:
    try:
        content, encoding = file.content.decode(), "utf-8"
    except UnicodeDecodeError:
        content, encoding = base64.b64encode(file.content).decode(), "base64"
    return {"path": path, "content": content, "encoding": encoding, "executable": file.executable}


async def download_outputs(link: Link, session: str, briefing: Briefing) -> None:
    """From `outputs/` in the workspace. The SDK would read a file of any size into memory, so it is not used."""
    folders = deque([PurePosixPath(briefing.outputs.name)])
    room, entries = OUTPUT_BYTES, 0

    def route(kind: str, path: PurePosixPath) -> str:
        return f"/api/sessions/{session}/{kind}/{quote(str(path), safe='')}"

    def leave_out(what: str, why: str) -> None:
        briefing.trace.event("log", f"left out {what}: {why}")

    while folders:
        folder = folders.popleft()
        listed = await link.http.get(route("ls", folder))
        for entry in [] if listed.status_code in (400, 404) else listed.raise_for_status().json():
            if (entries := entries + 1) > _MOST_ENTRIES:
                return leave_out("further outputs", f"there are more than {_MOST_ENTRIES} files and folders")
            if not _is_plain_name(name := entry.get("name")):
                leave_out(f"{show(name)} in {show(str(folder))}", "it is not a plain file name")
            elif _is_folder(entry):
                folders.append(folder / name)
            else:
                try:
                    room -= await _download(link, route("files", folder / name), briefing.folder / folder / name, room)
                except _LeftOut as reason:
                    leave_out(show(str(folder / name)), str(reason))
    return None


class _LeftOut(Exception):
    """What the agent left is no file that can be kept."""


async def _download(link: Link, route: str, target: Path, room: int) -> int:
    content = bytearray()
    async with link.http.stream("GET", route) as reply:
        if reply.status_code in (400, 403, 404):
            raise _LeftOut(f"Blade does not serve it (HTTP {reply.status_code})")
        if not reply.is_success:
            await reply.aread()
        async for chunk in reply.raise_for_status().aiter_bytes():
            content += chunk
            if len(content) > min(room, OUTPUT_FILE_BYTES):
                raise _LeftOut(_TOO_LARGE)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
    except OSError as error:
        raise _LeftOut(error.strerror) from None
    return len(content)


def _is_folder(entry: Mapping[str, Any]) -> bool:
    """The SDK reads the first form, and Blade's documents give the second."""
    return bool(entry.get("is_dir")) or entry.get("type") == "directory"


def _is_plain_name(name: object) -> bool:
    if not isinstance(name, str) or name in ("", ".."):
        return False
    return Path(name).name == name and not any(char in "\\\0" or "\ud800" <= char <= "\udfff" for char in name)
