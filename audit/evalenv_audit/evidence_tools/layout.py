"""Shares a number of characters among the sections of a summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evalenv_audit.evidence_tools.abridging import abridge, size
from evalenv_audit.evidence_tools.items import Data
from evalenv_common.json import dump_json

_MARKERS = "A marker [… at PATH] stands for a gap, which jq(PATH) fills."
_BRIEF_NOTE = "Much. Use overview, read and jq."
_FIRST_SHARE = 1 / 7
_LEAST_ITEMS = 8
_LEAST_PER_ITEM = 500
_LEAST_ROOM = 60


@dataclass(frozen=True)
class Section:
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
