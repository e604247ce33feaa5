"""Figures and agents' text in a few words."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from evalenv_common.text import plural, printable
from mcp_evalenv.results.stats.estimates import Interval
from mcp_evalenv.results.stats.figures import Cost

Command = Callable[..., str]
"""Makes a command that can be pasted from the words after `mcp-evalenv`."""

_LONGEST_LINE = 300


def one_line(text: str, longest: int = _LONGEST_LINE) -> str:
    """Bounded, and unable to act on a terminal or to pass for a line of ours."""
    line = " ".join(text.split())
    return printable(line if len(line) <= longest else line[: longest - 1] + "…")


def percent(rate: float) -> str:
    """Only none is 0%, and only all is 100%."""
    text = f"{rate:.1%}"
    if 0 < rate < 1 and text in ("0.0%", "100.0%"):
        return "<0.1%" if text == "0.0%" else ">99.9%"
    return text.replace(".0%", "%")


def span(interval: Interval) -> str:
    return f"95% interval {percent(interval[0])} to {percent(interval[1])}"


def dollars(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 0.1 or not usd else f"${usd:.4f}" if usd >= 0.0001 else "<$0.0001"


def known_cost(usd: float | None, unknown: int) -> str:
    return "unknown" if usd is None else "at least " * bool(unknown) + dollars(usd)


def cost_in_brief(cost: Cost) -> str:
    return known_cost(cost.total_usd, cost.unknown) + " (estimated)" * (cost.source == "estimated")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def bounded(entries: Sequence[str], most: int, total: int | None = None) -> list[str]:
    """`total` is for a caller that has worded only the first few."""
    more = (len(entries) if total is None else total) - most
    return [*entries[:most], *([f"  … and {more:,} more, which --json lists"] if more > 0 else [])]


def titled(title: str, entries: Sequence[str], most: int, count: int | None = None) -> list[str]:
    """A list under its title and its count, or nothing if it is empty."""
    return [f"{title}: {count or len(entries):,}", *bounded(entries, most)] if entries else []


def tallied(causes: Iterable[str]) -> list[str]:
    """Each cause once, the most frequent first."""
    return [f"  {plural(count, 'time')}: {one_line(cause)}" for cause, count in Counter(causes).most_common()]
