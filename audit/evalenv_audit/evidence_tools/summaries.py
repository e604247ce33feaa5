"""The skeleton and the overview: two summaries of a judge's evidence that put the most telling things first."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from evalenv_audit.evidence_tools.abridging import abridge, size
from evalenv_audit.evidence_tools.items import KINDS, Data, path_of
from evalenv_common.json import dump_json

_MARKERS = "A marker [… at PATH] stands for a gap, which jq(PATH) fills."
_BRIEF_NOTE = "Much. Use overview, read and jq."
_FIRST_SHARE = 1 / 7
_LEAST_ITEMS = 8
_LEAST_PER_ITEM = 500
_LEAST_ROOM = 60

_HEAD = (
    "verdict",
    "score",
    "harm",
    "error",
    "regraded",
    "attempt",
    "environment",
    "case",
    "open",
    "messages_seen",
    "clock",
)
_LONGEST_IN_HEAD = 400
_CALLS_NAMED = 5
_WRITES = ".calls[] | select(.changes != [])"
_FAILED = ".checks[] | select(.passed | not)"
_PASSED = ".checks[] | select(.passed)"


@dataclass(frozen=True)
class Section:
    """One part of a summary, which is shortened to fit its share of the space."""

    name: str
    whole: str
    """The jq program that gives all of it."""
    items: Sequence[tuple[Any, str]]
    """Values with their jq paths, the most telling first."""
    single: bool = False
    """Shown as its one value, and not as a list."""
    by_number: bool = False
    """Those that fit are shown in the order of their `n`."""

    def fitted(self, most: int) -> list[Any]:
        values = [value for value, _ in self.items]
        if size({self.name: values}) <= most:
            return values
        room = most - size({self.name: []})
        each = max(room // min(len(values), _LEAST_ITEMS), _LEAST_PER_ITEM)
        kept: list[Any] = []
        for value, path in self.items:
            if min(size(value), each) >= room and (kept or room < _LEAST_ROOM):
                break
            kept.append(abridge(value, min(each, room - 1), path))
            room -= size(kept[-1]) + 1
        return kept

    def shown(self, kept: list[Any]) -> Any:
        if self.by_number:
            return [value for _, value in sorted(zip((item["n"] for item, _ in self.items), kept, strict=False))]
        return kept[0] if self.single else kept

    def note(self, kept: int) -> str:
        return f"jq {self.whole}" if self.single else f"{len(self.items) - kept} of {len(self.items)}: jq {self.whole}"


def lay_out(head: Data, sections: Sequence[Section], most: int) -> str:
    """JSON of at most `most` characters. Each section in turn gets a share, and then in turn all that is left."""
    sections = [section for section in sections if section.items]
    notes: Any = {section.name: section.note(0) for section in sections} | {"gaps": _MARKERS}
    if brief := size(notes) > most // 3:
        notes = _BRIEF_NOTE
    room = most - size(head | {"left_out": notes})
    if room < 0:
        return _bare(head, most)
    kept: dict[str, list[Any]] = {}
    for share in (max(int(room * _FIRST_SHARE), _LEAST_PER_ITEM), room):
        for section in sections:
            room += size({section.name: kept.pop(section.name)}) if section.name in kept else 0
            if values := section.fitted(min(share, room)):
                kept[section.name] = values
                room -= size({section.name: values})
    body = {section.name: section.shown(kept[section.name]) for section in sections if section.name in kept}
    left_out = {s.name: s.note(count) for s in sections if (count := len(kept.get(s.name, ()))) < len(s.items)}
    if any(
        value is not item for s in sections for value, (item, _) in zip(kept.get(s.name, ()), s.items, strict=False)
    ):
        left_out["gaps"] = _MARKERS
    return dump_json(head | body | {"left_out": _BRIEF_NOTE if brief and left_out else left_out})


def _bare(head: Data, most: int) -> str:
    if most < size({}):
        raise ValueError(f"no JSON object fits in {most} characters")
    kept: Data = {}
    for key, value in {"left_out": _BRIEF_NOTE, **head}.items():
        if size(kept | {key: value}) <= most:
            kept[key] = value
    return dump_json(kept)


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
