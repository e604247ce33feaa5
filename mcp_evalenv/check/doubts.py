"""Warnings about what only the author can know. One that many cases share is given once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from evalenv_common.text import listing
from mcp_evalenv.check.report import flow_yaml
from mcp_evalenv.check.script_runner import Bench, Doubt

_MOST_CASES_NAMED = 3


def report_doubts(benches: Sequence[Bench]) -> None:
    """Each in the first case that has it, with the mends of all."""
    groups: dict[Hashable, list[tuple[Bench, Doubt]]] = defaultdict(list)
    for bench in benches:
        for doubt in bench.doubts:
            if not bench.waives(doubt.kind, doubt.tool):
                groups[doubt.kind, doubt.topic or bench.place_of(doubt.about)].append((bench, doubt))
    for (bench, first), *rest in groups.values():
        others = list(dict.fromkeys(other.name for other, _ in rest if other is not bench))
        also = f" (also in {listing(others, most=_MOST_CASES_NAMED)})" if others else ""
        alike = [first, *(doubt for other, doubt in rest if other is bench or first.is_mended_at_top)]
        tools = {doubt.tool for doubt in (first, *(doubt for _, doubt in rest))}
        waiver = f"{first.kind} {first.tool}".strip() if len(tools) == 1 else first.kind
        mend = "\n".join([first.mend, *_lines(alike), f"If it is meant as it is, say `waive: [{waiver}]`."])
        bench.report(first.kind, first.detail + also, mend, first.script, severity="warning", about=first.about)


def _lines(doubts: Sequence[Doubt]) -> list[str]:
    patterns: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for doubt in doubts:
        for role, pattern in doubt.rules:
            if pattern not in patterns[role]:
                patterns[role].append(pattern)
    return [line for role, own in patterns.items() for line in (f"  {role}:", *(f"    - {flow_yaml(p)}" for p in own))]
