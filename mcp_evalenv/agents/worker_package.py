"""The worker package: all that an agent in another sandbox needs, made from its briefing and nothing else."""

import io
import json
import os
import re
import shlex
import stat
import time
import zipfile
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mcp_evalenv.agents.base import Briefing
from mcp_evalenv.authoring.owned_folder import file_errors
from mcp_evalenv.authoring.worker_view import WorkerView
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.server.addresses import is_loopback

SKILL_NAME = "evalenv-tools"
SHIM = "call_tool.sh"
HOLD_THE_TOKEN = frozenset({SHIM, "attempt.json", "mcp.json"})

_HOW_TO_CALL = f"""\
## Calling a tool

`{SHIM}` is in this skill's folder, beside this file. Run it by its path, from any folder. Always start with
`--list`, even if you then call no tool: it checks the connection, and changes nothing.

```sh
sh ./{SHIM} --list
sh ./{SHIM} TOOL '{{"name": "value"}}'
sh ./{SHIM} TOOL - <<'JSON'
{{"name": "text with 'quotes' in it"}}
JSON
```

It prints `{{"outcome": "ok", "result": …}}`, or another outcome with an `error`. It retries a lost connection by
itself, safely. Each time that you run it is a new call.

| exit code | meaning |
|---|---|
| 0 | The call was made |
| 1 | The service refused it or is unavailable. The error says why |
| 2 | The tool's name or its arguments are wrong. The error says what to correct |
| 3 | The service broke |
| 4 | The server cannot be reached, or no longer takes calls |

`mcp.json` offers the same tools to an MCP client."""

_OUTPUTS = "outputs"
_MADE_ON_UNIX = 3


class PackageFile(NamedTuple):
    """One file of the worker package."""

    content: bytes
    executable: bool = False


def worker_package(briefing: Briefing) -> dict[str, PackageFile]:
    """By relative path."""
    server = {"type": "http", "url": briefing.mcp_url, "headers": {"Authorization": f"Bearer {briefing.token}"}}
    attempt = {
        "id": briefing.attempt,
        "environment": briefing.environment,
        "url": briefing.url,
        "mcp_url": briefing.mcp_url,
        "token": briefing.token,
    }
    texts = WorkerView(briefing.task, briefing.policy, briefing.tools).texts() | {
        "attempt.json": _json(attempt),
        "mcp.json": _json({"mcpServers": {"env": server}}),
        "SKILL.md": _skill(briefing),
        SHIM: _shim(briefing),
    }
    own = {name: PackageFile(text.encode(errors="replace"), name == SHIM) for name, text in texts.items()}
    return {name: PackageFile(content) for name, content in briefing.files.items()} | own


def _json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, indent=2) + "\n"


def _skill(briefing: Briefing) -> str:
    service = briefing.environment or "the service"
    description = f"The tools and the policy of {service}. Use it to look up or change anything for the user's task."
    parts = [
        f"---\nname: {SKILL_NAME}\ndescription: {json.dumps(description, ensure_ascii=False)}\n---",
        f"# Working with {service}",
        "The user's first message is also in `task.md`. Paths here are relative to this skill's folder.",
        _HOW_TO_CALL if briefing.tools else "",
        *(["## Tools", *map(_tool, briefing.tools)] if briefing.tools else []),
        "## Files",
        "\n".join(f"- `{name}` comes with the task." for name in briefing.files),
        "If the task asks you for files, put them in `outputs/` in your working folder.",
        f"## Policy\n\n{briefing.policy.strip()}" if briefing.policy.strip() else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _tool(tool: Mapping[str, Any]) -> str:
    schema = json.dumps(tool["input_schema"], ensure_ascii=False)
    return f"### {tool['name']}\n\n{tool['description']}\n\n```json\n{schema}\n```"


def _shim(briefing: Briefing) -> str:
    settings = [f"header = {json.dumps(f'Authorization: Bearer {briefing.token}')}"]
    if is_loopback(urlsplit(briefing.url).hostname or ""):
        # A proxy's loopback is another machine's, and the token would go there.
        settings.append('noproxy = "*"')
    values = {"TOOLS_URL": f"{briefing.url}/attempts/{briefing.attempt}/tools", "CURL_SETTINGS": "\n".join(settings)}
    source = files("mcp_evalenv.agents").joinpath(SHIM).read_text(encoding="utf-8")
    return re.sub(r"@([A-Z_]+)@", lambda mark: shlex.quote(values[mark[1]]), source)


def check_place(out: Path, package: Mapping[str, PackageFile]) -> None:
    """Nothing of the user's is replaced: the place must be free, or hold only this attempt's earlier package."""
    with file_errors(out):
        if os.path.lexists(out) and not (_zip_is_free if _is_zip(out) else _folder_is_free)(out, package):
            raise EvalEnvError(
                f"{out} holds something other than this attempt's package\n  Give --out a new name or an empty folder."
            )


def write_package(out: Path, package: Mapping[str, PackageFile]) -> None:
    with file_errors(out):
        if _is_zip(out):
            _write(out, _zipped(package), 0o600)
            return
        (out / _OUTPUTS).mkdir(parents=True, exist_ok=True)
        # This one first: it tells whose package it is, so that one cut short can be written again.
        for name in sorted(package, key=lambda name: name != "attempt.json"):
            _write(out / name, package[name].content, _mode(name, package[name]))


def _is_zip(out: Path) -> bool:
    return out.suffix.lower() == ".zip"


def _mode(name: str, file: PackageFile) -> int:
    return (0o755 if file.executable else 0o644) & (0o700 if name in HOLD_THE_TOKEN else 0o777)


def _write(path: Path, content: bytes, mode: int) -> None:
    """Always a new file, so that it is private from its first byte."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)


def _zipped(package: Mapping[str, PackageFile]) -> bytes:
    entries = {name: (stat.S_IFREG | _mode(name, file), file.content) for name, file in package.items()}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, (mode, content) in (entries | {f"{_OUTPUTS}/": (stat.S_IFDIR | 0o755, b"")}).items():
            entry = zipfile.ZipInfo(name, time.localtime()[:6])
            entry.create_system, entry.external_attr = _MADE_ON_UNIX, mode << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


def _folder_is_free(out: Path, package: Mapping[str, PackageFile]) -> bool:
    if not out.is_dir():
        return False
    found = {}
    for path in out.rglob("*"):
        name = path.relative_to(out).as_posix()
        if path.is_symlink():
            return False
        if name in package and path.is_file():
            found[name] = path.read_bytes()
        elif not path.is_dir() or not (name == _OUTPUTS or any(own.startswith(f"{name}/") for own in package)):
            return False
    return not found or _is_earlier_copy(found, package)


def _zip_is_free(out: Path, package: Mapping[str, PackageFile]) -> bool:
    if out.is_symlink() or not out.is_file():
        return False
    try:
        with zipfile.ZipFile(out) as archive:
            names = set(archive.namelist()) - {f"{_OUTPUTS}/"}
            return names <= package.keys() and _is_earlier_copy({name: archive.read(name) for name in names}, package)
    except (zipfile.BadZipFile, RuntimeError):
        return not out.stat().st_size


def _is_earlier_copy(found: Mapping[str, bytes], package: Mapping[str, PackageFile]) -> bool:
    try:
        then, now = json.loads(found["attempt.json"]), json.loads(package["attempt.json"].content)
        same_attempt = then.keys() == now.keys() and then["id"] == now["id"]
    except (LookupError, ValueError, AttributeError):
        return False
    return same_attempt and all(found[name] == package[name].content for name in found.keys() - HOLD_THE_TOKEN)
