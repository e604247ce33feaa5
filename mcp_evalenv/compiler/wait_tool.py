"""The tool that a case with `wait_tool` offers. The runtime answers it, and no backend does."""

from typing import TYPE_CHECKING

from evalenv_common.fields import Field
from mcp_evalenv.compiler.manifest import CompiledTool
from mcp_evalenv.compiler.offered_schemas import object_schema

if TYPE_CHECKING:
    from mcp_evalenv.spec.loader import LoadedSpec

WAIT_TOOL = "wait"
_MINUTES_IN_A_YEAR = 525_600


def add_wait_tool(loaded: "LoadedSpec", tools: dict[str, CompiledTool]) -> None:
    """If any case asks for it."""
    if not (case := next((name for name, case in loaded.spec.cases.items() if case.wait_tool), None)):
        return
    if WAIT_TOOL in loaded.declared("tools"):
        (loaded.node / "cases" / case / "wait_tool").error(f"there is a tool named {WAIT_TOOL} already", "Rename it.")
    args = {"minutes": Field(type="number", min=0, max=_MINUTES_IN_A_YEAR, description="How long to wait.")}
    tools[WAIT_TOOL] = CompiledTool(
        description="Let time pass, and get the time at which the wait ended.",
        args=args,
        read_only=False,
        offered_schema=object_schema(args),
    )
