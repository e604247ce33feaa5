"""Checks a case's scripts against the tools on offer."""

from collections.abc import Collection, Sequence
from typing import Any

from evalenv_common.text import show, suggestion
from mcp_evalenv.compiler.fields import report
from mcp_evalenv.compiler.input_schemas import check_instance
from mcp_evalenv.compiler.manifest import Tool
from mcp_evalenv.compiler.patterns import PatternCompiler
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.spec.nodes import Site
from mcp_evalenv.spec.validation import describe
from mcp_evalenv.spec.values import BadValue, plain, read_fields

_IF_MEANT = "If the mistake is meant, add `outcome: invalid`."


def compile_script(
    steps: Sequence[ScriptStep], site: Site, patterns: PatternCompiler, offered: Collection[str]
) -> list[ScriptStep]:
    compiled = []
    for index, step in enumerate(steps):
        args = plain(step.args)
        # A step that is meant to be invalid may name any tool, and send anything.
        if (
            step.call is not None
            and step.outcome != "invalid"
            and (tool := patterns.tool(step.call, site / index / "call"))
        ):
            if step.call not in offered:
                (site / index / "call").error(f"the case does not offer {step.call}", "Add it to the case's `tools`.")
            args = _arguments(tool, site / index / "args")
        settled = {"args": args, "result": plain(step.result)} if step.call is not None else {}
        compiled.append(step.model_copy(update=settled))
    return compiled


def _arguments(tool: Tool, site: Site) -> dict[str, Any]:
    given = {} if site.value is None else site.value
    if not isinstance(given, dict):
        site.error(f"expected a mapping of arguments, found {describe(given)}", "For example: args: {id: A-1}")
        return {}
    if unknown := [name for name in given if name not in tool.args and not tool.takes_undeclared]:
        mend = f"{suggestion(unknown[0], tool.args, 'Arguments')}. {_IF_MEANT}"
        (site / unknown[0]).error(f"unknown argument {show(unknown[0])}", mend)
        return {}
    try:
        declared = {name: value for name, value in given.items() if name in tool.args}
        typed = read_fields(tool.args, declared, lenient=True, noun="argument")
        args = {name: typed.get(name, plain(value)) for name, value in given.items()}
        if tool.input_schema is not None:
            check_instance(tool.offered_schema, args)
    except BadValue as error:
        error.mend = f"{error.mend.removesuffix('.')}. {_IF_MEANT}".removeprefix(". ")
        report(error, site)
        return {}
    return args
