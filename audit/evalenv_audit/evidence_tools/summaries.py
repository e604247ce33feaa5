"""The skeleton and the overview: two summaries of a dossier that put the most telling things first."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import zip_longest

from evalenv_audit.evidence_tools.abridging import abridge
from evalenv_audit.evidence_tools.items import KINDS, Data, path_of
from evalenv_audit.evidence_tools.layout import Section, lay_out

_HEAD = ("verdict", "score", "harm", "error", "attempt", "environment", "case", "open", "messages_seen", "clock")
_LONGEST_IN_HEAD = 400
_CALLS_NAMED = 5
_WRITES = ".calls[] | select(.changes != [])"
_FAILED = ".checks[] | select(.passed | not)"
_PASSED = ".checks[] | select(.passed)"


def skeleton(document: Data, most: int) -> str:
    calls, failed = document["calls"], _failed_checks(document)
    named = dict.fromkeys(finding["call"] for check in failed for finding in check["findings"] if finding["call"])
    # One of each kind before a second of any, so that a rare write is not lost among a thousand alike.
    in_turn = dict.fromkeys(n for rank in zip_longest(*_kinds_of_write(calls).values()) for n in rank if n)
    writes = [calls[n - 1] for n in in_turn if n not in named]
    others = [call for call in calls if not call["changes"] and call["n"] not in named]
    others.sort(key=lambda call: call["outcome"] == "ok" and not call["shown"])
    changes = sorted(document["changes"], key=lambda change: change.get("expected", True))
    messages = sorted(document["messages"], key=lambda message: (message["role"] == "user", -message["n"]))
    calls_named = f".calls[({_FAILED} | .findings[].call | values) - 1]"
    sections = [
        Section("failed_checks", _FAILED, _located("check", failed)),
        Section("calls_in_failed_checks", calls_named, _located("call", (calls[n - 1] for n in named)), by_number=True),
        Section("writes", _WRITES, _located("call", writes), by_number=True),
        Section("messages", ".messages[]", _located("message", messages), by_number=True),
        _text(document, "task"),
        _text(document, "policy"),
        Section("changes", ".changes[]", _located("change", changes), by_number=True),
        Section("events", ".events[]", _located("event", document["events"])),
        Section("outputs", ".outputs[]", _located("output", document["outputs"])),
        Section("other_calls", ".calls[] | select(.changes == [])", _located("call", others), by_number=True),
        Section("passed_checks", _PASSED, _located("check", _passed_checks(document))),
        _list(document, "tools"),
        _list(document, "entities"),
    ]
    return lay_out(_head(document), sections, most)


def overview(document: Data, most: int) -> str:
    calls = document["calls"]
    writes = [
        {"tool": tool, "entity": entity, "op": op} | ({"fields": list(fields)} if fields else {}) | _tally(numbers)
        for (tool, entity, op, fields), numbers in _kinds_of_write(calls).items()
    ]
    outcomes = defaultdict(list)
    for call in calls:
        outcomes[call["tool"], call["outcome"]].append(call["n"])
    uses = [{"tool": tool, "outcome": outcome} | _tally(numbers) for (tool, outcome), numbers in outcomes.items()]
    uses.sort(key=lambda use: use["count"])
    replies = [message for message in document["messages"] if message["role"] == "agent"]
    passed = [{key: check[key] for key in ("n", "id", "kind")} for check in _passed_checks(document)]
    outputs = [{key: output[key] for key in ("n", "path", "size")} for output in document["outputs"]]
    events = [{key: event[key] for key in ("n", "id", "after_call")} for event in document["events"]]
    sections = [
        Section("failed_checks", _FAILED, _located("check", _failed_checks(document))),
        Section("kinds_of_write", _WRITES, [(write, path_of("call", _first(write))) for write in writes]),
        _text(document, "task"),
        Section("last_reply", ".messages[]", _located("message", replies[-1:]), single=True),
        _list(document, "entities"),
        Section("kinds_of_call", ".calls[] | {n, tool, outcome}", [(u, path_of("call", _first(u))) for u in uses]),
        _text(document, "policy"),
        Section("events", ".events[]", _located("event", events)),
        Section("outputs", ".outputs[] | {n, path, size}", _located("output", outputs)),
        Section("passed_checks", _PASSED, _located("check", passed)),
    ]
    return lay_out(_head(document), sections, most)


def _head(document: Data) -> Data:
    head = {key: abridge(document[key], _LONGEST_IN_HEAD, f".{key}") for key in _HEAD if key in document}
    return head | {"counts": {f"{kind}s": len(document[f"{kind}s"]) for kind in KINDS if f"{kind}s" in document}}


def _failed_checks(document: Data) -> list[Data]:
    """Harm first."""
    failed = (check for check in document.get("checks", ()) if not check["passed"])
    return sorted(failed, key=lambda check: (check["undecided"], check["severity"] == "soft", check["kind"] == "goal"))


def _passed_checks(document: Data) -> list[Data]:
    return [check for check in document.get("checks", ()) if check["passed"]]


def _kinds_of_write(calls: list[Data]) -> dict[tuple[str, str, str, tuple[str, ...]], list[int]]:
    """The calls' numbers by tool, entity, operation and updated fields, the rarest kind first."""
    kinds: defaultdict[tuple[str, str, str, tuple[str, ...]], Counter[int]] = defaultdict(Counter)
    for call in calls:
        for change in call["changes"]:
            before, after = change["before"], change["after"]
            fields = tuple(name for name in after if after[name] != before.get(name)) if before and after else ()
            kinds[call["tool"], change["entity"], change["op"], fields][call["n"]] += 1
    return {kind: list(kinds[kind]) for kind in sorted(kinds, key=lambda kind: len(kinds[kind]))}


def _tally(numbers: list[int]) -> Data:
    return {"count": len(numbers), "first_calls": numbers[:_CALLS_NAMED]}


def _first(tally: Data) -> Data:
    return {"n": tally["first_calls"][0]}


def _located(kind: str, items: Iterable[Data]) -> list[tuple[Data, str]]:
    return [(item, path_of(kind, item)) for item in items]


def _text(document: Data, name: str) -> Section:
    return Section(name, f".{name}", [(document[name], f".{name}")] if document.get(name) else [], single=True)


def _list(document: Data, name: str) -> Section:
    return Section(name, f".{name}[]", [(item, f".{name}[{i}]") for i, item in enumerate(document.get(name, ()))])
