"""The evidence tools, as every transport offers them."""

from typing import Any

from anyio.to_thread import run_sync
from mcp import types

from evalenv_audit.evidence_tools.definitions import INSTRUCTIONS
from evalenv_audit.evidence_tools.tools import EvidenceTools
from mcp_evalenv.server.transports.protocol import text_result


class EvidenceToolbox:
    """The toolbox of a judge's evidence tools."""

    instructions = INSTRUCTIONS

    def __init__(self, tools: EvidenceTools) -> None:
        self._tools = tools

    async def call(self, name: str, args: Any) -> tuple[str, bool]:
        """On a thread, as a query may take seconds. One that is abandoned ends at its deadline, or with the tools."""
        return await run_sync(self._tools.call, name, args, abandon_on_cancel=True)

    async def list_tools(self) -> list[types.Tool]:
        read_only = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
        return [types.Tool(**tool, annotations=read_only) for tool in self._tools.definitions]

    async def call_tool(self, name: str, arguments: dict[str, Any] | None) -> types.CallToolResult:
        text, is_error = await self.call(name, arguments)
        return text_result(text, is_error=is_error)
