"""One Blade session, from its creation to its deletion."""

import asyncio
import base64
import logging
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from evalenv_common.tasks import despite_cancellation
from evalenv_common.text import show
from mcp_evalenv.agents.base import AgentError, Briefing
from mcp_evalenv.agents.blade.events import BladeEvents
from mcp_evalenv.agents.blade.link import Account, BladeClient, as_blades_failure
from mcp_evalenv.agents.worker_package import SHIM, SKILL_NAME, PackageFile, worker_package
from mcp_evalenv.limits import MEGABYTE, OUTPUT_BYTES, OUTPUT_FILE_BYTES, OUTPUT_FILES

SKILL = f"mcp-evalenv/{SKILL_NAME}"

# Each file and each folder costs a request.
_MOST_ENTRIES = 2 * OUTPUT_FILES
_TOO_LARGE = f"past the limit of {OUTPUT_FILE_BYTES // MEGABYTE} MB a file or {OUTPUT_BYTES // MEGABYTE} MB in all"

_STEP_SECONDS = 10
_DOWNLOAD_SECONDS = 60
_DELETE_TRIES = 3
_ENDED_TASKS = ("completed", "failed", "stopped", "cancelled")

_logger = logging.getLogger("mcp_evalenv.agents")


async def upload_package(link: BladeClient, session: str, briefing: Briefing) -> None:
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


async def download_outputs(link: BladeClient, session: str, briefing: Briefing) -> None:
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


async def _download(link: BladeClient, route: str, target: Path, room: int) -> int:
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


