"""The worker package: all that an agent in another sandbox needs, made from its briefing and nothing else."""

import json
import re
import shlex
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mcp_evalenv.agents.base import Briefing
from mcp_evalenv.authoring.worker_view import WorkerView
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


class PackageFile(NamedTuple):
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