class BladeSession:
    """One attempt's session on a Blade server."""

    def __init__(self, account: Account, briefing: Briefing, patience: float, reconnect_seconds: float) -> None:
        self._account, self._briefing, self._trace, self._patience = account, briefing, briefing.trace, patience
        self._link = BladeClient(account, reconnect_seconds)
        self._id = ""
        self._chat: BladeEvents | None = None
        self._chatting = False
        self._heard = time.monotonic()
        self.unanswered_seconds: float | None = None
        """How long Blade had been silent, if the conversation was cut off."""

    @asynccontextmanager
    async def opened(self, fields: Mapping[str, Any]) -> AsyncIterator[None]:
        # If this were cancelled halfway, there would be a session whose id nobody knows.
        creation = asyncio.create_task(self._create(fields))
        try:
            await asyncio.shield(creation)
            with as_blades_failure(self._account, "take the worker package"):
                await upload_package(self._link, self._id, self._briefing)
            with as_blades_failure(self._account, "open a socket"):
                await self._link.open_socket()
            yield
        except asyncio.CancelledError:
            self.unanswered_seconds = 0 if self._is_using_a_tool() else time.monotonic() - self._heard
            raise
        finally:
            lost_outputs = await despite_cancellation(self._wind_up(creation))
        if lost_outputs:
            raise lost_outputs

    async def turn(self, message: str) -> str:
        options: dict[str, Any] = {"mode": "executing", "headless": False}
        if self._chat:
            options |= self._chat.answer(message)
        else:
            options["refs"] = [{"provider": "skill", "id": SKILL, "label": SKILL}]
            message = _first_message(self._briefing, message)
        chat = self._chat = BladeEvents(self._trace, self._briefing.aside)
        self._chatting, self._heard = True, time.monotonic()
        try:
            with as_blades_failure(self._account, "finish the chat"):
                end = await self._follow(chat, self._link.sdk.chat(self._id, message, **options))
            self._chatting = False
            return chat.reply(end)
        finally:
            chat.note_the_rest()

    async def _create(self, fields: Mapping[str, Any]) -> None:
        intent = f"mcp-evalenv {self._briefing.attempt}"
        with as_blades_failure(self._account, "create a session"):
            made = await self._link.sdk.create_session(intent, memory_enabled=False, **fields)
        self._id = made.id
        if not self._id:
            raise AgentError("Blade gave the new session no id")
        self._trace.details |= {"session": self._id, "memory_enabled": False, **fields}
        if made.raw.get("memory_enabled"):
            raise AgentError("Blade kept its memory on, so one attempt could learn from another", retry=False)

    async def _follow(self, chat: BladeEvents, stream: Any) -> Mapping[str, Any]:
        end: Mapping[str, Any] | None = None
        try:
            async with asyncio.timeout(self._patience) as silence:
                # Past the end too, or the SDK would take the chat for abandoned and stop the session's next one.
                async for event in stream:
                    self._heard = time.monotonic()
                    if event.kind == "chat:end":
                        end = event.raw
                    elif event.kind != "system:error":
                        chat.take(event.kind, event.payload)
                    if not silence.expired():
                        until = asyncio.get_running_loop().time() + self._patience
                        silence.reschedule(None if chat.running_tools else until)
        except TimeoutError:
            raise AgentError(f"Blade sent nothing for {self._patience:g} s") from None
        if end is None:
            raise AgentError("Blade's events ended before the chat did")
        return end

    def _is_using_a_tool(self) -> bool:
        """A command that does not return is the agent's own doing."""
        return bool(self._chatting and self._chat and self._chat.running_tools and self._link.connected)

    async def _wind_up(self, creation: asyncio.Task[None]) -> AgentError | None:
        """Each step is tried, whatever became of the last. Gives the reason if the outputs were lost."""
        lost_outputs = None
        with suppress(AgentError, TimeoutError):
            await asyncio.wait_for(creation, _STEP_SECONDS)
        if self._id:
            if self._chatting:
                await self._step("stop the chat", lambda: self._link.sdk.stop(self._id))
            await self._step("stop the background tasks", self._stop_background_tasks)
            if self._chat:
                download = partial(download_outputs, self._link, self._id, self._briefing)
                lost_outputs = await self._step("hand over the outputs", download, _DOWNLOAD_SECONDS)
            await self._delete()
        await self._step("close the connection", self._link.close)
        return lost_outputs

    async def _step(
        self, action: str, work: Callable[[], Awaitable[object]], seconds: float = _STEP_SECONDS
    ) -> AgentError | None:
        try:
            with as_blades_failure(self._account, action):
                await asyncio.wait_for(work(), seconds)
        except AgentError as error:
            self._trace.event("log", str(error))
            return error
        return None

    async def _stop_background_tasks(self) -> None:
        http, route = self._link.http, f"/api/sessions/{self._id}/background-tasks"
        listed = (await http.get(route)).raise_for_status().json()
        tasks = listed if isinstance(listed, list) else listed.get("items", listed.get("tasks", []))
        names = [task.get("id", task.get("task_id")) for task in tasks if task.get("status") not in _ENDED_TASKS]
        for reply in [await http.post(f"{route}/{quote(str(name), safe='')}/stop") for name in names]:
            reply.raise_for_status()

    async def _delete(self) -> None:
        async def delete() -> None:
            try:
                await self._link.sdk.delete_session(self._id, delete_workspace=True)
            except Exception as error:
                if getattr(getattr(error, "response", None), "status_code", None) != 404:
                    raise

        for tried in range(_DELETE_TRIES):
            await asyncio.sleep(tried / 4)
            if (error := await self._step("delete the session", delete)) is None:
                return
        _logger.warning("%s. Delete the session %s and its workspace yourself.", error, self._id)


def _first_message(briefing: Briefing, message: str) -> str:
    """Blade has no field for a system prompt."""
    notes = [f"Your tools are in the skill {SKILL}. Read its SKILL.md, and call them with its {SHIM}."]
    if briefing.files:
        notes.append(f"These files in your working folder come with the task: {', '.join(briefing.files)}.")
    parts = {"setup": " ".join(notes), "policy": briefing.policy.strip(), "user_message": message}
    return "\n\n".join(f"<{tag}>\n{text}\n</{tag}>" for tag, text in parts.items() if text)
